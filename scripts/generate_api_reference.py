#!/usr/bin/env python3
"""Write docs/api.md from the Google-style docstrings of the public Python API.

Signatures omit their annotations, because the text of an annotation depends on the Python version.
"""

import dataclasses
import inspect
import re
import textwrap
import types
import typing
from collections.abc import Iterator
from pathlib import Path

import edgeadapt
import edgeadapt_runtime
from edgeadapt_runtime.errors import InvalidOptionError
from edgeadapt_runtime.inference.classifier import ClassifierStats
from edgeadapt_runtime.streams.reader import StreamStatus
from edgeadapt_runtime.streams.result_stream import ResultStream, StreamStats
from edgeadapt_runtime.utils.latency import LatencyPercentiles

OUTPUT_PATH = Path(__file__).resolve().parents[1] / "docs" / "api.md"
LINE_WIDTH = 100
# Callers receive these, although neither package exports them.
RUNTIME_RESULT_CLASSES = (
    ClassifierStats,
    ResultStream,
    StreamStats,
    StreamStatus,
    LatencyPercentiles,
    InvalidOptionError,
)
HEADER = """\
# Python API reference

<!-- Do not edit. Change the docstring, then run scripts/generate_api_reference.py. -->

`help()` shows the same text, with type annotations. Each `edgeadapt` function is the command of the
same name (`evaluate` is `eval`), and `--json` prints its result with the attribute names as keys.
Both packages also have `__version__`, and `edgeadapt` re-exports `EdgeAdaptError`."""


def format_signature(name: str, function: typing.Any) -> str:
    """Return a code block with the call signature of a function or a class."""
    arguments = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in arguments:
            arguments.append("*")
        if parameter.default is not parameter.empty:
            default = getattr(parameter.default, "__name__", repr(parameter.default))
            arguments.append(f"{parameter.name}={default}")
        elif parameter.name != "self":
            arguments.append(str(parameter.replace(annotation=parameter.empty)))
    call = f"{name}({', '.join(arguments)})"
    # Not a `python` block, which formatters would try to parse: a bare `*` is not a valid call.
    return f"```text\n{textwrap.fill(call, LINE_WIDTH, subsequent_indent='    ')}\n```"


def format_docstring(item: object) -> str:
    """Convert a docstring to Markdown. Sections of `name: description` entries become lists."""
    description, *sections = re.split(r"^([A-Z]\w+):\n", inspect.getdoc(item) or "", flags=re.M)
    blocks = [description.strip()]
    for title, indented_body in zip(sections[::2], sections[1::2], strict=True):
        body = textwrap.dedent(indented_body).strip()
        if title in ("Args", "Attributes", "Raises"):
            body = re.sub(r"^([*\w]+):", r"- `\1`:", body, flags=re.M).replace("\n    ", "\n  ")
        elif body.startswith(">>>"):
            body = f"```pycon\n{body}\n```"
        blocks += [f"**{title}**", body]
    return "\n\n".join(blocks)


def format_entry(name: str, item: typing.Any, *, with_methods: bool = True) -> Iterator[str]:
    """Yield the Markdown blocks of a function, or of a class and its public members."""
    yield f"### `{name}`"
    is_class = inspect.isclass(item)
    if is_class and issubclass(item, Exception):
        yield f"A subclass of `{item.__base__.__name__}`."
    elif not is_class or (with_methods and "Args:" in item.__doc__):
        yield format_signature(name, item)
    yield format_docstring(item)
    for member_name, member in vars(item).items() if is_class else ():
        is_method = isinstance(member, types.FunctionType | classmethod | staticmethod)
        if member_name.startswith("_"):
            continue
        if isinstance(member, property):
            yield f"#### `{name}.{member_name}`\n\n{format_docstring(member)}"
        elif is_method and with_methods:
            method = getattr(item, member_name)
            yield f"#### `{name}.{member_name}`"
            yield format_signature(member_name, method)
            yield format_docstring(method)


def find_result_classes(annotation: typing.Any) -> Iterator[type]:
    """Yield the dataclasses in a type annotation and, recursively, those in their fields."""
    children = typing.get_args(annotation)
    if dataclasses.is_dataclass(annotation):
        yield annotation
        children = typing.get_type_hints(annotation).values()
    for child in children:
        yield from find_result_classes(child)


def generate_reference() -> str:
    """Return the text of docs/api.md."""
    blocks = [HEADER]
    exported = [getattr(edgeadapt, name) for name in edgeadapt.__all__]
    functions = list(filter(inspect.isfunction, exported))
    runtime_classes = [getattr(edgeadapt_runtime, name) for name in edgeadapt_runtime.__all__]
    runtime_classes += RUNTIME_RESULT_CLASSES
    result_classes = dict.fromkeys(
        result_class
        for function in functions
        for result_class in find_result_classes(typing.get_type_hints(function)["return"])
        if result_class not in runtime_classes
    )
    for title, items, with_methods in (
        ("`edgeadapt` functions", functions, True),
        ("`edgeadapt` inputs", [edgeadapt.LabeledImages], True),
        ("`edgeadapt` results", result_classes, False),
        ("`edgeadapt_runtime`", runtime_classes, True),
    ):
        links = ", ".join(f"[`{item.__name__}`](#{item.__name__.lower()})" for item in items)
        blocks += [f"## {title}", textwrap.fill(links, LINE_WIDTH)]
        for item in items:
            blocks += format_entry(item.__name__, item, with_methods=with_methods)
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(generate_reference(), encoding="utf-8")
