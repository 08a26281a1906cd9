"""The `train` command and its terminal summary."""

from __future__ import annotations

import contextlib
import shlex
import sys
from typing import TYPE_CHECKING, Any

import click

import edgeadapt
from edgeadapt.cli.options import add_options
from edgeadapt.config import TrainConfig
from edgeadapt_runtime.cli.console import print_line, print_result, print_resume_hint_on_interrupt
from edgeadapt_runtime.cli.options import json_option
from edgeadapt_runtime.utils.text import format_list

if TYPE_CHECKING:
    from edgeadapt.recipes.source_training.trainer import EpochResult
    from edgeadapt.workflows.train import TrainResult


@click.command()
@add_options(TrainConfig)
@json_option
def train(as_json: bool, **options: Any) -> None:
    """Train a source model for fit.

    If training is interrupted, the same command resumes it.

    \b
    Examples:
      edgeadapt train --data ./lab --data ./showroom --mixstyle
      edgeadapt train --data ./lab --target ./frames --model resnet50.tv_in1k --rbn
    """
    TrainConfig(**options)  # Report invalid options before the slow import of torch.
    with contextlib.redirect_stdout(sys.stderr), print_resume_hint_on_interrupt():
        result = edgeadapt.train(**options, on_epoch=_print_epoch)
    print_result(result, as_json, print_train_result)


def print_train_result(result: TrainResult) -> None:
    """Print the model, data and validation accuracy, and the `fit` command that uses the model."""
    components = [result.model]
    if result.mixstyle:
        components.append("MixStyle")
    if result.target_image_count:
        components.append(f"CDAN and pseudo-labels on {result.target_image_count} target images")
    if result.rbn_layers:
        components.append(f"{len(result.rbn_layers)} RBN blocks")
    print_line(f"Model:   {', '.join(components)}")
    print_line(f"Data:    {result.image_count} images of {format_list(result.labels)}")
    for note in result.data_notes:
        print_line(f"         {note}")
    if result.teacher:
        print_line(f"         The target was pseudo-labelled with the teacher {result.teacher}.")
    if result.teacher_skip_reason:
        print_line(f"         No teacher was used, since {result.teacher_skip_reason}.")
    if result.resumed_at_step:
        print_line(f"         Resumed after step {result.resumed_at_step}.")
    throughput = f", {result.images_per_second:.0f} images/s" if result.images_per_second else ""
    print_line(f"Trained: in {result.seconds:.0f} s on {result.device}{throughput}")
    accuracy = result.epochs[-1].accuracy
    if accuracy is None:
        print_line(
            "Result:  not validated, since too few images could be held out. Give --validation."
        )
    else:
        image_count = result.validation_image_count
        print_line(f"Result:  {accuracy:.1%} accuracy on {image_count} validation images")
    if result.target_image_count:
        print_line(
            "         The target has no labels, so check the model on labelled target images."
        )
    if result.previous:
        print_line(f"         The previous model is now {result.previous}")
    model_arguments = shlex.quote(str(result.out))
    if result.needs_definition:
        model_arguments = f"{shlex.quote(result.model)} --weights {model_arguments}"
    print_line(f"Next:    edgeadapt fit --support ./shots --model {model_arguments}")


def _print_epoch(epoch: EpochResult) -> None:
    validation = "" if epoch.accuracy is None else f", validation accuracy {epoch.accuracy:.1%}"
    print_line(f"Epoch {epoch.number}: loss {epoch.loss:.3f}{validation}")
