"""Build Hugging Face `transformers` image classifiers, from that library's own classes only."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from edgeadapt.data.class_names import convert_to_class_names
from edgeadapt.models.input_config import PretrainedConfig
from edgeadapt.models.loading.image_processor import measure_image_processor
from edgeadapt.models.loading.model_spec import PROCESSOR_FILES
from edgeadapt.models.state_dict import StateDict
from edgeadapt_runtime.errors import EdgeAdaptError, MissingDependencyError
from edgeadapt_runtime.utils.text import format_list, summarize_error

# Through these keys, a config could select a class, a kernel or a file from elsewhere.
_EXTERNAL_REFERENCE_KEY = re.compile(r"auto_map|.*_implementation|.*name_or_path|.*_weights")
_CLASS_KEYS = ("id2label", "label2id", "num_labels", "num_classes")
# These wrap another library's model, which their config names.
_WRAPPER_MODEL_TYPES = ("timm_wrapper", "shieldgemma2")
# The layers that a repository of a feature extractor lacks.
_HEAD_KEY = re.compile(r"(classifier|head)\.")


def import_transformers() -> Any:
    """Import transformers, or raise MissingDependencyError."""
    try:
        import transformers
    except ImportError as error:
        raise MissingDependencyError(
            f"This model needs transformers, which cannot be imported ({summarize_error(error)}). "
            "Install the extra: pip install '.[transformers]' in a clone of edgeadapt."
        ) from error
    return transformers


def select_classifier_class(fields: Mapping[str, Any], origin: object) -> str:
    """Return the name of the class for the contents of a `config.json`.

    Raises:
        EdgeAdaptError: If transformers has no image classifier for it. `origin` is for the message.
    """
    model_type = str(fields["model_type"])
    names = _list_classifier_classes().get(model_type)
    if not names:
        cause = f"transformers has no image classifier of model_type {model_type!r}"
        if "auto_map" in fields:
            cause = "it needs code from its own repository, which edgeadapt never runs"
    elif fields.get("quantization_config"):
        cause = "its weights are quantized"
    elif fields.get("problem_type") == "regression":
        cause = "its problem_type is regression"
    else:
        return next(
            (name for name in names if name in (fields.get("architectures") or ())), names[0]
        )
    raise EdgeAdaptError(
        f"Cannot adapt {origin}: {cause}. Choose a float image classifier, or export it to ONNX."
    )


def create_arguments(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config to store in an `Architecture`, with a class count instead of the names."""
    class_count = len(fields.get("id2label") or ()) or fields.get("num_labels", 2)
    return _filter_config(fields) | {"num_classes": class_count}


def read_labels(fields: Mapping[str, Any]) -> list[str]:
    """Return the config's class names, or an empty list if they are only placeholders.

    Raises:
        ValueError: If an index is missing.
    """
    labels = convert_to_class_names(fields.get("id2label") or [])
    are_placeholders = all(re.fullmatch(r"LABEL_\d+", label) for label in labels)
    return [] if are_placeholders or len(labels) == 1 else labels


def build_classifier(class_name: str, arguments: Mapping[str, Any]) -> nn.Module:
    """Create a classifier with random weights. Its `forward` returns the logits."""
    with _suppress_logging():
        model_class, config = _create_config(class_name, arguments)
        model = model_class(config)
    model.register_forward_hook(_select_logits)
    return model


def load_classifier(
    class_name: str, arguments: Mapping[str, Any], state: StateDict
) -> tuple[nn.Module, bool]:
    """Create a classifier from the weights that `save_pretrained` wrote.

    Returns:
        The classifier, and whether `state` includes its head.

    Raises:
        ValueError: If `state` lacks any other weights, or has another head.
    """
    with _suppress_logging():
        model_class, config = _create_config(class_name, arguments)
        # `from_pretrained` translates the stored keys, which differ from the modules' names.
        model, report = model_class.from_pretrained(
            None, config=config, state_dict=state, dtype="float32", output_loading_info=True
        )
    missing_keys = sorted(key for key in report["missing_keys"] if "num_batches" not in key)
    has_head = any(_HEAD_KEY.match(key) for key in state)
    if required_keys := [key for key in missing_keys if has_head or not _HEAD_KEY.match(key)]:
        raise ValueError(f"its weights lack {format_list(required_keys, 1)}")
    model.register_forward_hook(_select_logits)
    return model, not missing_keys


def has_legacy_keys(state: StateDict, model: nn.Module) -> bool:
    """Return whether `state` names the layers of `model` as files and transformers 4 do."""
    expected_keys = model.state_dict().keys()
    prefix = f"{model.base_model_prefix}."
    return any(key.startswith(prefix) and key not in expected_keys for key in state)


def read_input_config(directory: Path, fields: Mapping[str, Any]) -> PretrainedConfig:
    """Return the settings of the directory's image processor, or else the config's input size."""
    fields = fields.get("vision_config") or fields
    channel_count = fields.get("num_channels", 3)
    if any((directory / name).is_file() for name in PROCESSOR_FILES):
        with _suppress_logging():
            processor = import_transformers().AutoImageProcessor.from_pretrained(
                directory, trust_remote_code=False, local_files_only=True
            )
            return measure_image_processor(processor, channel_count)
    size = fields.get("image_size")
    sides = [size] * 2 if isinstance(size, int) else size
    return PretrainedConfig(
        input_size=sides and (channel_count, *sides), color="gray" if channel_count == 1 else "rgb"
    )


def _list_classifier_classes() -> dict[str, tuple[str, ...]]:
    """Return the names of the library's image classifiers for each model type."""
    import_transformers()
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

    return {
        model_type: (names,) if isinstance(names, str) else tuple(names)
        for model_type, names in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES.items()
        if model_type not in _WRAPPER_MODEL_TYPES
    }


def _create_config(class_name: str, arguments: Mapping[str, Any]) -> tuple[Any, Any]:
    """Return the class and its config. Both arguments may come from a file, so they are checked."""
    if not any(class_name in names for names in _list_classifier_classes().values()):
        raise ValueError(f"transformers has no image classifier named {class_name!r}")
    model_class = getattr(import_transformers(), class_name)
    fields = json.loads(json.dumps(_filter_config(arguments)))  # The constructor modifies it.
    fields |= {"num_labels": arguments["num_classes"], "return_dict": True}
    return model_class, model_class.config_class(**fields)


def _filter_config(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy without class names and external references, at any depth."""
    return {
        key: _filter_config(value) if isinstance(value, Mapping) else value
        for key, value in fields.items()
        if key not in _CLASS_KEYS and not _EXTERNAL_REFERENCE_KEY.fullmatch(key)
    }


def _select_logits(module: nn.Module, inputs: object, output: Any) -> Tensor:
    return output.logits


@contextlib.contextmanager
def _suppress_logging() -> Iterator[None]:
    """Disable the library's progress bars and loading reports. The callers check their content."""
    logging = import_transformers().logging
    verbosity = logging.get_verbosity()
    had_progress_bar = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bar:
            logging.enable_progress_bar()
