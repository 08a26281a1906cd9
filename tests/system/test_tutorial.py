"""The tutorial as written, with the real models: its commands, buttons, keys and example."""

import contextlib
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import cv2
import pytest
from playwright.sync_api import expect, sync_playwright

from edgeadapt.config import DEFAULT_TEACHER
from edgeadapt.models.loading.teacher import try_load_teacher
from edgeadapt_runtime import Regions
from runtime_fixtures import REPOSITORY_ROOT
from support.browser import CHROMIUM, wait_for_images, wait_until_saved
from support.cli import run_cli
from support.tutorial import BAY_POSITIONS, BAY_SIZE, CLASS_NAMES, classify_bay, draw_regions

TUTORIAL = (REPOSITORY_ROOT / "docs" / "tutorial.md").read_text("utf-8")
FRAME_RATE = 5


def click_button(page, name):
    """Click the button that the tutorial calls `name`."""
    assert f"**{name}**" in " ".join(TUTORIAL.split())
    page.get_by_role("button", name=re.compile(f"^{name}")).click()


@contextlib.contextmanager
def open_labeling_page(browser, arguments):
    """Run `label`, yield the page at the URL that it prints, and then finish."""
    command = [sys.executable, "-c", "from edgeadapt.cli import main; main()", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            matches = (re.search(r"http://\S+", line) for line in server.stdout)
            page = browser.new_page()
            page.goto(next(filter(None, matches))[0])
            wait_for_images(page)
            yield page
            click_button(page, "Stop the server")
            assert server.wait(timeout=300) == 0
        finally:
            server.kill()


def save_regions(page):
    click_button(page, "Draw regions")
    draw_regions(page)
    click_button(page, "Save")
    expect(page.locator("#region-status")).to_contain_text("Saved as")
    click_button(page, "Close")
    click_button(page, "Finish")


def label_view(page, directory):
    """Label every image in the current view, by pressing its class's number."""
    image_count = len(list(directory.iterdir()))
    expect(page.locator("#grid figure")).to_have_count(image_count)
    for card in page.locator("#grid figure").all():
        card.click()
        wait_for_images(page)
        image = cv2.imread(directory / card.get_attribute("title"))
        page.keyboard.press(str(CLASS_NAMES.index(classify_bay(image)) + 1))
        wait_until_saved(page)
    assert not list(directory.iterdir())


def label_images(page):
    for name in CLASS_NAMES:
        assert f"`{name}`" in TUTORIAL
        page.keyboard.type(f"n{name}\n")
        expect(page.locator("#classes")).to_contain_text(name)
    label_view(page, Path("bench/to-label"))
    click_button(page, "Validation")
    label_view(page, Path("bench/validation-to-label"))
    click_button(page, "Finish")
    expect(page.locator("#command")).to_contain_text("edgeadapt fit")


def read_true_labels():
    """Return the class of each bay in each frame of the video."""
    video = cv2.VideoCapture("bench.mp4")
    labels = []
    while (frame := video.read()[1]) is not None:
        labels.append(
            {
                name: classify_bay(frame[y : y + BAY_SIZE, x : x + BAY_SIZE])
                for name, (x, y) in BAY_POSITIONS.items()
            }
        )
    return labels


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH")
def test_tutorial_ends_in_correct_events(tmp_path, monkeypatch, capsys):
    if skip_reason := try_load_teacher(DEFAULT_TEACHER).skip_reason:
        pytest.skip(skip_reason)
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(REPOSITORY_ROOT / "examples")
    prose, example, _ = re.split(r"```(?:python)?\n", TUTORIAL)
    page_steps = {"preview": save_regions, "bench": label_images}
    expect.set_options(timeout=300_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])
        for program, *arguments in map(shlex.split, re.findall(r"^    (\S.*)$", prose, re.M)):
            if program == "python":
                subprocess.run([sys.executable, *arguments], check=True)
            elif arguments[0] == "label":
                with open_labeling_page(browser, arguments) as page:
                    page_steps.pop(arguments[1])(page)
            else:
                assert program == "edgeadapt"
                result = run_cli(*arguments)
                assert result.exit_code == 0, result.output
    assert not page_steps
    assert list(Regions.load("preview/regions.json").boxes) == list(BAY_POSITIONS)
    fit_result = json.loads(Path("adapted/private/report.json").read_text("utf-8"))
    assert sum(fit_result["shots"].values()) == 35
    assert min(fit_result["shots"].values()) >= 5
    assert fit_result["verdict"]["recommendation"] == "deploy"
    assert "Deploy this model" in Path("adapted/private/report.html").read_text("utf-8")
    true_labels = read_true_labels()
    assert cv2.VideoCapture("checked.mp4").get(cv2.CAP_PROP_FRAME_COUNT) == len(true_labels)

    capsys.readouterr()
    exec(example, {})
    events = re.findall(r"^(\d+) s: (\w+) is (\w+)$", capsys.readouterr().out, re.M)
    assert {label for _, _, label in events} == set(CLASS_NAMES)
    correct_count = 0
    for seconds, region, label in events:
        # The printed time is rounded, and an event is reported after it has lasted a second.
        index = FRAME_RATE * int(seconds)
        frames = true_labels[max(index - FRAME_RATE, 0) : index + FRAME_RATE]
        correct_count += label in {frame[region] for frame in frames}
    assert correct_count >= 0.95 * len(events)
