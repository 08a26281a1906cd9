"""report.html shows the evaluation, and discloses no path and no unrequested image."""

import shutil
from html.parser import HTMLParser

import pytest

import edgeadapt
from runtime_fixtures import CLASSES, FORMAT_1_BUNDLE, FORMAT_2_BUNDLE, generate_images
from support.cli import run_cli_expecting_error
from support.datasets import write_class_directories, write_images
from support.models import run_fit


class ParsedReport(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.text = ""
        self.tags = set()
        self.links = []
        self.rectangles = []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]
        if tag == "rect":
            values = dict(attributes)
            self.rectangles.append([values.get(key) for key in ("x", "y", "width", "height")])

    def handle_data(self, data):
        self.text += f" {data}"


@pytest.fixture
def support_with_label_error(tmp_path):
    """A support set with one image of class 1 filed under class 0, and few images of class 2."""
    counts = dict(zip(CLASSES, (10, 10, 3), strict=True))
    directory = write_class_directories(tmp_path / "support", counts)
    write_images(directory / CLASSES[0] / "monday", generate_images(1, 1, seed=4))
    return directory


@pytest.mark.parametrize("method", ["auto", "lccs"])
def test_report_lists_label_error_and_class_needing_shots(
    method, source_model, support_with_label_error, tmp_path
):
    result = run_fit(support_with_label_error, source_model, tmp_path / "out", method=method)
    [issue] = result.error_analysis.label_issues
    assert (issue.file, issue.predicted_label) == ("red lamp/monday/0000.png", CLASSES[1])
    assert list(result.error_analysis.needs_shots) == CLASSES[2:]
    report = ParsedReport(result.report)
    assert issue.file in report.text
    assert result.error_analysis.needs_shots[CLASSES[2]].capitalize() in report.text
    if method == "auto":
        assert result.verdict.summary.partition(" Recommendation:")[0] in report.text
    else:
        assert result.verdict is None
        assert "evaluated only on a validation set" in report.text
    assert str(tmp_path) not in result.report.read_text()
    assert not report.links


def test_report_embeds_images_on_request_and_lists_exported_variant(
    source_model, support_with_label_error, tmp_path
):
    options = {"report_pictures": True, "crop": (4, 2, 20, 24)}
    result = run_fit(support_with_label_error, source_model, tmp_path / "out", **options)
    assert "int8" not in ParsedReport(result.report).text
    export_result = edgeadapt.export(result.bundle, deploy=tmp_path / "deploy")
    report = ParsedReport(export_result.report)
    assert export_result.costs["int8"].summary in report.text
    assert report.text.count(" ms") == 2
    assert [link[:23] for link in report.links] == ["data:image/jpeg;base64,"] * 2
    assert report.rectangles[-1] == ["4", "2", "20", "24"]
    assert not list((tmp_path / "deploy").rglob("*.html"))


def test_report_escapes_class_and_file_names(source_model, tmp_path):
    names = ["<script>alert(1)", '"><iframe src=x>', "{{ 7 * 7 }}"]
    directory = write_class_directories(tmp_path / "support", dict.fromkeys(names, 7))
    write_images(directory / names[0] / '"><iframe>', generate_images(1, 1, seed=4))
    result = run_fit(directory, source_model, tmp_path / "out", classes=names, report_pictures=True)
    report = ParsedReport(result.report)
    assert all(name in report.text for name in names)
    assert not report.tags & {"script", "iframe"}


def test_report_preserves_user_file_of_same_name_in_older_bundle(
    source_model, support_directory, tmp_path
):
    bundle = shutil.copytree(FORMAT_1_BUNDLE, tmp_path / "adapted")
    (bundle / "private" / "report.html").write_text("user data")
    assert edgeadapt.export(bundle).report is None
    run_fit(support_directory, source_model, bundle)
    assert (bundle / "private" / "report.html.1").read_text() == "user data"


def test_report_renders_findings_of_released_bundle(tmp_path):
    bundle = shutil.copytree(FORMAT_2_BUNDLE, tmp_path / "adapted")
    report = ParsedReport(edgeadapt.export(bundle).report)
    assert "9 labelled images and 6 unlabelled frames" in report.text
    assert "53% to 100%" in report.text
    assert "recall after precision after" in report.text
    findings = "private/findings.json"
    assert (bundle / findings).read_bytes() == (FORMAT_2_BUNDLE / findings).read_bytes()


@pytest.mark.parametrize("content", ["", "[]", "{}"])
def test_export_reports_damaged_findings(content, bundle):
    (bundle / "private" / "findings.json").write_text(content)
    assert "findings.json cannot be read" in run_cli_expecting_error("export", bundle)
