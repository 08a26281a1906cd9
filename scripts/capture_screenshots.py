"""Capture the screenshots of the labelling page in docs/images, on the tutorial's video.

python scripts/capture_screenshots.py

It needs Chromium, and the test extra.
"""

import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import cv2
from playwright.sync_api import Browser, Page, expect, sync_playwright

import edgeadapt

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
IMAGE_DIRECTORY = REPOSITORY_ROOT / "docs" / "images"
sys.path.append(str(REPOSITORY_ROOT / "tests"))

from support.tutorial import CLASS_NAMES, classify_bay, draw_regions  # noqa: E402


@contextlib.contextmanager
def open_page(browser: Browser, workspace: Path) -> Iterator[Page]:
    """Run `edgeadapt label` on `workspace`, and yield its page."""
    code = "from edgeadapt.cli import main; main()"
    command = [sys.executable, "-c", code, "label", workspace, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            page = browser.new_page(viewport={"width": 1100, "height": 690})
            page.goto(json.loads(server.stdout.readline())["url"])
            page.locator("figure").first.wait_for()
            page.wait_for_load_state("networkidle")
            yield page
        finally:
            server.terminate()


def capture_regions(page: Page) -> None:
    """Draw, name and save the tutorial's regions."""
    page.get_by_role("button", name="Draw regions").click()
    draw_regions(page)
    page.locator("#region-editor").screenshot(path=IMAGE_DIRECTORY / "regions.png")
    page.get_by_role("button", name="Save").click()
    expect(page.locator("#region-status")).to_contain_text("Saved as")


def capture_labeling(page: Page, workspace: Path) -> None:
    """Add the classes, label the first two groups and select the third."""
    for name in CLASS_NAMES:
        page.keyboard.type(f"n{name}\n")
    for card in page.locator("#grid section:nth-child(-n + 2) figure").all():
        card.locator("img").evaluate("image => image.decode()")
        label = classify_bay(cv2.imread(workspace / "to-label" / card.get_attribute("title")))
        page.keyboard.press(str(CLASS_NAMES.index(label) + 1))
    page.keyboard.press("g")
    expect(page.locator("#save-status")).to_have_text("All saved")
    last_labeled_card = page.locator("figure[data-state=labeled]").last
    last_labeled_card.evaluate("card => card.scrollIntoView({ block: 'start' })")
    page.wait_for_timeout(3000)  # The images that scrolled into view load.
    page.screenshot(path=IMAGE_DIRECTORY / "label.png")


def main() -> None:
    """Follow steps 1 to 3 of the tutorial."""
    expect.set_options(timeout=60_000)
    with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
        directory = Path(name)
        video = directory / "bench.mp4"
        generator = REPOSITORY_ROOT / "examples" / "tutorial_video.py"
        subprocess.run([sys.executable, generator, video], check=True)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        edgeadapt.collect(video, directory / "preview", duration=1, count=1, teacher="none")
        with open_page(browser, directory / "preview") as page:
            capture_regions(page)
        regions = directory / "preview" / "regions.json"
        edgeadapt.collect(video, directory / "bench", regions=regions, validation=20)
        with open_page(browser, directory / "bench") as page:
            capture_labeling(page, directory / "bench")


if __name__ == "__main__":
    main()
