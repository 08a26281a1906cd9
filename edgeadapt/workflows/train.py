"""`train`: train a source model, optionally with MixStyle, RBN blocks or a target domain."""

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from edgeadapt.config import (
    DEFAULT_RBN_MODEL,
    DEFAULT_TEACHER,
    NO_TEACHER,
    TrainConfig,
    TrainingSchedule,
)
from edgeadapt.data.domains import DomainDataset, scan_domains
from edgeadapt.data.loader import check_images_decodable, report_all_decode_errors
from edgeadapt.engine.checkpoint import (
    TRAINED_MODEL_LAYOUT,
    CheckpointManager,
    compute_run_key,
    get_unfinished_path,
)
from edgeadapt.engine.device_selection import select_device
from edgeadapt.models.head_extraction import attach_source_head
from edgeadapt.models.loading.factory import SourceModel, load_source_model
from edgeadapt.models.loading.teacher import Teacher, try_load_teacher
from edgeadapt.models.rbn import find_rbn_layer_names
from edgeadapt.option_schema import accept_options
from edgeadapt.recipes.source_training.pipeline import train_source_model
from edgeadapt.recipes.source_training.trainer import EpochResult
from edgeadapt.workflows.input_paths import check_output_outside_labeled_images, list_input_paths
from edgeadapt_exporters.bundle.transaction import check_replaceable
from edgeadapt_exporters.utils.filesystem import lock_path
from edgeadapt_runtime.errors import EdgeAdaptError
from edgeadapt_runtime.utils.progress import show_spinner


@dataclass(frozen=True)
class TrainResult:
    """The result of `train`.

    Attributes:
        out: Directory of the trained model.
        previous: The directory of the model to roll back to, or None if `out` had no model.
        model: Name of the initial model.
        needs_definition: Whether `fit` needs the Python definition or ONNX file as `model` again,
            with `out` as `weights`.
        labels: Class names in output order.
        image_count: Number of source training images.
        validation_image_count: Number of validation images.
        target_image_count: Number of unlabelled target images.
        data_notes: Which splits of the labelled data were used, and what was left out.
        teacher: Name of the teacher that was used, or None.
        teacher_skip_reason: Why a requested teacher was not used, or None.
        mixstyle: Whether MixStyle was used.
        rbn_layers: Names of the BatchNorm layers that became RBN blocks.
        epochs: The loss and validation accuracy of each epoch.
        resumed_at_step: The checkpoint's step if the run was resumed; otherwise 0.
        device: Description of the device that trained the model.
        images_per_second: Throughput of this run's steps, including target images; None if no step
            remained.
        seconds: Total duration.
    """

    out: Path
    previous: Path | None
    model: str
    needs_definition: bool
    labels: list[str]
    image_count: int
    validation_image_count: int
    target_image_count: int
    data_notes: list[str]
    teacher: str | None
    teacher_skip_reason: str | None
    mixstyle: bool
    rbn_layers: list[str]
    epochs: list[EpochResult]
    resumed_at_step: int
    device: str
    images_per_second: float | None
    seconds: float

    def to_json(self) -> dict[str, Any]:
        """Return the contents of `training.json`, which has the keys of `train --json`."""
        return {
            "out": os.fspath(self.out),
            "previous": os.fspath(self.previous) if self.previous else None,
            "model": self.model,
            "needs_definition": self.needs_definition,
            "labels": self.labels,
            "image_count": self.image_count,
            "validation_image_count": self.validation_image_count,
            "target_image_count": self.target_image_count,
            "data_notes": self.data_notes,
            "teacher": self.teacher,
            "teacher_skip_reason": self.teacher_skip_reason,
            "mixstyle": self.mixstyle,
            "rbn_layers": self.rbn_layers,
            "epochs": [epoch.to_json() for epoch in self.epochs],
            "resumed_at_step": self.resumed_at_step,
            "device": self.device,
            "images_per_second": self.images_per_second,
            "seconds": self.seconds,
        }


@accept_options(TrainConfig)
def train(config: TrainConfig) -> TrainResult:
    """Train a classifier on labelled images, and write a model directory that `fit` can load.

    After an interruption, the same call resumes from the last checkpoint.

    Returns:
        A `TrainResult` with the output directory and the history of the epochs.

    Raises:
        EdgeAdaptError: An option, the model or an image is invalid, or training diverged.
    """
    start_time = time.perf_counter()
    device = select_device(config.device)
    check_output_outside_labeled_images(config)
    teacher_name = os.fspath(config.teacher or (DEFAULT_TEACHER if config.target else NO_TEACHER))
    domains = [config.data] if isinstance(config.data, str | os.PathLike) else config.data
    dataset = scan_domains(list(map(Path, domains)), config.target, config.validation, config.seed)
    check_replaceable(
        Path(config.out),
        TRAINED_MODEL_LAYOUT,
        keep_previous=True,
        input_paths=list_input_paths(config, *dataset.label_sets),
    )
    with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(config.seed)
        source_model = _load_initial_model(config)
        rbn_layers = find_rbn_layer_names(source_model.network.body) if config.rbn else []
        with torch.random.fork_rng([]):  # A teacher that ends up unused must not change the result.
            teacher, teacher_skip_reason = try_load_teacher(teacher_name)
        with _open_run(config, source_model, teacher, dataset) as checkpoint_manager:
            summary = train_source_model(
                source_model.network,
                dataset,
                source_model.inputs.preprocessing,
                config,
                device,
                checkpoint_manager,
                teacher=teacher,
                mixstyle=config.mixstyle,
                rbn_layers=rbn_layers,
                on_epoch=config.on_epoch or (lambda epoch: None),
            )
            if summary.teacher_skip_reason:
                teacher_skip_reason = f"{teacher_name} {summary.teacher_skip_reason}"
            result = TrainResult(
                out=Path(config.out),
                previous=None,
                model=source_model.name,
                needs_definition=source_model.architecture is None,
                labels=dataset.labels,
                image_count=len(dataset.source),
                validation_image_count=len(dataset.validation),
                target_image_count=len(dataset.target),
                data_notes=[note for item in dataset.label_sets for note in item.notes],
                teacher=teacher_name if teacher and not teacher_skip_reason else None,
                teacher_skip_reason=teacher_skip_reason,
                mixstyle=config.mixstyle,
                rbn_layers=rbn_layers,
                epochs=summary.epochs,
                resumed_at_step=summary.resumed_at_step,
                device=summary.device_description,
                images_per_second=summary.images_per_second,
                seconds=time.perf_counter() - start_time,
            )
            record = result.to_json()
            previous = checkpoint_manager.publish_model(source_model, dataset.labels, record)
    return replace(result, previous=previous)


def _load_initial_model(config: TrainConfig) -> SourceModel:
    model = DEFAULT_RBN_MODEL if config.rbn and config.model is None else config.model
    with show_spinner("Loading the model"):
        source_model = load_source_model(
            model, config.weights, None, config, require_class_names=False
        ).with_box_margin(config.box_margin)
    if source_model.network.final_layer_name is None:
        raise EdgeAdaptError(
            f"{source_model.name} must end in one linear layer, which train replaces."
        )
    network = source_model.network
    if network.feature_tap or network.auxiliary:  # A model directory can store neither.
        network.feature_tap = network.auxiliary = None
        preprocessing = source_model.inputs.preprocessing
        attach_source_head(network, preprocessing.height, preprocessing.width)
    return source_model


@contextlib.contextmanager
def _open_run(
    config: TrainConfig, source_model: SourceModel, teacher: Teacher | None, dataset: DomainDataset
) -> Iterator[CheckpointManager]:
    """Lock the checkpoint directory, check the images, and yield this run's checkpoint manager."""
    preprocessing = source_model.inputs.preprocessing
    backbones = [source_model.network.body, *([teacher.network.body] if teacher else [])]
    run_options = (
        TrainingSchedule.select_from(config),
        config.mixstyle,
        config.rbn,
        preprocessing,
        source_model.network.normalization,
        dataset.compute_fingerprint(),
    )
    samples = [*dict(dataset.source), *dataset.validation_and_target_samples]
    with lock_path(get_unfinished_path(Path(config.out))):
        manager = CheckpointManager(Path(config.out), compute_run_key(backbones, run_options))
        try:
            with report_all_decode_errors(samples, preprocessing):
                # These images are first read late in the run. Removing a corrupt one then would
                # change the run key and restart the training.
                if not manager.has_checkpoint:
                    check_images_decodable(dataset.validation_and_target_samples, preprocessing)
                yield manager
        finally:
            manager.remove_empty_directories()
