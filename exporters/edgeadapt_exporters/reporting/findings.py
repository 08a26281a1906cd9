"""Parse `findings.json` into the variables of the report's template.

Existing bundles depend on its keys. A key that is read with `get` is absent from older bundles.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from edgeadapt_exporters.reporting.latency_plot import layout_latency_plot

# A larger confusion matrix is unreadable, so only the classes with the most errors are shown.
_MAX_MATRIX_CLASSES = 32


def parse_findings(findings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the template variables for the contents of a `findings.json`."""
    analysis = findings["review"]
    verdict = findings["verdict"] or {}
    recommendation = verdict.get("recommendation")
    # The report's heading is the recommendation, so the summary's last sentence would repeat it.
    explanation = verdict.get("summary", "").partition(f" Recommendation: {recommendation}")[0]
    label_issues = [
        {
            "file": issue["file"],
            "label": issue["label"],
            "predicted_label": issue["looks_like"],
            "confidence": issue["score"],
        }
        for issue in analysis["suspects"]
    ]
    latency_candidates = sorted(findings.get("latency_candidates", []), key=lambda item: item["ms"])
    latency_budget = findings.get("latency_budget")
    return {
        "model_name": findings["model"],
        "source_is_backbone": findings["backbone"],
        "is_adapted": findings.get("adapted", verdict.get("outcome") != "source kept"),
        "method": findings["method"],
        "support_count": sum(findings["shots"].values()),
        "replayed_count": findings["replayed"],
        "new_classes": findings["new_classes"],
        "unlabeled_count": findings["frames"],
        "verdict": verdict,
        "recommendation": recommendation,
        "explanation": explanation,
        "more_shots": verdict.get("more_shots", {}),
        "student": findings.get("student"),
        "classes": _list_classes(findings),
        "confusion_matrix": _build_confusion_matrix(
            analysis["after"], analysis["confusions"], findings["labels"]
        ),
        "label_issues": label_issues,
        "input_size": findings["input"],
        "frame_size": findings["frame"],
        "visible_box": findings["seen"],
        "timed_frame_size": findings["timed_frame"],
        "frame_thumbnail": findings["frame_picture"],
        "issue_thumbnails": findings["pictures"],
        "latency_candidates": latency_candidates,
        "latency_budget": latency_budget,
        "latency_plot": layout_latency_plot(latency_candidates, latency_budget),
    }


def _list_classes(findings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return a row for each class of the model. Its metrics are None if it was not evaluated."""
    analysis = findings["review"]
    source_metrics = {metrics["label"]: metrics for metrics in analysis["before"]}
    bundle_metrics = {metrics["label"]: metrics for metrics in analysis["after"]}
    return [
        {
            "label": label,
            "shot_count": findings["shots"].get(label, 0),
            "before": None if findings["backbone"] else source_metrics.get(label),
            "after": bundle_metrics.get(label),
            "weakness": analysis["needs_shots"].get(label),
        }
        for label in findings["labels"]
    ]


def _build_confusion_matrix(
    class_metrics: Sequence[Mapping[str, Any]],
    confusions: Sequence[Mapping[str, Any]],
    labels: Sequence[str],
) -> dict[str, Any]:
    """Combine the diagonal, which follows from each class's recall, with the stored errors."""
    counts: Counter[tuple[str, str]] = Counter()
    for metrics in class_metrics:
        counts[metrics["label"], metrics["label"]] = round(metrics["recall"] * metrics["count"])
    # Among classes without errors, those that were evaluated come first.
    error_counts = Counter(dict.fromkeys([*(label for label, _ in counts), *labels], 0))
    for confusion in confusions:
        pair = (confusion["actual"], confusion["predicted"])
        counts[pair] = confusion["count"]
        error_counts.update(dict.fromkeys(pair, confusion["count"]))
    shown_labels = {label for label, _ in error_counts.most_common(_MAX_MATRIX_CLASSES)}
    return {
        "counts": counts,
        "labels": [label for label in labels if label in shown_labels],
        "is_truncated": len(shown_labels) < len(labels),
    }
