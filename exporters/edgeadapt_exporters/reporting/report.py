"""Write `report.html`: the evaluation from `fit`, and each variant's size, latency and cost."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from edgeadapt_exporters.bundle.layout import FINDINGS_FILE, REPORT_HTML_FILE
from edgeadapt_exporters.reporting.findings import parse_findings
from edgeadapt_exporters.reporting.rendering import render_page
from edgeadapt_exporters.validation.accuracy_cost import get_accuracy_cost
from edgeadapt_runtime.bundle.manifest import read_variants
from edgeadapt_runtime.bundle.schema import create_damaged_bundle_error
from edgeadapt_runtime.tools.frame_latency import measure_frame_latencies


def write_report(bundle_directory: Path, backend: str = "auto", exported: bool = False) -> bool:
    """Time the bundle's variants on this machine, and render `private/report.html`.

    Args:
        bundle_directory: A bundle with its manifest.
        backend: The backend to time, or "auto" for all that are available.
        exported: Whether `export` has run, which selects the next step and a note.

    Returns:
        False, with nothing written, if the bundle has no `private/findings.json`.

    Raises:
        BundleError: `private/findings.json` is damaged.
    """
    findings_path = bundle_directory / FINDINGS_FILE
    if not findings_path.is_file():
        return False
    try:
        context = parse_findings(json.loads(findings_path.read_bytes()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise create_damaged_bundle_error(findings_path, "cannot be read") from error
    context["variants"] = _measure_variants(bundle_directory, context["timed_frame_size"], backend)
    context["exported"] = exported
    report_path = bundle_directory / REPORT_HTML_FILE
    render_page("edgeadapt_exporters.reporting", "report.html.jinja", context, report_path)
    return True


def _measure_variants(
    bundle_directory: Path, frame_size: Sequence[int], backend: str
) -> list[dict[str, Any]]:
    """Return each variant's size, accuracy cost, and timing on its fastest backend."""
    timings = measure_frame_latencies(bundle_directory, frame_size, backend)
    timings.sort(key=lambda timing: timing.latency_ms)
    return [
        {
            "name": name,
            "megabytes": variant.path.stat().st_size / 1e6,
            "timing": next((timing for timing in timings if timing.variant == name), None),
            "cost": get_accuracy_cost(variant),
        }
        for name, variant in read_variants(bundle_directory).items()
    ]
