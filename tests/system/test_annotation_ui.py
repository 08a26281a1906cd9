"""The labeling page of `edgeadapt label`, in Chromium."""

import contextlib
import json
import shlex
from urllib.parse import urlsplit

import psutil
import pytest
from playwright.sync_api import expect

from edgeadapt_runtime import Regions
from edgeadapt_runtime.workspace import Workspace
from runtime_fixtures import CLASSES, generate_images
from support.annotation import AnnotationServer, collect_workspace
from support.browser import (
    FILE_NAMES,
    PageServer,
    add_image,
    create_workspace,
    list_card_titles,
    press_keys,
    read_labels,
    wait_after_refusal,
    wait_for_images,
    wait_until_saved,
)
from support.cli import run_cli_json
from support.datasets import write_images

PHONE = {"viewport": {"width": 390, "height": 740}, "has_touch": True, "is_mobile": True}

# Returns [contrast ratio, text] for each visible text, by the formula of WCAG 2.
MEASURE_CONTRAST = """() => {
  const parseColor = (text) => text.match(/[\\d.]+/g).map(Number);
  const computeLuminance = (color) => [0.2126, 0.7152, 0.0722].reduce((sum, weight, index) => {
    const value = color[index] / 255;
    return sum + weight * (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
  }, 0);
  const findBackground = (element) => {
    const color = parseColor(getComputedStyle(element).backgroundColor);
    return color[3] === 0 ? findBackground(element.parentElement) : color;
  };
  const hasText = (element) => element.matches("input") ||
    [...element.childNodes].some((node) => node.nodeType === Node.TEXT_NODE && node.data.trim());
  return [...document.querySelectorAll("body *")]
    .filter((element) => element.checkVisibility() && hasText(element))
    .map((element) => {
      const colors = [parseColor(getComputedStyle(element).color), findBackground(element)];
      const [low, high] = colors.map(computeLuminance).sort((first, second) => first - second);
      const isOpaque = colors.every((color) => color.length === 3);
      return [isOpaque ? (high + 0.05) / (low + 0.05) : 0, element.textContent];
    });
}"""


def list_bounds(page, selector):
    """Return the bounding box of each element, relative to the grid if it is inside it."""
    return page.locator(selector).evaluate_all("""elements => elements.map(element => {
        const { x, y, width, height } = element.getBoundingClientRect();
        return [x, y + (element.closest("#scroller")?.scrollTop ?? 0), width, height];
    })""")


def drag_on_frame(page, start, end):
    """Drag between two points of the region editor's frame, given as fractions of its size."""
    box = page.locator("#region-canvas img").bounding_box()
    for (x, y), mouse_action in ((start, page.mouse.down), (end, page.mouse.up)):
        page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
        mouse_action()


def test_keys_save_labels_and_no_button_or_card_moves(open_page, workspace):
    page = open_page()
    assert list_card_titles(page) == FILE_NAMES
    selector = "nav button, aside button, figure"
    expected_bounds = list_bounds(page, selector)
    press_keys(page, "3", "Enter", "s", "Shift+ArrowRight", "2")
    wait_until_saved(page)
    expected_labels = {"0.png": CLASSES[2], "1.png": CLASSES[0]}
    assert read_labels(workspace) == expected_labels | dict.fromkeys(FILE_NAMES[3:5], CLASSES[1])
    assert [path.name for path in workspace.glob("skipped/*")] == ["2.png"]
    expect(page.locator("figcaption").first).to_have_text(f"✓ {CLASSES[2]}")
    assert list_bounds(page, selector) == expected_bounds

    press_keys(page, "Control+a", "Enter")  # Only the images without a label are selected.
    wait_until_saved(page)
    assert read_labels(workspace).items() > expected_labels.items()
    press_keys(page, "1", "Enter")  # Validation images are not shown, or labeled, unasked.
    assert list_card_titles(page) == ["v0.png", "v1.png"]
    assert not (workspace / "validation").exists()
    assert (
        list_bounds(page, "nav button, aside button") == expected_bounds[:3] + expected_bounds[12:]
    )


def test_selection_responds_to_keys_and_clicks(open_page):
    page = open_page()
    cards = page.locator("figure")
    cards.nth(1).click()
    cards.nth(4).click(modifiers=["Shift"])
    cards.nth(2).click(modifiers=["Control"])
    assert list_card_titles(page, "figure.selected") == ["1.png", "3.png", "4.png"]
    press_keys(page, "ArrowDown", "ArrowLeft", "ArrowUp")
    assert list_card_titles(page, "figure.selected") == ["3.png"]
    page.keyboard.press("g")
    assert list_card_titles(page, "figure.selected") == FILE_NAMES[3:6]
    cards.nth(5).dblclick()
    expect(page.locator("#preview-caption")).to_contain_text("5.png")
    page.keyboard.press("Space")
    expect(page.locator("#preview")).to_be_hidden()


def test_double_click_makes_one_decision(open_page, workspace):
    page = open_page()
    for selector in ("#classes .label >> nth=1", "#confirm", "#skip"):
        page.locator(selector).dblclick()
    wait_until_saved(page)
    assert read_labels(workspace) == {"0.png": CLASSES[1], "1.png": CLASSES[0]}
    page.get_by_role("button", name="Skipped 1").click()
    assert list_card_titles(page) == ["2.png"]
    page.locator("#undo").dblclick()
    wait_until_saved(page)
    assert (len(read_labels(workspace)), list(workspace.glob("skipped/*"))) == (2, [])


def test_held_key_acts_once_and_redo_restores(open_page, workspace):
    page = open_page()
    for key in "123":
        for _ in range(3):  # Each further keydown is an auto-repeat.
            page.keyboard.down(key)
        page.keyboard.up(key)
    expected_labels = dict(zip(FILE_NAMES, CLASSES, strict=False))
    page.keyboard.down("Control")
    for _ in range(17):
        page.keyboard.down("z")
    page.keyboard.up("z")
    page.keyboard.up("Control")
    wait_until_saved(page)
    assert read_labels(workspace).keys() == {"0.png", "1.png"}
    press_keys(page, "u", "Shift+U", "Control+Shift+Z")
    wait_until_saved(page)
    assert read_labels(workspace) == expected_labels


def test_class_keeps_its_key_and_button_through_rename_and_removal(open_page, workspace):
    page = open_page()
    expected_bounds = list_bounds(page, "#classes .label")
    page.locator("#classes .count").first.click()
    expect(page.locator("#classes .count")).to_have_text(["0", "0", "0"])
    page.get_by_label(f"Rename or remove {CLASSES[0]}").click()
    page.get_by_role("button", name="Remove class").click()
    wait_until_saved(page)
    page.reload()
    wait_for_images(page)
    page.keyboard.press("1")
    wait_after_refusal(page)
    press_keys(page, "2", "3", "2")

    page.get_by_label(f"Rename or remove {CLASSES[1]}").click()
    expect(page.get_by_role("button", name="Remove class")).to_be_hidden()
    page.keyboard.type("Blue_Lamp\n")
    expect(page.locator("#class-hint")).to_contain_text("exists")
    page.get_by_label("Class name").fill("<b>")
    press_keys(page, "Enter", "u", "3", "2")
    wait_until_saved(page)
    labels = read_labels(workspace)
    assert sorted(labels.values()) == ["<b>", "<b>", CLASSES[2], CLASSES[2]]
    assert Workspace(workspace).read_state().class_names == ["<b>", CLASSES[2]]
    assert Workspace(workspace).read_state().predictions["3.png"].label == "<b>"
    assert page.locator("b").count() == 0
    assert list_bounds(page, "#classes .label")[1:] == expected_bounds[1:]


def test_enlarged_view_labels_only_shown_image_and_accepts_class_name(open_page, workspace):
    page = open_page()
    press_keys(page, "g", "Space", "Control+a")
    wait_for_images(page)
    page.keyboard.type("nsun 123\n4")
    wait_until_saved(page)
    assert read_labels(workspace) == {"0.png": "sun 123"}
    assert len(list(workspace.glob("to-label/*"))) == 8
    expect(page.locator("#preview-caption")).to_contain_text("1.png")


def test_image_that_is_loading_broken_or_off_screen_is_not_labeled(
    open_page, page_server, workspace
):
    (workspace / "to-label" / "1.png").write_bytes(b"not an image")
    page = open_page(viewport={"width": 800, "height": 600})
    with page_server.hold_requests("/image/small"):
        page.reload(wait_until="domcontentloaded")
        expect(page.locator("figure.selected")).to_have_count(1)
        page.keyboard.press("1")
    wait_after_refusal(page)
    wait_for_images(page)
    page.locator("figure").last.scroll_into_view_if_needed()
    page.keyboard.type("12")  # The second key was meant for the next image.
    wait_after_refusal(page)
    press_keys(page, "ArrowRight", "1")
    wait_after_refusal(page)
    press_keys(page, "s", "Space")
    wait_for_images(page)
    with page_server.hold_requests("/image/large"):
        press_keys(page, "ArrowRight", "ArrowRight", "1")
        expect(page.locator("#preview img")).to_have_js_property("naturalWidth", 0)
    wait_after_refusal(page)
    wait_for_images(page)
    page.keyboard.press("2")
    wait_until_saved(page)
    assert read_labels(workspace) == {"4.png": CLASSES[1]}
    assert [path.name for path in workspace.glob("skipped/*")] == ["1.png"]


def test_slow_link_keeps_input_order(open_page, workspace):
    page = open_page()
    conditions = {
        "offline": False,
        "latency": 1000,
        "downloadThroughput": 20_000,
        "uploadThroughput": 20_000,
    }
    session = page.context.new_cdp_session(page)
    session.send("Network.enable")
    session.send("Network.emulateNetworkConditions", conditions)
    page.keyboard.type("nnut\nnwashers\n1u45")
    wait_until_saved(page)
    assert read_labels(workspace) == {"0.png": "nut", "1.png": "washers"}
    assert len(list(workspace.glob("to-label/*"))) == 7


def test_stalled_server_raises_no_count_and_loses_no_label(open_page, server, workspace):
    page = open_page(server.url)
    process = psutil.Process(server.process.pid)
    process.suspend()
    page.keyboard.type("12")
    expect(page.locator("#connection-error")).to_contain_text("not responding")
    expect(page.locator("#save-status")).to_have_text("2 not saved")
    expect(page.locator("#classes .count")).to_have_text(["0", "0", "0"])
    expect(page.locator("figcaption").first).to_contain_text("Not saved")
    page.keyboard.press("3")
    wait_after_refusal(page)
    process.resume()
    expect(page.locator("#classes .count")).to_have_text(["1", "1", "0"])
    expect(page.locator("#connection-error")).to_be_hidden()
    assert read_labels(workspace) == {"0.png": CLASSES[0], "1.png": CLASSES[1]}


def test_truncated_response_is_retried(open_page, workspace):
    page = open_page()

    def truncate_response(route):
        route.fetch()
        route.fulfill(body='{"items": [')

    page.route("**/changes?*", truncate_response, times=1)
    page.keyboard.press("1")
    wait_until_saved(page)
    expect(page.locator("#error")).to_be_hidden()
    assert read_labels(workspace) == {"0.png": CLASSES[0]}


def test_undo_after_reload_reverts_last_decision(open_page, page_server, workspace):
    page = open_page()
    page.on("dialog", lambda dialog: dialog.accept())
    press_keys(page, "1", "1", "ArrowLeft", "2")
    wait_until_saved(page)
    with page_server.hold_requests("/changes"):  # The page never gets this response.
        with page.expect_request("**/changes?*"):
            page.keyboard.press("3")
        page.reload()
    expect(page.locator("#classes .count")).to_have_text(["1", "1", "1"])
    for expected in ({"0.png": 0, "1.png": 1}, {"0.png": 0, "1.png": 0}, {"0.png": 0}):
        page.keyboard.press("u")
        wait_until_saved(page)
        assert read_labels(workspace) == {name: CLASSES[index] for name, index in expected.items()}
    assert list_card_titles(page, "figure.selected") == ["1.png"]


def test_page_never_changes_another_workspace_at_same_port(open_page, page_server, tmp_path):
    page = open_page()
    page.keyboard.press("1")
    wait_until_saved(page)
    other_workspace = create_workspace(tmp_path / "other")
    Workspace(other_workspace).move_file(
        other_workspace / "to-label" / "0.png", other_workspace / "shots" / CLASSES[0] / "0.png"
    )
    page_server.close()
    page.on("dialog", lambda dialog: dialog.accept())
    with contextlib.closing(PageServer(other_workspace, urlsplit(page_server.url).port)) as server:
        page.keyboard.press("2")
        expect(page.locator("#connection-error")).to_contain_text("out of date")
        page.goto(server.url)
        wait_for_images(page)
        page.keyboard.press("u")
        expect(page.locator("#notice")).to_contain_text("nothing to undo")
    assert read_labels(other_workspace) == {"0.png": CLASSES[0]}


def test_stale_tab_does_not_overwrite_label(open_page, workspace):
    first_page, second_page = open_page(), open_page()
    second_page.route("**/state?*", lambda route: route.fulfill(status=304))
    first_page.keyboard.press("1")
    wait_until_saved(first_page)
    press_keys(second_page, "2", "u")
    expect(second_page.locator("#error")).to_contain_text("moved elsewhere")
    wait_until_saved(second_page)
    assert read_labels(workspace) == {"0.png": CLASSES[0]}


def test_served_frames_appear_least_sure_first_and_move_nothing(open_page, workspace):
    for name, score in (("a", 0.6), ("b", 0.4), ("c", 0.5)):
        add_image(workspace, f"to-label/{name}.png", (CLASSES[1], score))
    page = open_page()
    expected_titles = ["b.png", "c.png", "a.png", *FILE_NAMES]
    assert list_card_titles(page) == expected_titles
    expect(page.locator("figcaption").first).to_have_text(f"40% {CLASSES[1]}?")
    for count, (name, score) in enumerate((("d", 0.45), ("e", 0.35)), 13):
        add_image(workspace, f"to-label/{name}.png", ("new lamp", score))
        expect(page.locator("figure")).to_have_count(count)
    assert list_card_titles(page) == [*expected_titles, "e.png", "d.png"]
    assert list_card_titles(page, "figure.selected") == ["b.png"]
    page.get_by_title("e.png").click()
    wait_for_images(page)
    page.keyboard.press("Enter")
    wait_until_saved(page)
    assert read_labels(workspace) == {"e.png": "new lamp"}


def test_finish_shows_what_is_left_and_only_command_that_runs(
    open_page, custom_model_args, tmp_path
):
    _, model, _, weights, _, size = custom_model_args
    workspace = collect_workspace(tmp_path, model, weights=weights, size=size, classes=CLASSES)
    with contextlib.closing(AnnotationServer(workspace)) as server:
        page = open_page(server.url)
        page.get_by_role("button", name="Finish", exact=True).click()
        expect(page.locator("#summary-title")).to_have_text("11 images still to label")
        expect(page.locator("#fit-problem")).to_contain_text("Not ready to fit")
        expect(page.locator("#command")).to_be_hidden()
        page.get_by_role("button", name="Back to labelling").click()
        page.keyboard.type("nother\n4")
        wait_for_images(page)
        page.keyboard.press("Control+a")
        wait_for_images(page)
        press_keys(page, "Enter", "Enter")
        wait_for_images(page)
        page.keyboard.type("33\n")
        expect(page.locator("#summary-title")).to_have_text("No image is left to label")
        other_cells = page.locator("#class-counts tr").last.locator("td")
        expect(other_cells).to_have_text(["other", "1 (needs 4 more)", "none"])
        page.get_by_role("button", name="Stop the server").click()
        expect(page.locator("#summary-title")).to_contain_text("Server stopped")
        result = json.loads(server.process.stdout.read())
        assert (result["command"], server.process.wait()) == (page.inner_text("#command"), 0)
    assert (sum(result["shots"].values()), result["waiting"], result["problem"]) == (9, 0, None)
    assert "other" in result["few_shots"]

    arguments = shlex.split(result["command"])[1:]
    fit_result = run_cli_json(*arguments, "--teacher", "none", "--out", tmp_path / "out")
    assert fit_result["labels"] == [*CLASSES, "other"]


def test_region_editor_draws_moves_and_resizes_regions_in_use(open_page, workspace, tmp_path):
    large_images = write_images(tmp_path / "large", generate_images(0, 1, size=1000))
    (large_images / "0000.png").replace(workspace / "frame.jpg")
    regions_in_use = Regions(1000, 1000, {"A": (100, 100, 200, 200), "B": (500, 100, 200, 200)})
    with Workspace(workspace).edit_state() as state:
        state.regions = regions_in_use.to_json()
    page = open_page()
    page.get_by_role("button", name="Draw regions").click()
    expect(page.locator("#region-boxes .box")).to_have_text(["A", "B"])
    drag_on_frame(page, (0.2, 0.2), (0.02, 0.3))  # It stops at the frame's edge.
    drag_on_frame(page, (0.6, 0.2), (0.6, 0.2))
    drag_on_frame(page, (0.7, 0.3), (0.9, 0.4))
    drag_on_frame(page, (0.5, 0.95), (0.5, 0.95))  # A click adds no region.
    drag_on_frame(page, (0.75, 0.85), (0.25, 0.6))
    page.keyboard.type("s1")
    page.get_by_label("height").fill("5000")
    page.get_by_role("button", name="Save").click()
    expect(page.locator("#region-status")).to_contain_text("Saved as")
    expected = {"A": (0, 200, 200, 200), "B": (500, 100, 400, 300), "s1": (250, 600, 500, 400)}
    actual = Regions.load(workspace / "regions.json").boxes
    assert actual == {name: pytest.approx(box, abs=3) for name, box in expected.items()}
    expect(page.locator("#regions-in-use .box")).to_have_count(2)
    assert Workspace(workspace).read_state().regions == regions_in_use.to_json()
    assert len(list(workspace.glob("to-label/*"))) == 9


def test_all_text_has_sufficient_contrast(open_page, page_server, workspace):
    with Workspace(workspace).edit_state() as state:
        state.regions = Regions(96, 96, {"A": (8, 8, 40, 40)}).to_json()
    page = open_page()
    measurements = []

    def measure_contrast():
        for color_scheme in ("light", "dark"):
            page.emulate_media(color_scheme=color_scheme)
            measurements.extend(page.evaluate(MEASURE_CONTRAST))

    page.keyboard.type("1snnotes.txt\n")
    expect(page.locator("#error")).to_contain_text("text-file extension")
    with page_server.hold_requests("/changes"):
        page.keyboard.type("29")
        measure_contrast()
    for button_id, selector in (
        ("finish", "#summary"),
        ("edit-regions", "#region-editor"),
        ("new-class", "#class-dialog"),
        ("enlarge", "#preview"),
    ):
        page.locator(f"#{button_id}").click()
        expect(page.locator(selector)).to_be_visible()
        measure_contrast()
        page.keyboard.press("Escape")
    assert len(measurements) > 500
    assert min(measurements)[0] >= 4.5, min(measurements)


def test_phone_layout_shows_images_and_every_button(open_page, workspace):
    page = open_page(**PHONE)
    for x, y, width, height in list_bounds(page, "nav button, aside button, figure.selected"):
        assert 0 <= x < x + width <= 390
        assert 0 <= y < y + height <= 740
        assert min(width, height) >= 24  # The minimum target size of WCAG 2.2.
    assert page.locator("main").bounding_box()["height"] > 740 / 2
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.locator("figure").nth(1).tap()
    page.locator("#enlarge").tap()
    wait_for_images(page)
    page.locator("#classes .label").last.tap()
    wait_until_saved(page)
    assert read_labels(workspace) == {"1.png": CLASSES[2]}
    for button_id in ("edit-regions", "finish"):
        page.locator(f"#{button_id}").tap()
        dialog = page.locator("dialog[open]")
        assert dialog.evaluate("dialog => dialog.scrollWidth <= dialog.clientWidth")
        page.keyboard.press("Escape")
