"""Store the checkpoint of a `train` run, and publish its model directory."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from edgeadapt.models.loading.factory import SourceModel
from edgeadapt.models.loading.model_spec import CONFIG_FILE, WEIGHT_FILES
from edgeadapt.models.loading.serialization import TRAINING_RECORD_FILE, write_model_directory
from edgeadapt_exporters.bundle.layout import DirectoryLayout
from edgeadapt_exporters.bundle.transaction import replace_bundle_atomically
from edgeadapt_exporters.utils.filesystem import get_previous_path
from edgeadapt_runtime.errors import EdgeAdaptError
from edgeadapt_runtime.utils.atomic_files import open_atomically
from edgeadapt_runtime.utils.text import summarize_error

# Part of the run key, so that a checkpoint with other keys is never loaded. Increase it whenever
# the keys of the trainer's state change.
_CHECKPOINT_FORMAT = 2
_MODEL_FILES = (CONFIG_FILE, WEIGHT_FILES[0])

TRAINED_MODEL_LAYOUT = DirectoryLayout(
    name="trained model",
    matches=lambda directory: (directory / TRAINING_RECORD_FILE).is_file(),
    list_generated_files=lambda directory: {*_MODEL_FILES, TRAINING_RECORD_FILE},
    model_files=_MODEL_FILES,
)


def get_unfinished_path(output_directory: Path) -> Path:
    """Return `OUTPUT.unfinished`, the directory of the checkpoints."""
    output_directory = output_directory.resolve()
    return output_directory.with_name(f"{output_directory.name}.unfinished")


def compute_run_key(backbones: Sequence[nn.Module], options: object) -> str:
    """Return a hash that identifies a run, by its initial CPU weights and `repr(options)`."""
    digest = hashlib.sha256(repr((_CHECKPOINT_FORMAT, options)).encode())
    for tensor in nn.ModuleList(backbones).state_dict().values():
        digest.update(tensor.contiguous().numpy().tobytes())
    return digest.hexdigest()[:16]


class CheckpointManager:
    """Keeps one run's checkpoint in `OUTPUT.unfinished/RUN_KEY` until the model is published.

    Runs with other data or options have other keys, so they do not overwrite each other.
    """

    def __init__(self, output_directory: Path, run_key: str) -> None:
        """Create the run's directory.

        Args:
            output_directory: Where `publish_model` will write.
            run_key: The result of `compute_run_key`.
        """
        self._output_directory = output_directory.resolve()
        self._run_directory = get_unfinished_path(output_directory) / run_key
        self._checkpoint_path = self._run_directory / "checkpoint.pt"
        self._run_directory.mkdir(mode=0o700, parents=True, exist_ok=True)

    @property
    def has_checkpoint(self) -> bool:
        """Whether this run has been started before."""
        return self._checkpoint_path.exists()

    def load_checkpoint(self) -> dict[str, Any] | None:
        """Return the last saved state on the CPU, or None if there is none.

        Raises:
            EdgeAdaptError: The checkpoint is corrupt.
        """
        if not self.has_checkpoint:
            return None
        try:
            return torch.load(self._checkpoint_path, map_location="cpu", weights_only=True)
        except Exception as error:  # The exception type depends on the kind of corruption.
            raise EdgeAdaptError(
                f"Cannot resume from {self._checkpoint_path}: {summarize_error(error)}. "
                "Delete it to start again."
            ) from error

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        """Replace the checkpoint atomically."""
        with open_atomically(self._checkpoint_path) as file:
            torch.save(state, file)

    def publish_model(
        self, source_model: SourceModel, labels: list[str], training_record: Mapping[str, Any]
    ) -> Path | None:
        """Write the trained model to the output directory, and delete the checkpoint.

        Args:
            source_model: The loaded model, whose network has been trained in place.
            labels: The class names.
            training_record: The content of training.json.

        Returns:
            `OUTPUT.previous`, or None if the output directory had no model.

        Raises:
            EdgeAdaptError: The output directory has been put to another use since the run began.
        """
        with replace_bundle_atomically(
            self._output_directory, keep_previous=True, layout=TRAINED_MODEL_LAYOUT
        ) as staging_directory:
            has_previous = TRAINED_MODEL_LAYOUT.matches(self._output_directory)
            write_model_directory(
                staging_directory,
                source_model.network,
                source_model.architecture,
                source_model.inputs.preprocessing,
                labels,
            )
            record = json.dumps(training_record, indent=2, default=os.fspath)
            (staging_directory / TRAINING_RECORD_FILE).write_text(record, encoding="utf-8")
        shutil.rmtree(self._run_directory)
        self.remove_empty_directories()
        return get_previous_path(self._output_directory) if has_previous else None

    def remove_empty_directories(self) -> None:
        """Remove the run's directory and `OUTPUT.unfinished`, each only if it is empty."""
        for directory in (self._run_directory, self._run_directory.parent):
            with contextlib.suppress(OSError):
                directory.rmdir()
