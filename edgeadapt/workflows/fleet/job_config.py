"""The configuration that all cameras share: the model files, and the `fit` and `export` options."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from edgeadapt.config import ExportOptions, FitOptions
from edgeadapt.data.class_names import read_class_names
from edgeadapt.models.loading.model_spec import (
    CONFIG_FILE,
    PROCESSOR_FILES,
    WEIGHT_FILES,
    parse_model_spec,
)
from edgeadapt.workflows.fleet.file_transfer import FileContents, read_files, write_files
from edgeadapt.workflows.fleet.hashing import hash_file_contents, hash_value
from edgeadapt_exporters.bundle.layout import PRIVATE_FILES, SERVING_FILES
from edgeadapt_runtime import __version__
from edgeadapt_runtime.errors import uses_cli_option_names

# The options whose value may be a local path.
_MODEL_OPTIONS = ("model", "weights", "teacher", "student")
# The files that are read from a model directory or a bundle.
_MODEL_DIRECTORY_FILES = (
    CONFIG_FILE,
    *WEIGHT_FILES,
    *PROCESSOR_FILES,
    *SERVING_FILES,
    *PRIVATE_FILES,
)
# The options that are always hashed into the stored key, in the order of hashing. Do not add to
# this list: any other option is hashed if it is not at its default, so that a new option takes
# effect without invalidating existing records.
_KEY_SCHEMA = (
    *("model", "weights", "classes", "teacher", "latency", "frame", "head", "vectors", "epochs"),
    *("size", "resize", "color", "mean", "std", "crop", "method", "seed", "device"),
    *("trust_class_order", "report_pictures"),
)
# The orchestrator writes these outputs itself, and they do not affect a bundle.
_PUBLISHING_OPTIONS = ("deploy", "triton", "deepstream")


@dataclass(frozen=True)
class JobConfig:
    """What a worker needs besides a camera's images.

    Attributes:
        fit_options: The options of `fit`, with absolute paths and a list of class names.
        export_keywords: The keyword arguments of `export`.
        key: A hash of everything here that affects a bundle, and of the edgeadapt version.
        model_files: The local files that the options refer to, by transfer path.
        transfer_paths: For each option that refers to local files, its value as a transfer path.
        use_cli_option_names: Whether error messages name options as command-line flags.
        model_file_contents: The contents of `model_files`, if the workers cannot read them.
    """

    fit_options: FitOptions
    export_keywords: dict[str, Any]
    key: str
    model_files: dict[str, Path]
    transfer_paths: dict[str, str]
    use_cli_option_names: bool
    model_file_contents: FileContents | None = None

    def embed_model_files(self) -> JobConfig:
        """Return a copy that contains the model files, for workers on other nodes."""
        return replace(self, model_file_contents=read_files(self.model_files))

    def extract_model_files(self, directory: Path) -> FitOptions:
        """Write the embedded model files to `directory`, and return options that refer to them."""
        write_files(self.model_file_contents or {}, directory)
        paths = {name: f"{directory}/{path}" for name, path in self.transfer_paths.items()}
        return FitOptions.select_from(self.fit_options, **paths)


def create_job_config(fit_options: FitOptions, export_options: ExportOptions) -> JobConfig:
    """Resolve the paths in the options, and compute the key.

    The key depends on the names and contents of the model files, and not on their directory.

    Args:
        fit_options: The options of `fit` for every camera.
        export_options: The options of `export`. Its output directories are ignored.

    Returns:
        The configuration, without the contents of the model files.
    """
    values = fit_options.to_keywords()
    if values["classes"] is not None:
        values["classes"] = read_class_names(values["classes"])
    model_files: dict[str, Path] = {}
    transfer_paths: dict[str, str] = {}
    module_hashes: dict[str, str] = {}
    for name in _MODEL_OPTIONS:
        value = values[name]
        if isinstance(value, str | os.PathLike):
            spec = parse_model_spec(value)
            values[name] = spec.to_absolute()
            if spec.is_on_disk:
                files = _list_model_files(spec.absolute_path)
                model_files |= {f"{name}/{file_name}": path for file_name, path in files.items()}
                transfer_paths[name] = f"{name}/{spec.absolute_path.name}{spec.function_suffix}"
        elif value is not None:
            module_hashes[name] = _hash_module(value)
    export_keywords = {
        name: value
        for name, value in export_options.to_keywords().items()
        if name not in _PUBLISHING_OPTIONS
    }
    key_values = _select_key_values(values | transfer_paths | module_hashes)
    return JobConfig(
        fit_options=FitOptions(**values),
        export_keywords=export_keywords,
        key=hash_value([__version__, key_values, export_keywords, hash_file_contents(model_files)]),
        model_files=model_files,
        transfer_paths=transfer_paths,
        use_cli_option_names=uses_cli_option_names(),
    )


def _select_key_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options to hash, in a fixed order, with tuples converted to lists."""
    defaults = FitOptions().to_keywords()
    other_names = sorted(
        name for name in values.keys() - set(_KEY_SCHEMA) if values[name] != defaults[name]
    )
    selected = {name: values[name] for name in (*_KEY_SCHEMA, *other_names)}
    return {
        name: list(value) if isinstance(value, tuple) else value for name, value in selected.items()
    }


def _hash_module(module: Any) -> str:
    """Hash the structure and the state dict of an `nn.Module`."""
    digest = hashlib.sha256(repr(module).encode())
    for tensor in module.state_dict().values():
        digest.update(tensor.cpu().double().contiguous().numpy().tobytes())
    return digest.hexdigest()


def _list_model_files(path: Path) -> dict[str, Path]:
    """Return the files that loading `path` may read, by path relative to its parent.

    A Python file may import the Python files beside it, and an ONNX file may have external data in
    files whose names start with its own.
    """
    if path.is_dir():
        names = [name for name in _MODEL_DIRECTORY_FILES if (path / name).is_file()]
        return {f"{path.name}/{name}": path / name for name in names}
    return {
        sibling.name: sibling
        for sibling in sorted(path.parent.iterdir())
        if sibling.is_file()
        and (sibling.suffix == path.suffix == ".py" or sibling.name.startswith(path.name))
    }
