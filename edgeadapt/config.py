"""The options of every command: name, type, default, validation and help text.

The Python keyword arguments, their docstrings and the Click options are derived from these
dataclasses (see `edgeadapt.option_schema`). To add an option to both `fit` and `fleet`, add a field
to `FitOptions`, or to `AdaptationConfig` if a recipe reads it. An option of `fit` alone goes in
`FitConfig`.

A `...Config` class named after a command is that command's full signature; the other classes are
groups that commands share. This module must not import torch, because `--help` imports it.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Annotated, Any

from edgeadapt.option_schema import Config, Option
from edgeadapt_runtime.backends.registry import BACKEND_CHOICES, BACKEND_HELP
from edgeadapt_runtime.bundle.schema import DEFAULT_BUNDLE, PRECISION_HELP, PRECISIONS
from edgeadapt_runtime.errors import EdgeAdaptError, check_choice, format_option
from edgeadapt_runtime.image.regions import Regions
from edgeadapt_runtime.image.resize import RESIZE_MODES
from edgeadapt_runtime.utils.types import COLOR_FORMATS, StrPath

if TYPE_CHECKING:
    from torch import nn

# A `type` statement is evaluated lazily, so this does not import torch.
type ModelArgument = str | os.PathLike[str] | nn.Module

METHODS = ("auto", "lccs")
HEADS = ("source", "centroid", "finetuned")
MODEL_COLORS = ("rgb", "bgr", "gray")
COMPARED_METHODS = (
    *("source", "adabn", "test-time-bn", "tent", "finetune", "finetune-bn", "finetune-classifier"),
    *("finetune-features", "l2", "l2-sp", "delta", "late-fusion", "flute", "lccs", "lccs-source"),
    *("lccs-finetuned", "lccs-centroid", "lccs-then-bn", "auto"),
)
DEFAULT_TEACHER = "vit_small_patch14_dinov2.lvd142m"
NO_TEACHER = "none"
AUTO_STUDENT = "auto"
DEFAULT_RBN_MODEL = "resnet18.tv_in1k"
MAX_SUPPORT_IMAGES = 10_000
MAX_VALIDATION_IMAGES = 2000
MAX_FRAMES_TO_LABEL = 2000
# From this many shots per class, the LCCS paper finds that a nearest-centroid classifier beats the
# source model's head.
SUFFICIENT_SHOTS_PER_CLASS = 5

_MODEL_FORMS = (
    "a timm name, torchvision:NAME, a Hugging Face OWNER/NAME, a timm or transformers directory, "
    "FILE.py:FUNCTION, an ONNX file or a bundle"
)
_LABEL_FORMS = (
    "one subdirectory of images per class, a CSV file, COCO JSON, a YOLO data.yaml or Pascal VOC"
)
_MEMORY_HELP = "A `LabeledImages` is also accepted."
_MODULE_HELP = "An `nn.Module` is also accepted; it is copied and never modified."
_TEACHER_FORMS = f"a timm name or directory, or {NO_TEACHER}. Default: {DEFAULT_TEACHER}"


@dataclass(frozen=True, eq=False)
class LabeledImages:
    """Images and their labels in memory, for `fit`, `evaluate` and `compare`.

    Attributes:
        images: A list of Pillow images, uint8 arrays, encoded bytes or paths, or a uint8 array of
            shape (N, height, width, channels).
        labels: The class name of each image. An integer is a name too, never an output index.
        color: The color format of arrays, as for `Classifier`: "bgr" (OpenCV), "rgb" or another.
    """

    images: Any = field(repr=False)
    labels: Any = field(repr=False)
    color: str | None = None

    def __post_init__(self) -> None:
        if self.color is not None:
            check_choice("color", self.color, COLOR_FORMATS)


LabeledData = StrPath | LabeledImages


def _check_labeled_data(data: object) -> str | None:
    is_valid = isinstance(data, str | os.PathLike | LabeledImages)
    return None if is_valid else "must be a path, or edgeadapt.LabeledImages(images, labels)"


def _parse_vectors(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _check_vectors(vectors: object) -> str | None:
    is_valid = (isinstance(vectors, int) and vectors >= 1) or vectors in ("all", "90%")
    return None if is_valid else "must be a positive integer, 'all' or '90%'"


def _check_size(size: int | tuple[int, ...]) -> str | None:
    smallest_side = min(size) if isinstance(size, tuple) else size
    return None if smallest_side >= 1 else "must be at least 1 pixel per side"


def _check_channel_values(values: float | tuple[float, ...]) -> str | None:
    largest_value = max(values) if isinstance(values, tuple) else values
    return None if largest_value <= 1 else "must be for pixels scaled to [0, 1] (divide it by 255)"


def _check_latency(latency: float) -> str | None:
    return None if latency > 0 else "must be a positive number of milliseconds"


def _check_learning_rate(learning_rate: float) -> str | None:
    return None if 0 < learning_rate <= 1 else "must be greater than 0 and at most 1"


def _check_plot_path(path: StrPath) -> str | None:
    is_valid = os.fspath(path).lower().endswith((".png", ".svg", ".pdf"))
    return None if is_valid else "must end in .png, .svg or .pdf"


def _requests_teacher(teacher: StrPath | None) -> bool:
    return teacher is not None and str(teacher).lower() != NO_TEACHER


# Options that several commands declare in different positions.
_SourceModel = Annotated[
    ModelArgument | None,
    Option(f"The source model: {_MODEL_FORMS}. Default: a small ImageNet backbone.", _MODULE_HELP),
]
_ClassNames = Annotated[
    StrPath | Sequence[str] | None,
    Option(
        "The model's class names in output order, comma-separated or in a file. Default: the names "
        "stored with the model.",
        "A list of names is also accepted.",
        parse=str,
        metavar="LIST_OR_FILE",
    ),
]
_BoxMargin = Annotated[
    float | None,
    Option(
        "Extend each side of a bounding box by this fraction of its size, in the labelled data and "
        "in predict_boxes. Default: 0, or the one that `model` stores.",
        minimum=0,
        maximum=1,
        metavar="FRACTION",
    ),
]
_TrustClassOrder = Annotated[
    bool, Option("Skip checking the order of `classes` against the support images.")
]


@dataclass(frozen=True, kw_only=True)
class InputOptions(Config):
    """Overrides of the model's input preprocessing. None keeps the model's own setting."""

    size: Annotated[
        int | Sequence[int] | None,
        Option(
            "Input size in pixels: one side, or width and height. Default: the model's.",
            lengths=(1, 2),
            check=_check_size,
            parse=int,
            metavar="N|WIDTHxHEIGHT",
        ),
    ] = None
    resize: Annotated[
        str | None,
        Option(
            "How a frame is resized to `size`: stretched (squash), center-cropped (center) or "
            "letterboxed (pad). Default: the model's.",
            choices=RESIZE_MODES,
        ),
    ] = None
    color: Annotated[
        str | None,
        Option("Channel order of the model's input. Default: the model's.", choices=MODEL_COLORS),
    ] = None
    mean: Annotated[
        float | Sequence[float] | None,
        Option(
            "Normalization mean for pixels scaled to [0, 1]: one value, or one per channel. "
            "Default: the model's.",
            lengths=(1, 3),
            check=_check_channel_values,
            parse=float,
            metavar="A|A,B,C",
        ),
    ] = None
    std: Annotated[
        float | Sequence[float] | None,
        Option(
            "Normalization standard deviation, on the same scale as `mean`. Default: the model's.",
            lengths=(1, 3),
            check=_check_channel_values,
            parse=float,
            metavar="A|A,B,C",
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class ModelOptions(InputOptions):
    """The options of every command that loads a model."""

    weights: Annotated[
        StrPath | None,
        Option("Weights for the model: safetensors or a PyTorch checkpoint. Default: its own."),
    ] = None
    device: Annotated[
        str | None, Option("cpu, cuda or cuda:N. Default: a GPU if one is available.")
    ] = None


@dataclass(frozen=True, kw_only=True)
class SeedOptions(Config):
    """The option of every command that draws random numbers."""

    seed: Annotated[
        int, Option("Random seed, for reproducible runs.", minimum=0, maximum=2**63 - 1)
    ] = 0


@dataclass(frozen=True, kw_only=True)
class AdaptationConfig(SeedOptions):
    """The options that the adaptation recipes read."""

    method: Annotated[
        str,
        Option(
            "auto is the most accurate. lccs is the published LCCS method (Linear Combination "
            "Coefficients for batch normalization Statistics), and is faster.",
            choices=METHODS,
        ),
    ] = "auto"
    head: Annotated[
        str | None,
        Option(
            "Classifier head: source (the source model's), centroid (nearest-centroid) or "
            "finetuned. Default: finetuned for auto; for lccs, chosen from the shots.",
            choices=HEADS,
        ),
    ] = None
    vectors: Annotated[
        int | str | None,
        Option(
            "Number of LCCS spanning vectors: a count, all, or 90% (of the variance). Default: all "
            f"from {SUFFICIENT_SHOTS_PER_CLASS} shots per class, otherwise 1.",
            check=_check_vectors,
            parse=_parse_vectors,
            metavar="N|all|90%",
        ),
    ] = None
    epochs: Annotated[
        int | None,
        Option(
            "Epochs of the LCCS gradient stage; the paper uses 10. Default: 4, up to 64 steps; 0 "
            "for auto, unless `vectors` is given.",
            minimum=0,
        ),
    ] = None


@dataclass(frozen=True)
class FitOptions(AdaptationConfig, ModelOptions):
    """The options that `fit` and `fleet` share: all of `fit`'s except one camera's paths."""

    model: _SourceModel = None
    _: KW_ONLY
    classes: _ClassNames = None
    teacher: Annotated[
        StrPath | None,
        Option(
            f"The model that helps to pseudo-label the unlabelled frames: {_TEACHER_FORMS}.",
            parse=str,
        ),
    ] = None
    student: Annotated[
        StrPath | None,
        Option(
            "Ship another architecture: a timm name or directory, or auto for the most accurate of "
            "the source model, it together with the teacher, and the default backbone. Default: "
            "the source model's.",
            parse=str,
            metavar="NAME|auto",
        ),
    ] = None
    latency: Annotated[
        float | None,
        Option(
            "Latency budget per frame on this machine, in milliseconds. Shrinks the input "
            "resolution until the model meets it, which can cost accuracy. Default: no budget.",
            check=_check_latency,
            metavar="MS",
        ),
    ] = None
    frame: Annotated[
        Sequence[int] | None,
        Option(
            "Width and height of the frame on which latency is measured. Default: 1920x1080.",
            lengths=(2,),
            parse=int,
            metavar="WIDTHxHEIGHT",
        ),
    ] = None
    crop: Annotated[
        Sequence[int] | None,
        Option(
            "Classify only this box of each frame: x, y, width and height in pixels. Default: the "
            "whole frame.",
            lengths=(4,),
            parse=int,
            metavar="X,Y,WIDTH,HEIGHT",
        ),
    ] = None
    box_margin: _BoxMargin = None
    trust_class_order: _TrustClassOrder = False
    report_pictures: Annotated[bool, Option("Embed some of your images in report.html.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.student is not None and (self.method == "lccs" or self.head == "source"):
            conflict = ("method", "lccs") if self.method == "lccs" else ("head", "source")
            raise EdgeAdaptError(
                f"{format_option(*conflict)} keeps the source model's architecture. Omit either it "
                f"or {format_option('student')}."
            )


# A dataclass orders its positional fields base class first. A positional option that precedes the
# inherited `model` is therefore declared in a class of its own, listed as the last base.
@dataclass(frozen=True)
class _SupportArgument(Config):
    support: Annotated[
        LabeledData,
        Option(
            f"The support set (labelled shots): {_LABEL_FORMS}.",
            _MEMORY_HELP,
            check=_check_labeled_data,
        ),
    ]


@dataclass(frozen=True, kw_only=True)
class FitConfig(FitOptions, _SupportArgument):
    """The options of `fit`."""

    out: Annotated[StrPath, Option("Output directory for the bundle.")] = DEFAULT_BUNDLE
    unlabelled: Annotated[
        StrPath | None,
        Option("A directory or video of unlabelled frames, for self-training. Default: none."),
    ] = None
    validation: Annotated[
        LabeledData | None,
        Option(
            "Labelled images for the verdict, never trained on, in any format of `support`. "
            "Default: the val split of `support`; without one, cross-validation for auto, and no "
            "verdict for lccs.",
            check=_check_labeled_data,
        ),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.method == "lccs" and self.unlabelled is not None:
            raise EdgeAdaptError(
                f"{format_option('method', 'lccs')} does not use unlabelled frames. Omit either it "
                f"or {format_option('unlabelled')}."
            )
        if self.unlabelled is None and self.student is None and _requests_teacher(self.teacher):
            raise EdgeAdaptError(
                f"A teacher pseudo-labels frames, so {format_option('teacher')} needs "
                f"{format_option('unlabelled')}."
            )


@dataclass(frozen=True, kw_only=True)
class ExportOptions(Config):
    """The options that `export` and `fleet` share.

    `edgeadapt_exporters.pipeline.export` is in a lower package and spells out the same keywords. A
    contract test keeps the two equal.
    """

    precision: Annotated[
        str,
        Option(
            "auto keeps every variant that passes the accuracy gate. Any other value keeps that "
            "precision and fp32, or fails.",
            choices=PRECISIONS,
        ),
    ] = "auto"
    trt: Annotated[bool, Option("Add fp16 and int8 graphs for TensorRT, and engines.")] = False
    deploy: Annotated[
        StrPath | None,
        Option("Also write a copy for deployment to this directory, with none of your images."),
    ] = None
    triton: Annotated[
        StrPath | None, Option("Also write the model into this Triton model repository.")
    ] = None
    deepstream: Annotated[
        StrPath | None,
        Option("Also write a DeepStream nvinfer config, model and labels to this directory."),
    ] = None


@dataclass(frozen=True)
class _RootArgument(Config):
    root: Annotated[
        StrPath,
        Option(
            "A directory with one subdirectory per camera, each containing shots/ and optionally "
            "unlabelled/ and validation/.",
            cli="argument",
        ),
    ]


@dataclass(frozen=True, kw_only=True)
class FleetConfig(FitOptions, ExportOptions, _RootArgument):
    """The options of `fleet`."""

    out: Annotated[StrPath, Option("Output directory; it receives one bundle per camera.")]
    address: Annotated[
        str | None,
        Option("Address of a Ray cluster to join. Default: this machine only.", metavar="RAY"),
    ] = None
    threads: Annotated[int, Option("CPU cores per camera.", minimum=1)] = 1
    on_camera: Annotated[
        Callable[[Any, int, int], object] | None,
        Option(
            "Called for each adapted or failed camera with its `CameraResult`, its number and the "
            "camera count.",
            cli=None,
        ),
    ] = None


@dataclass(frozen=True)
class EvaluateConfig(Config):
    """The options of `evaluate` (`edgeadapt eval`)."""

    bundle: Annotated[StrPath, Option("The bundle to evaluate.", cli="argument")] = DEFAULT_BUNDLE
    _: KW_ONLY
    data: Annotated[
        LabeledData,
        Option(f"The test set: {_LABEL_FORMS}.", _MEMORY_HELP, check=_check_labeled_data),
    ]
    backend: Annotated[str, Option(BACKEND_HELP, choices=BACKEND_CHOICES)] = "auto"
    precision: Annotated[str, Option(PRECISION_HELP, choices=PRECISIONS)] = "auto"


@dataclass(frozen=True)
class CollectConfig(SeedOptions, ModelOptions):
    """The options of `collect`."""

    source: Annotated[
        StrPath | int,
        Option(
            "A video, a directory of images, a stream URL or a camera (camera:0).",
            parse=str,
            cli="argument",
        ),
    ]
    out: Annotated[StrPath, Option("The workspace directory to create or add to.")]
    _: KW_ONLY
    count: Annotated[
        int,
        Option("Number of frames to select for labelling.", minimum=1, maximum=MAX_FRAMES_TO_LABEL),
    ] = 35
    start: Annotated[
        float | str | None,
        Option("Where to start in a video file: 90, 90s, 10m or 2h. Default: 0.", metavar="T"),
    ] = None
    duration: Annotated[
        float | str | None,
        Option(
            "How long to read: 90, 90s, 10m or 2h. Default: until the source ends, or Ctrl-C.",
            metavar="T",
        ),
    ] = None
    model: Annotated[
        StrPath | None,
        Option(
            f"A model that suggests labels: {_MODEL_FORMS}. With a bundle, the frames that it is "
            "uncertain about are preferred. Default: no suggestions.",
            parse=str,
        ),
    ] = None
    classes: _ClassNames = None
    regions: Annotated[
        Regions | StrPath | None,
        Option(
            "A JSON file of named boxes to crop from each frame. Default: the workspace's regions, "
            "or the whole frame.",
            "A `Regions` object is also accepted.",
        ),
    ] = None
    validation: Annotated[
        int,
        Option(
            "Number of frames to hold out for validation, from blocks throughout the run.",
            minimum=0,
            maximum=MAX_FRAMES_TO_LABEL,
            metavar="N",
        ),
    ] = 0
    teacher: Annotated[
        StrPath | None,
        Option(f"The model whose embeddings measure similarity: {_TEACHER_FORMS}.", parse=str),
    ] = None
    ca_file: Annotated[StrPath | None, Option("A PEM certificate to trust for a camera's URL.")] = (
        None
    )


@dataclass(frozen=True)
class LabelConfig(Config):
    """The options of `label`."""

    directory: Annotated[
        StrPath, Option("The workspace that `collect` wrote.", metavar="DIR", cli="argument")
    ]
    _: KW_ONLY
    port: Annotated[
        int, Option("Loopback TCP port; 0 selects a free one.", minimum=0, maximum=65535)
    ] = 0
    on_ready: Annotated[
        Callable[[str], object], Option("Called with the page's URL once it is served.", cli=None)
    ] = print


@dataclass(frozen=True, kw_only=True)
class TrainingSchedule(SeedOptions):
    """The options that the source training loop reads."""

    epochs: Annotated[int, Option("Number of passes over `data`.", minimum=1)] = 10
    batch: Annotated[int, Option("Batch size, in source images per step.", minimum=2)] = 16
    rate: Annotated[
        float | None,
        Option(
            "Learning rate, relative to each tensor's RMS. Default: 0.004, or 0.001 for a model "
            "without BatchNorm.",
            check=_check_learning_rate,
        ),
    ] = None


@dataclass(frozen=True)
class TrainConfig(TrainingSchedule, ModelOptions):
    """The options of `train`."""

    data: Annotated[
        StrPath | Sequence[StrPath],
        Option(
            f"Training images: {_LABEL_FORMS}. Give one per source domain.",
            cli="repeated",
        ),
    ]
    model: _SourceModel = None
    _: KW_ONLY
    out: Annotated[StrPath, Option("Output directory for the trained model.")] = "trained"
    target: Annotated[
        StrPath | None,
        Option(
            "Unlabelled images from the new camera, for unsupervised domain adaptation with CDAN "
            "(a conditional domain adversarial network) and pseudo-labels. Default: none."
        ),
    ] = None
    teacher: Annotated[
        StrPath | None,
        Option(f"The model that helps to pseudo-label `target`: {_TEACHER_FORMS}.", parse=str),
    ] = None
    validation: Annotated[
        StrPath | None,
        Option("Validation images, in any format of `data`. Default: its val split, or a tenth."),
    ] = None
    mixstyle: Annotated[
        bool, Option("Use MixStyle, which mixes feature statistics to generalize to new domains.")
    ] = False
    rbn: Annotated[
        bool,
        Option(
            "Use RBN (refined batch normalization) blocks. The default model is then ResNet-18."
        ),
    ] = False
    box_margin: _BoxMargin = None
    on_epoch: Annotated[
        Callable[[Any], object] | None,
        Option("Called with an `EpochResult` after each epoch.", cli=None),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.target and _requests_teacher(self.teacher or None):
            raise EdgeAdaptError(
                f"A teacher pseudo-labels the target images, so {format_option('teacher')} needs "
                f"{format_option('target')}."
            )


@dataclass(frozen=True)
class DiagnoseConfig(ModelOptions):
    """The options of `diagnose`."""

    model: Annotated[
        ModelArgument,
        Option(
            f"The model: {_MODEL_FORMS}.", _MODULE_HELP, metavar="MODEL_OR_BUNDLE", cli="argument"
        ),
    ]
    data: Annotated[StrPath, Option("A directory of images, which need no labels.")]
    _: KW_ONLY
    plot: Annotated[
        StrPath | None,
        Option(
            "Output path of the plot: .png, .svg or .pdf. The command line's default is a new "
            "estimation-shift.png.",
            "None writes no plot.",
            check=_check_plot_path,
        ),
    ] = None


@dataclass(frozen=True)
class CompareConfig(SeedOptions, ModelOptions, _SupportArgument):
    """The options of `compare`."""

    data: Annotated[
        LabeledData,
        Option(
            "The test set, in any format of `support`. At most "
            f"{MAX_VALIDATION_IMAGES:,} images are used, sampled evenly across the classes.",
            check=_check_labeled_data,
        ),
    ]
    model: _SourceModel = None
    _: KW_ONLY
    classes: _ClassNames = None
    box_margin: _BoxMargin = None
    trust_class_order: _TrustClassOrder = False
    methods: Annotated[
        str | Sequence[str] | None,
        Option(
            "The methods to compare, comma-separated, or all. Default: source,finetune,lccs,auto.",
            f"A list is also accepted. The names are {', '.join(COMPARED_METHODS)}.",
            metavar="A,B|all",
        ),
    ] = None
    shots: Annotated[
        int | None,
        Option(
            "Shots per class to sample from `support` in each draw. Default: all of them.",
            minimum=1,
            metavar="K",
        ),
    ] = None
    draws: Annotated[int, Option("Number of runs of each method.", minimum=1, maximum=100)] = 3
    streams: Annotated[
        bool | Sequence[Any],
        Option(
            "Also evaluate on test streams that vary in batch size, order and class imbalance.",
            "A list of `StreamConfig` objects replaces the paper's 18 streams.",
        ),
    ] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.resolve_methods()

    def resolve_methods(self) -> list[str]:
        """Return the canonical names of the requested methods, without repeats.

        Streams mainly affect the test-time methods, so with `streams` the default includes them.
        """
        if self.methods is None:
            test_time_methods = ["test-time-bn", "tent"] if self.streams else []
            return ["source", *test_time_methods, "finetune", "lccs", "auto"]
        requested = self.methods.split(",") if isinstance(self.methods, str) else self.methods
        names = [name.strip().lower().replace("_", "-").replace(" ", "-") for name in requested]
        for name in names:
            check_choice("methods", name, (*COMPARED_METHODS, "all"))
        return list(COMPARED_METHODS if "all" in names else dict.fromkeys(names))
