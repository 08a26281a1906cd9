"""What report.html tells its reader, for each recommendation."""

import re
import shutil

import pytest
import torch

from edgeadapt.data.labels.reading import read_label_set
from edgeadapt.evaluation.error_analysis import analyze_errors
from edgeadapt.evaluation.latency_candidates import LatencyCandidate
from edgeadapt.evaluation.verdict import (
    PairedPredictions,
    compute_source_kept_verdict,
    compute_verdict,
)
from edgeadapt.workflows.report import ReportData, write_fit_report
from edgeadapt_runtime.image.preprocessing import Preprocessing

LABELS = ["person", "empty"]
SHOT_COUNTS = {"person": 33, "empty": 1}
CANDIDATES = [
    LatencyCandidate("/models/private/resnet18", (224, 224), 10, 0.9, False),
    LatencyCandidate("resnet18", (128, 128), 4, 0.85, True),
    LatencyCandidate("resnet18", (64, 64), 1.6, 0.7, False),
    LatencyCandidate("vit_small_patch14_dinov2.lvd142m", (224, 224), 62, None, False),
]


def create_predictions(before_correct, after_correct, class_count=2):
    """Return predictions on 20 validation images, of which each model's first ones are correct."""
    indices = torch.arange(20)
    targets = indices % class_count
    before = torch.where(indices < before_correct, targets, 1 - targets)
    after = torch.where(indices < after_correct, targets, 1 - targets)
    return PairedPredictions("validation", targets, indices, before, after, 2)


@pytest.fixture
def write_report(bundle, support_directory):
    """Writes a report for `predictions`, and returns its HTML and the verdict."""

    def write_report(predictions, verdict=None, is_adapted=True, **fields):
        verdict = verdict or compute_verdict(predictions, LABELS)
        targets = torch.arange(2).repeat_interleave(torch.tensor([*SHOT_COUNTS.values()]))
        data = ReportData(
            model="lab",
            student=None,
            is_backbone=False,
            is_adapted=is_adapted,
            method="auto",
            labels=LABELS,
            shot_counts=SHOT_COUNTS,
            replayed_count=0,
            new_classes=[],
            unlabeled_count=0,
            verdict=verdict,
            error_analysis=analyze_errors(predictions, LABELS, targets, torch.arange(34), []),
            preprocessing=Preprocessing(32, 32),
            timed_frame_size=(32, 32),
            support=read_label_set(support_directory, "support"),
            **fields,
        )
        write_fit_report(bundle, data, embed_images=False, backend="cpu")
        return (bundle / "private" / "report.html").read_text("utf-8"), verdict

    return write_report


def extract_text(html):
    return " ".join(re.sub(r"<[^>]*>", " ", html.partition("<body>")[2]).split())


@pytest.mark.parametrize(
    ("correct_counts", "heading", "next_step"),
    [
        ((12, 19), "Deploy this model", "edgeadapt export BUNDLE"),
        ((15, 16), "Label more images", "edgeadapt collect SOURCE"),
        ((20, 20), "Keep the source model", "None, if you already serve"),
    ],
)
def test_report_opens_with_recommendation_and_next_step(
    correct_counts, heading, next_step, write_report
):
    html, verdict = write_report(create_predictions(*correct_counts))
    text = extract_text(html)
    assert text.startswith(f"Recommendation {heading}")
    assert text.count("Recommendation") == 1
    assert next_step in text[text.index("Next step") : text.index("Evidence")]
    left, width = re.search(r'class="interval" x="(.*?)%".*? width="(.*?)%"', html).groups()
    assert float(left) == pytest.approx(100 * verdict.low, abs=0.1)
    assert float(left) + float(width) == pytest.approx(100 * verdict.high, abs=0.2)
    # Only the verdict says how many images to add.
    requested_counts = re.findall(r"to add: about (\d+)", text)
    assert list(map(int, requested_counts)) == list(verdict.more_shots.values())


def test_report_names_class_that_was_not_evaluated(write_report):
    html, _ = write_report(create_predictions(10, 16, class_count=1))
    opening, details = extract_text(html).split("Evidence")
    assert "Only 1 of 2 classes was evaluated. Nothing is known about empty." in opening
    assert "%" not in opening
    assert "helped" not in details
    assert "Recall of person alone" in details
    assert "empty 1 0 not evaluated It has only 1 shot." in details
    assert "person 16 4 empty not evaluated" in details  # The confusion matrix.


def test_report_does_not_call_kept_source_adapted(write_report):
    predictions = create_predictions(19, 10)
    verdict = compute_source_kept_verdict(predictions, predictions.before, LABELS)
    text = extract_text(write_report(create_predictions(19, 19), verdict, is_adapted=False)[0])
    assert "holds the source model “lab”, with its weights unchanged" in text
    assert "adapted" not in text
    assert "The discarded model: 50%" in text


def test_report_plots_latency_candidates_on_logarithmic_axis(write_report):
    predictions = create_predictions(12, 19)
    assert "against latency" not in write_report(predictions)[0]
    html, _ = write_report(predictions, latency_candidates=CANDIDATES, latency_budget=4)
    plot = html.partition('class="plot latency"')[2]
    points = sorted(
        (float(x), float(y)) for x, y in re.findall(r'<circle cx="(.*?)%" cy="(.*?)%"', plot)
    )
    xs, ys = zip(*points, strict=True)
    assert xs[1] - xs[0] == pytest.approx(xs[2] - xs[1], abs=0.1)  # Each latency is 2.5x the last.
    assert ys[0] - ys[1] == pytest.approx(3 * (ys[1] - ys[2]), abs=0.1)
    assert all(0 <= value <= 100 for value in xs + ys)
    assert f'class="limit" x1="{xs[1]}%"' in plot
    assert "2. resnet18 (selected) 128 × 128 4.00 ms 85%" in extract_text(html)  # noqa: RUF001
    assert "62.00 ms not evaluated" in extract_text(html)
    assert "private" not in html


@pytest.mark.parametrize("accuracy", [None, 0, 1])
def test_report_shows_single_latency_candidate(accuracy, write_report):
    candidates = [LatencyCandidate("<b>", (64, 32), 1, accuracy, True)]
    html, _ = write_report(create_predictions(12, 19), latency_candidates=candidates)
    assert "1. &lt;b&gt; (selected)" in html
    assert ("plot latency" in html) == (accuracy is not None)


def test_report_fits_phone_screen(write_report):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    from playwright.sync_api import sync_playwright

    predictions = create_predictions(15, 16)
    html, _ = write_report(predictions, latency_candidates=CANDIDATES, latency_budget=4)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": 390, "height": 800})
        page.set_content(html)
        overflows = page.locator("html, .scroll").evaluate_all(
            "elements => elements.map(element => element.scrollWidth - element.clientWidth)"
        )
    assert set(overflows) == {0}
