"""The labeling page in Chromium, on a server whose requests a test can delay."""

import contextlib
import secrets
import shutil
import threading

from PIL import Image
from playwright.sync_api import expect

from edgeadapt.annotation.app import create_app
from edgeadapt.annotation.server import serve_on_loopback
from edgeadapt.annotation.store import AnnotationStore
from edgeadapt_runtime.workspace import Prediction, Workspace
from runtime_fixtures import CLASSES, encode_image, generate_images

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
# The pending images of `create_workspace`, in the order of the page.
FILE_NAMES = [f"{index}.png" for index in range(9)]


def add_image(root, relative_path, prediction=None, group_id=None):
    """Add a distinct image to the workspace at `root`, with its prediction and group."""
    workspace = Workspace(root)
    path = root / relative_path
    with workspace.edit_state() as state:
        if prediction:
            state.predictions[path.name] = Prediction(*prediction)
        if group_id is not None:
            state.group_ids[path.name] = group_id
    pixels = generate_images(0, 1, seed=int.from_bytes(path.name.encode()), size=96)[0]
    workspace.write_file(encode_image(Image.fromarray(pixels)), path)


def create_workspace(root):
    """Write `FILE_NAMES` in three groups, each predicted as one class, and 2 validation images."""
    root.mkdir()
    with Workspace(root).edit_state() as state:
        state.class_names = CLASSES
    for index, name in enumerate(FILE_NAMES):
        add_image(root, f"to-label/{name}", (CLASSES[index // 3], 0.5 + index / 20), index // 3)
    for name in ("v0.png", "v1.png"):
        add_image(root, f"validation-to-label/{name}")
    return root


def read_labels(root):
    """Return the class of each labeled support image, by file name."""
    return {path.name: path.parent.name for path in root.glob("shots/*/*")}


class PageServer:
    """Serves the workspace at `root` in this process, until it is closed."""

    def __init__(self, root, port=0):
        self._held_paths = {}
        self._exit_stack = contextlib.ExitStack()
        token = secrets.token_urlsafe()
        app = create_app(AnnotationStore(Workspace(root)), token, lambda: None)

        def delay_request(environ, start_response):
            for prefix, event in list(self._held_paths.items()):
                if environ["PATH_INFO"].startswith(prefix):
                    event.wait()
            return app(environ, start_response)

        base_url = self._exit_stack.enter_context(serve_on_loopback(delay_request, port))
        self.url = f"{base_url}?token={token}"

    @contextlib.contextmanager
    def hold_requests(self, path_prefix):
        """Delay the requests whose path starts with `path_prefix` until the block exits."""
        self._held_paths[path_prefix] = threading.Event()
        try:
            yield
        finally:
            self._held_paths.pop(path_prefix).set()

    def close(self):
        self._exit_stack.close()


def wait_for_images(page):
    """Wait until the page has loaded, with the images on or near the screen."""
    expect(page.locator("#notice")).not_to_have_text("Loading…")
    page.evaluate("""() => Promise.allSettled([...document.querySelectorAll("main img")]
        .filter((image) => image.getBoundingClientRect().top < 2 * innerHeight)
        .map((image) => image.decode()))""")


def wait_until_saved(page):
    expect(page.locator("#save-status")).to_have_text("All saved")


def wait_after_refusal(page):
    """Check that the last input was refused, and wait until the page accepts input again."""
    expect(page.locator("#notice")).to_contain_text("Nothing changed")
    page.wait_for_timeout(700)


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def list_card_titles(page, selector="figure"):
    return page.locator(selector).evaluate_all("cards => cards.map(card => card.title)")
