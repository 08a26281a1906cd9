"""The `student` and `teacher` options: the networks that `fit` may ship, and their input sizes."""

import os
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from edgeadapt.config import AUTO_STUDENT, DEFAULT_TEACHER, FitConfig
from edgeadapt.data.fit_data import FitData
from edgeadapt.data.input_sizes import compute_side, list_smaller_sizes, measure_image_side
from edgeadapt.models.auxiliary import AuxiliaryNetwork
from edgeadapt.models.heads import get_feature_count, widen_head
from edgeadapt.models.loading.architectures import Architecture
from edgeadapt.models.loading.factory import DEFAULT_BACKBONE, SourceModel
from edgeadapt.models.loading.teacher import (
    MAX_TEACHER_SIDE,
    Teacher,
    TeacherLoadResult,
    load_backbone,
    try_load_teacher,
)
from edgeadapt.recipes.candidates import Student
from edgeadapt.recipes.pipeline import PipelineResult
from edgeadapt_runtime.errors import EdgeAdaptError, format_option
from edgeadapt_runtime.utils.latency import time_calls
from edgeadapt_runtime.utils.progress import show_spinner
from edgeadapt_runtime.utils.text import format_list

TeacherLoader = Callable[[str], TeacherLoadResult]

# `student="auto"` adds this to its candidates under a latency budget.
FAST_BACKBONE = "mobilenetv4_conv_small.e2400_r224_in1k"

# The teacher gains nothing from enlarging an image further than this.
_MAX_TEACHER_ENLARGEMENT = 2.2
_MIN_TEACHER_SIDE = 84
# A teacher that is not shipped needs little more than the smallest input of the student.
_TEACHER_SIDE_RATIO = 1.15
_TIMING_RUN_COUNT = 7


@dataclass(frozen=True)
class StudentChoice:
    """A student, and how a later fit can rebuild it from the bundle."""

    student: Student
    architecture: Architecture | None


def get_teacher_name(config: FitConfig) -> str:
    """Return the `teacher` option, or its default."""
    return os.fspath(config.teacher or DEFAULT_TEACHER)


def load_sized_teacher(config: FitConfig, data: FitData, load: TeacherLoader) -> TeacherLoadResult:
    """Load the teacher if an option needs it, at a size that suits the source and the images."""
    if config.unlabelled is None and config.student != AUTO_STUDENT:
        return TeacherLoadResult(None, None)
    teacher, skip_reason = load(get_teacher_name(config))
    if teacher is None:
        return TeacherLoadResult(None, skip_reason)
    native = data.native_preprocessing
    native_side = compute_side(native)
    image_side = measure_image_side(data)
    side = min(MAX_TEACHER_SIDE, native_side, _MAX_TEACHER_ENLARGEMENT * image_side)
    smaller_sizes = list_smaller_sizes(native, image_side)
    if smaller_sizes and config.student is None and config.size is None:
        side = min(side, _TEACHER_SIDE_RATIO * compute_side(smaller_sizes[0]))
    scale = max(side, _MIN_TEACHER_SIDE) / native_side
    size = replace(native, height=round(scale * native.height), width=round(scale * native.width))
    return TeacherLoadResult(teacher.resize(size), None)


def list_students(
    config: FitConfig, source_model: SourceModel, data: FitData, teacher: Teacher | None
) -> list[StudentChoice]:
    """Return the networks that the `student` option allows, in order of preference.

    Raises:
        EdgeAdaptError: A named student cannot be loaded, or lacks the shots of some class.
    """
    choices = _list_architectures(config, source_model, data, teacher)
    if config.unlabelled is None or config.size is not None:
        return choices
    image_side = measure_image_side(data)

    def allow_smaller_sizes(choice: StudentChoice) -> StudentChoice:
        sizes = list_smaller_sizes(choice.student.preprocessing, image_side)
        return replace(choice, student=replace(choice.student, smaller_sizes=sizes))

    return list(map(allow_smaller_sizes, choices))


def _list_architectures(
    config: FitConfig, source_model: SourceModel, data: FitData, teacher: Teacher | None
) -> list[StudentChoice]:
    preprocessing = source_model.inputs.preprocessing
    source = StudentChoice(Student(source_model.network, preprocessing), source_model.architecture)
    if config.student is None:
        return [source]
    targets = data.get_support_set(data.native_preprocessing).targets
    if absent_classes := data.class_mapping.with_present_classes(targets).absent_classes:
        if config.student == AUTO_STUDENT:
            return [source]
        raise EdgeAdaptError(
            f"{format_option('student')} needs a shot of every class, because only the source "
            f"model knows {format_list(absent_classes)}."
        )

    teacher_name = get_teacher_name(config)
    if config.student == AUTO_STUDENT:
        choices = [source]
        if teacher:
            choices.append(_create_teacher_choice(teacher_name, teacher, source_model))
        for name in (DEFAULT_BACKBONE, FAST_BACKBONE) if config.latency else (DEFAULT_BACKBONE,):
            if name != source_model.name and (backbone := try_load_teacher(name).teacher):
                choices.append(_create_choice(name, backbone.resize(preprocessing)))
        return choices
    name = os.fspath(config.student)
    if teacher and name == teacher_name and config.size is None:
        return [_create_teacher_choice(name, teacher, None)]
    try:
        with show_spinner("Loading the student"):
            return [_create_choice(name, load_backbone(name).resize(preprocessing))]
    except EdgeAdaptError as error:
        raise EdgeAdaptError(f"{format_option('student')}: {error}") from error


def _create_choice(name: str, backbone: Teacher, teacher_feature_count: int = 0) -> StudentChoice:
    student = Student(backbone.network, backbone.preprocessing, name, False, teacher_feature_count)
    return StudentChoice(student, backbone.architecture)


def _create_teacher_choice(
    name: str, teacher: Teacher, source_model: SourceModel | None
) -> StudentChoice:
    """Return the teacher, joined with the source model if that has classes to contribute."""
    feature_count = get_feature_count(teacher.network.head)
    if (
        source_model is None
        or not source_model.labels
        or source_model.network.auxiliary
        or source_model.inputs.preprocessing != source_model.native_preprocessing
        or teacher.architecture is None
    ):
        return _create_choice(name, teacher, feature_count)
    source = source_model.network
    network = source.copy_with_head(widen_head(source.head, feature_count))
    size = (teacher.preprocessing.height, teacher.preprocessing.width)
    backbone = teacher.network.copy_with_head(nn.Identity())
    network.auxiliary = AuxiliaryNetwork(backbone, size, teacher.architecture.to_json())
    student = Student(
        network, source_model.native_preprocessing, f"source + {name}", True, feature_count
    )
    return StudentChoice(student, source_model.architecture)


def describe_size_choice(adapted: PipelineResult, students: Sequence[Student]) -> str | None:
    """Return why the input is smaller than that of the adapted one of `students`, if it is."""
    chosen = adapted.student.preprocessing
    sizes = {student.name: student.preprocessing for student in students}
    largest = sizes.get(adapted.student.name, chosen)
    if chosen == largest:
        return None
    return (
        f"Reduced from {largest.width}x{largest.height}, since held-out frames showed no gain from "
        f"a larger input. Set {format_option('size')} to override this."
    )


def describe_student_choice(
    config: FitConfig, adapted: PipelineResult, teacher: Teacher | None, skip_reason: str | None
) -> str | None:
    """Return what `student="auto"` chose, or what it would gain, with the cost in latency."""
    option = format_option("student", AUTO_STUDENT)
    if config.student == AUTO_STUDENT and skip_reason:
        return f"{option} could not consider the teacher: {skip_reason}."
    if config.student == AUTO_STUDENT and adapted.student.name is None:
        return f"{option} kept your architecture, as the most accurate one that qualified."
    if teacher is None or config.student is not None or adapted.teacher_gain is None:
        return None
    teacher_seconds = _time_network(Student(teacher.network, teacher.preprocessing))
    return (
        f"{option} would add the teacher to the model, and gain about "
        f"{100 * adapted.teacher_gain:.0f} points on the held-out shots. A frame would take about "
        f"{1 + teacher_seconds / _time_network(adapted.student):.0f} times as long, as timed in "
        "PyTorch on this CPU."
    )


def _time_network(student: Student) -> float:
    size = (1, student.preprocessing.height, student.preprocessing.width, 3)
    image = torch.zeros(size, dtype=torch.uint8)
    durations = time_calls(lambda: student.network.forward_features(image), 0, _TIMING_RUN_COUNT)
    return statistics.median(durations)
