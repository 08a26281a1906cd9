"""Build a network from its name in a library, or from a function in the user's file."""

from __future__ import annotations

import contextlib
import difflib
import runpy
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import timm
import torchvision
from torch import nn

from edgeadapt.models.input_config import PretrainedConfig
from edgeadapt.models.loading.checkpoints import Checkpoint
from edgeadapt.models.loading.hub import DownloadError, locate_weights
from edgeadapt.models.loading.transformers_models import build_classifier
from edgeadapt.models.loading.weights import infer_class_count
from edgeadapt_runtime.errors import EdgeAdaptError, MissingDependencyError, format_option
from edgeadapt_runtime.utils.text import summarize_error

# torchvision enables `transform_input` with these models' pretrained weights, and no state dict
# records it.
_INPUT_TRANSFORM_MODELS = ("googlenet", "inception_v3")


@dataclass(frozen=True)
class Architecture:
    """A library's network, described so that it can be rebuilt without running the user's code.

    Attributes:
        library: "timm", "torchvision" or "transformers".
        name: The model's name in that library.
        arguments: Keyword arguments for the library's factory, or a transformers config.
    """

    library: str
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        """Return the stored form."""
        return {"library": self.library, "name": self.name, "arguments": self.arguments}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Architecture:
        """Parse the result of `to_json`."""
        return cls(fields["library"], fields["name"], fields.get("arguments", {}))

    def build(self, pretrained: bool = False) -> nn.Module:
        """Create the network, with the library's pretrained weights or with random ones.

        Raises:
            DownloadError: If `pretrained` is set and the weights cannot be obtained.
            EdgeAdaptError: If the name is unknown or the constructor fails.
        """
        self._check_name()
        timm_config = self._find_timm_weights() if pretrained and self.library == "timm" else None
        arguments = dict(self.arguments)
        try:
            if self.library == "transformers":
                return build_classifier(self.name, arguments)
            if self.library == "torchvision":
                if self.name.lower() in _INPUT_TRANSFORM_MODELS:
                    arguments["init_weights"] = False  # The default is slow, and warns.
                weights = "DEFAULT" if pretrained else None
                return torchvision.models.get_model(self.name, weights=weights, **arguments)
            if timm_config is not None:
                arguments["pretrained_cfg_overlay"] = locate_weights(timm_config)
            # `checkpoint_path` is explicit, so that a config cannot make timm load another file.
            return timm.create_model(
                self.name, pretrained=pretrained, checkpoint_path=None, **arguments
            )
        except MissingDependencyError:
            raise
        except Exception as error:  # Download clients and constructors share no narrower base.
            cause = summarize_error(error)
            if not pretrained:
                raise EdgeAdaptError(f"Cannot build {self.name}: {cause}.") from error
            raise DownloadError(
                f"Cannot download the weights of {self.name}: {cause}. Check the network, or "
                f"download them on another machine and pass the file as "
                f"{format_option('weights')}.",
                cause,
            ) from error

    def with_pretrained_arguments(self) -> Architecture:
        """Return a copy with the defaults that the library sets along with pretrained weights."""
        if self.library == "torchvision" and self.name.lower() in _INPUT_TRANSFORM_MODELS:
            return replace(self, arguments={"transform_input": True, **self.arguments})
        return self

    def build_for_checkpoint(self, checkpoint: Checkpoint) -> tuple[Architecture, nn.Module]:
        """Create the network with the checkpoint's class count, without loading the weights.

        Returns:
            The architecture with that class count, and the network.
        """
        module = self.build()
        class_count = infer_class_count(checkpoint, module)
        if class_count is None:
            return self, module
        architecture = replace(self, arguments={**self.arguments, "num_classes": class_count})
        return architecture, architecture.build()

    def get_pretrained_config(self, module: nn.Module) -> PretrainedConfig:
        """Return the input settings of the library's weights for `module`, a result of `build`."""
        if self.library == "timm":
            return PretrainedConfig.from_timm(get_timm_config(module))
        preset = torchvision.models.get_model_weights(self.name)["DEFAULT"].transforms()
        return PretrainedConfig(
            input_size=(3, preset.crop_size[0], preset.crop_size[-1]),
            interpolation=preset.interpolation.value,
            mean=preset.mean,
            std=preset.std,
        )

    def _check_name(self) -> None:
        if self.library == "transformers":  # `build_classifier` checks it.
            return
        if self.library == "torchvision":
            known_names = torchvision.models.list_models(torchvision.models)
            name = self.name.lower()
            listing_call = "torchvision.models.list_models()"
        else:
            known_names = timm.list_models()
            name = self.name.partition(".")[0]
            listing_call = "timm.list_models()"
        if name in known_names and self.library == "timm" and "." in self.name:
            known_names = timm.list_models(f"{name}.*", include_tags=True)
            listing_call = f"timm.list_pretrained('{name}.*')"
            name = self.name
        if name not in known_names:
            matches = difflib.get_close_matches(name, known_names, n=1)
            hint = f"Did you mean {matches[0]!r}?" if matches else f"See `{listing_call}`."
            raise EdgeAdaptError(
                f"{self.name!r} is neither an existing path nor a {self.library} model. {hint}"
            )

    def _find_timm_weights(self) -> timm.models.PretrainedCfg:
        config = timm.models.get_pretrained_cfg(self.name)
        if config is None or not config.has_weights:
            raise EdgeAdaptError(
                f"timm has no pretrained weights for {self.name}. Choose a model from "
                f"`timm.list_pretrained()`, or pass a checkpoint as {format_option('weights')}."
            )
        return config


def get_timm_config(module: nn.Module) -> dict[str, Any]:
    """Return a copy of the module's `pretrained_cfg`, which is empty if it has none."""
    return dict(getattr(module, "pretrained_cfg", None) or {})


def build_from_python_file(path: Path, function_name: str) -> nn.Module:
    """Run the user's Python file, and call a function in it with no arguments.

    The file may import modules from its own directory.

    Raises:
        EdgeAdaptError: If the file is missing or raises, or the function returns no `nn.Module`.
    """
    if not path.is_file():
        raise EdgeAdaptError(f"{path} does not exist. Check the path in {format_option('model')}.")
    try:
        with _prepend_import_path(path.parent):
            namespace = runpy.run_path(str(path), run_name=path.stem)
            module = namespace[function_name]() if function_name in namespace else None
    except Exception as error:  # The user's code may raise anything.
        raise EdgeAdaptError(
            f"{path}:{function_name} raised {type(error).__name__}: {summarize_error(error)}. "
            "It must take no arguments and return the network."
        ) from error
    if not isinstance(module, nn.Module):
        raise EdgeAdaptError(
            f"{path} has no function {function_name!r} that returns an nn.Module. "
            f"Write {format_option('model')} as FILE.py:FUNCTION."
        )
    return module


@contextlib.contextmanager
def _prepend_import_path(directory: Path) -> Iterator[None]:
    entry = str(directory.resolve())
    sys.path.insert(0, entry)
    try:
        yield
    finally:
        sys.path.remove(entry)
