"""Resolve input settings from the caller's options, then the model's config, then defaults."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from edgeadapt.config import InputOptions
from edgeadapt.models.normalization import Normalization
from edgeadapt_runtime.errors import EdgeAdaptError, format_option
from edgeadapt_runtime.image.decoding import DEFAULT_DECODING, ImageDecoding
from edgeadapt_runtime.image.preprocessing import Crop, Preprocessing

_DEFAULT_INPUT_SIZE = (3, 224, 224)
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
# The (mean, std) of the usual pixel ranges, in RGB order: ImageNet's, 0 to 1, -1 to 1, 0 to 255,
# and Caffe's, which is 0 to 255 less ImageNet's mean.
_COMMON_SCALINGS = (
    (IMAGENET_MEAN, IMAGENET_STD),
    ((0.0,), (1.0,)),
    ((0.5,), (0.5,)),
    ((0.0,), (1 / 255,)),
    (IMAGENET_MEAN, (1 / 255,)),
)
NORMALIZATION_OPTIONS = ("color", "mean", "std")


@dataclass(frozen=True, kw_only=True)
class PretrainedConfig:
    """What a model states about its input. None means that it does not say.

    Attributes:
        input_size: (channels, height, width).
        color: "rgb", "bgr" or "gray". It also gives the order of `mean` and `std`, by default RGB.
        mean: The normalization mean, for pixels scaled to [0, 1].
        std: The normalization standard deviation, likewise.
        resize: A resize mode of `Preprocessing`.
        crop_pct: The fraction of each side that the center crop keeps.
        interpolation: "bicubic", or anything else for bilinear.
        crop: The region of the frame to classify. Only bundles have one.
        decoding: The rules for image files. Only a bundle has other than the default.
        box_margin: The margin around a bounding box. Only `fit` and `train` store one.
        assumed_options: Those of "size", "color", "mean" and "std" that are only a guess, such as
            a library's values with the user's own weights. They are used, but reported as assumed.
        has_default_scaling: Whether ImageNet's `mean` and `std` are a reasonable default.
    """

    input_size: Sequence[int] | None = None
    color: str | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    resize: str | None = None
    crop_pct: float | None = None
    interpolation: str | None = None
    crop: Crop | None = None
    decoding: ImageDecoding = DEFAULT_DECODING
    box_margin: float = 0.0
    assumed_options: tuple[str, ...] = ()
    has_default_scaling: bool = True

    @classmethod
    def from_timm(cls, fields: Mapping[str, Any]) -> PretrainedConfig:
        """Parse timm's `pretrained_cfg`, with the optional extra keys `color` and `box_margin`."""
        crop_mode = fields.get("crop_mode")
        return cls(
            input_size=fields.get("input_size"),
            color=fields.get("color"),
            mean=fields.get("mean"),
            std=fields.get("std"),
            resize="pad" if crop_mode == "border" else crop_mode,
            crop_pct=fields.get("crop_pct"),
            interpolation=fields.get("interpolation"),
            box_margin=fields.get("box_margin", 0.0),
        )

    def to_timm(self) -> dict[str, Any]:
        """Return a timm `pretrained_cfg`. It has no equivalent of `crop` or `decoding`."""
        fields: dict[str, Any] = {
            "input_size": self.input_size,
            "crop_mode": "border" if self.resize == "pad" else self.resize,
            "crop_pct": self.crop_pct,
            "interpolation": self.interpolation,
            "mean": self.mean,
            "std": self.std,
        }
        # timm has no such key, and the other two values follow from the channel count.
        if self.color == "bgr":
            fields["color"] = self.color
        return fields

    @classmethod
    def from_inputs(
        cls, preprocessing: Preprocessing, normalization: Normalization
    ) -> PretrainedConfig:
        """Return the config that `resolve_inputs` resolves to these settings again."""
        return cls(
            input_size=(len(normalization.mean), preprocessing.height, preprocessing.width),
            color=normalization.color,
            mean=normalization.mean,
            std=normalization.std,
            resize=preprocessing.resize,
            crop_pct=preprocessing.crop_pct,
            interpolation=preprocessing.interpolation,
            crop=preprocessing.crop,
            decoding=preprocessing.decoding,
            box_margin=preprocessing.box_margin,
        )

    def without_center_crop(self) -> PretrainedConfig:
        """Return a copy that uses the whole frame. A center crop suits ImageNet, not a camera."""
        return replace(self, resize="squash", crop_pct=1.0)


@dataclass(frozen=True)
class ResolvedInputs:
    """A model's complete input settings.

    Attributes:
        preprocessing: The crop and resize.
        normalization: The channel order, mean and standard deviation.
        assumed_options: Those of "size", "color", "mean" and "std" that neither the caller nor
            the model's own config specified.
        alternative_normalizations: The other usual values of the assumed options.
        has_default_scaling: False if the mean or standard deviation is only a placeholder.
        inferred_options: The assumed options whose values were replaced to fit the shots.
    """

    preprocessing: Preprocessing
    normalization: Normalization
    assumed_options: list[str]
    alternative_normalizations: list[Normalization]
    has_default_scaling: bool
    inferred_options: tuple[str, ...] = ()

    def describe_inferred_options(self) -> str | None:
        """Return a sentence with the values that were inferred from the shots, if any were."""
        if not self.inferred_options:
            return None
        values = {
            "color": self.normalization.color,
            "mean": _round_channel_values(self.normalization.mean),
            "std": _round_channel_values(self.normalization.std),
        }
        options = " ".join(format_option(name, values[name]) for name in self.inferred_options)
        return f"Selected {options}, because the model clearly fits the shots best with that input."


def resolve_inputs(config: PretrainedConfig, options: InputOptions) -> ResolvedInputs:
    """Take each input setting from `options`, else from `config`, else from ImageNet's defaults.

    Raises:
        EdgeAdaptError: If the resulting settings are invalid.
    """
    input_size = config.input_size or _DEFAULT_INPUT_SIZE
    if len(input_size) != 3 or (input_size[0] not in (1, 3) and options.size is None):
        raise EdgeAdaptError(
            f"The model's input_size must be [channels, height, width] with 1 or 3 channels, got "
            f"{list(input_size)}. Correct it in the model's config."
        )
    channel_count, height, width = input_size
    if options.size is not None:
        width, height = (options.size,) * 2 if isinstance(options.size, int) else options.size
    color = options.color or config.color or ("gray" if channel_count == 1 else "rgb")
    normalization = _resolve_normalization(config, options, color)
    preprocessing = Preprocessing(
        height,
        width,
        resize=options.resize or config.resize or ("center" if config.crop_pct else "squash"),
        # The caller's resize mode defines the visible area, so the model's margin is not cut too.
        crop_pct=1.0 if options.resize else config.crop_pct or 1.0,
        interpolation="bicubic" if config.interpolation == "bicubic" else "bilinear",
        fill=compute_fill_color(normalization),
        crop=config.crop,
        decoding=config.decoding,
        box_margin=config.box_margin,
    )
    assumed_options = [
        name
        for name, option_value, config_value in (
            ("size", options.size, config.input_size),
            # The channel count in `input_size` also determines the color.
            ("color", options.color, config.color or config.input_size),
            ("mean", options.mean, config.mean),
            ("std", options.std, config.std),
        )
        if option_value is None and (name in config.assumed_options or not config_value)
    ]
    is_scaling_assumed = "mean" in assumed_options or "std" in assumed_options
    colors = [color]
    if "color" in assumed_options and color != "gray":
        colors = ["rgb", "bgr"]
    configs = [config]
    if is_scaling_assumed:
        configs += [replace(config, mean=mean, std=std) for mean, std in _COMMON_SCALINGS]
    candidates = dict.fromkeys(
        _resolve_normalization(candidate_config, options, candidate_color)
        for candidate_config in configs
        for candidate_color in colors
    )
    return ResolvedInputs(
        preprocessing,
        normalization,
        assumed_options,
        alternative_normalizations=[other for other in candidates if other != normalization],
        has_default_scaling=config.has_default_scaling or not is_scaling_assumed,
    )


def compute_fill_color(normalization: Normalization) -> tuple[int, ...]:
    """Return the RGB color of a letterbox's padding, which is zero after `normalization`."""
    return tuple(max(0, round(value)) for value in normalization.mean_rgb)


def create_unknown_scaling_error(model_name: str) -> EdgeAdaptError:
    """Return the error for a model whose pixel range is unknown and has no default."""

    def format_scaling(mean: float, std: float) -> str:
        return f"{format_option('mean', mean)} {format_option('std', std)}"

    return EdgeAdaptError(
        f"{model_name} does not specify how its pixels are scaled, and channels-last models "
        f"differ. For -1 to 1, add {format_scaling(0.5, 0.5)}; for 0 to 1, {format_scaling(0, 1)}; "
        f"for 0 to 255, {format_scaling(0, 0.003921569)}."
    )


def _round_channel_values(values: tuple[float, ...]) -> float | tuple[float, ...]:
    """Round `values` for display, and reduce equal ones to a single number."""
    rounded = tuple(round(value, 9) for value in values)
    return rounded[0] if len(set(rounded)) == 1 else rounded


def _resolve_normalization(
    config: PretrainedConfig, options: InputOptions, color: str
) -> Normalization:
    config_color = config.color or "rgb"
    return Normalization(
        color,
        _resolve_channel_values(options.mean, config.mean or IMAGENET_MEAN, config_color, color),
        _resolve_channel_values(options.std, config.std or IMAGENET_STD, config_color, color),
    )


def _resolve_channel_values(
    option_values: float | Sequence[float] | None,
    config_values: Sequence[float],
    config_color: str,
    color: str,
) -> tuple[float, ...]:
    """Return one mean or standard deviation per channel of `color`."""
    values = option_values
    if values is None:
        values = tuple(config_values)
        if color == "gray":
            return (sum(values) / len(values),)
        if color != config_color:
            values = values[::-1]
    channel_values = tuple(map(float, values if isinstance(values, Sequence) else [values]))
    return channel_values * 3 if len(channel_values) == 1 and color != "gray" else channel_values
