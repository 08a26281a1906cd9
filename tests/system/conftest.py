"""Fixtures of the labelling page's tests."""

import contextlib

import pytest
from playwright.sync_api import expect, sync_playwright

from support.annotation import AnnotationServer
from support.browser import CHROMIUM, PageServer, create_workspace, wait_for_images

TIMEOUT_MS = 90_000  # A heavily loaded machine must not fail a test.


@pytest.fixture
def workspace(tmp_path):
    return create_workspace(tmp_path / "workspace")


@pytest.fixture
def server(workspace):
    with contextlib.closing(AnnotationServer(workspace)) as server:
        yield server


@pytest.fixture
def page_server(workspace):
    with contextlib.closing(PageServer(workspace)) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("needs chromium on the PATH")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])


@pytest.fixture
def open_page(browser, page_server):
    """Opens the page in a new tab. A script error or a request to another host fails the test."""
    errors = []

    def check_request(request):
        if not request.url.startswith("http://127.0.0.1:"):
            errors.append(request.url)

    def open_page(url=page_server.url, **context_options):
        page = exit_stack.enter_context(browser.new_context(**context_options)).new_page()
        page.set_default_timeout(TIMEOUT_MS)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", check_request)
        page.goto(url)
        wait_for_images(page)
        return page

    with contextlib.ExitStack() as exit_stack:
        yield open_page
    assert errors == []
