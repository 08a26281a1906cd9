"""Resolving input settings from the caller's options and the model's config."""

from edgeadapt.config import InputOptions
from edgeadapt.models.input_config import PretrainedConfig, resolve_inputs


def test_resolve_inputs_treats_one_item_lists_as_scalars():
    from_lists = resolve_inputs(PretrainedConfig(), InputOptions(size=(64,), mean=[0.5], std=[1]))
    assert from_lists == resolve_inputs(PretrainedConfig(), InputOptions(size=64, mean=0.5, std=1))


def test_resolve_inputs_does_not_report_known_color_as_assumed():
    inputs = resolve_inputs(PretrainedConfig(color="gray"), InputOptions())
    assert inputs.assumed_options == ["size", "mean", "std"]
