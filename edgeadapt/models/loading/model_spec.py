"""Parse the `model` and `teacher` options. This module does not import torch."""

import enum
import os
import re
from dataclasses import dataclass
from pathlib import Path

from edgeadapt_exporters.bundle.layout import is_bundle
from edgeadapt_runtime.utils.types import StrPath

# The files of a timm or transformers model directory. The first existing weights file is used.
CONFIG_FILE = "config.json"
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_REPOSITORY_NAME = re.compile(r"(hf-hub:)?(?P<owner>\w[\w.-]*)/[\w.-]+(@[\w./-]+)?", re.ASCII)

_REPOSITORY_URL = re.compile(
    r"https://(huggingface|hf)\.co/(?P<name>[\w.-]+/[\w.-]+)(/tree/main)?/?"
)


class ModelKind(enum.Enum):
    """The forms of a model specification, in the order in which they are tested."""

    PYTHON_FILE = enum.auto()  # FILE.py:FUNCTION
    BUNDLE = enum.auto()
    DIRECTORY = enum.auto()  # In the layout of timm or transformers.
    ONNX = enum.auto()
    OTHER_FILE = enum.auto()  # Exists, but is not a model: for example, a checkpoint.
    REPOSITORY = enum.auto()  # OWNER/NAME[@REVISION] on Hugging Face.
    LIBRARY = enum.auto()  # A timm name, or torchvision:NAME.


@dataclass(frozen=True)
class ModelSpec:
    """A parsed model specification.

    Attributes:
        kind: Which form it has.
        text: The string as given, but `hf-hub:OWNER/NAME` for the URL of a Hugging Face model.
        path: `text` as a path, with `~` expanded and without `:FUNCTION`. It may not exist.
        function_name: The function that builds the network, for `ModelKind.PYTHON_FILE`.
    """

    kind: ModelKind
    text: str
    path: Path
    function_name: str | None = None

    @property
    def library(self) -> str:
        """For `ModelKind.LIBRARY`, either "torchvision" or "timm"."""
        return "torchvision" if self.text.startswith("torchvision:") else "timm"

    @property
    def name(self) -> str:
        """The model's name within its library, or the name of its repository."""
        if self.library == "torchvision":
            return self.text.removeprefix("torchvision:")
        return self.text.removeprefix("hf-hub:").removeprefix("timm/")

    @property
    def is_path(self) -> bool:
        """Whether `text` can only be a path, and not the name of a model in a library or a hub."""
        is_name = self.kind in (ModelKind.LIBRARY, ModelKind.REPOSITORY)
        return not is_name or self.text.startswith((".", "~")) or self.path.is_absolute()

    @property
    def is_on_disk(self) -> bool:
        """Whether `path` exists."""
        return os.path.exists(self.path)  # noqa: PTH110 (Path.exists raises on a long name)

    @property
    def absolute_path(self) -> Path:
        """`path` made absolute, without resolving symbolic links."""
        if self.kind is ModelKind.PYTHON_FILE:
            return self.path.absolute()
        # Normalized, so that "." and ".." get the directory's name.
        return Path(os.path.abspath(self.path))  # noqa: PTH100 (Path.resolve follows links)

    @property
    def function_suffix(self) -> str:
        """The ":FUNCTION" part of `text`, or an empty string."""
        return "" if self.function_name is None else f":{self.function_name}"

    def to_absolute(self) -> str:
        """Return an equivalent specification that is valid in any working directory."""
        return f"{self.absolute_path}{self.function_suffix}" if self.is_on_disk else self.text


def parse_model_spec(model: StrPath) -> ModelSpec:
    """Determine the form of `model` from its text and the file system, without loading it."""
    text = os.fspath(model)
    if match := _REPOSITORY_URL.fullmatch(text):
        text = f"hf-hub:{match['name']}"
    file_name, _, function_name = text.rpartition(":")
    if file_name.endswith(".py"):
        return ModelSpec(ModelKind.PYTHON_FILE, text, Path(file_name).expanduser(), function_name)
    path = Path(text).expanduser()
    if is_bundle(path):
        kind = ModelKind.BUNDLE
    elif path.is_dir():
        kind = ModelKind.DIRECTORY
    elif path.suffix.lower() == ".onnx":
        kind = ModelKind.ONNX
    elif path.is_file():
        kind = ModelKind.OTHER_FILE
    elif _is_repository_name(text):
        kind = ModelKind.REPOSITORY
    else:
        kind = ModelKind.LIBRARY
    return ModelSpec(kind, text, path)


def _is_repository_name(text: str) -> bool:
    """Return whether `text` is OWNER/NAME, and not a mistyped path in a local directory."""
    match = _REPOSITORY_NAME.fullmatch(text)
    if match is None or match["owner"] == "timm":
        return False
    return text.startswith("hf-hub:") or not Path(match["owner"]).is_dir()
