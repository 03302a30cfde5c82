import time

import pytest
from playwright.sync_api import expect, sync_playwright

from siftline_central.config import ProjectSettings
from siftline_central.project import create_project
from siftline_common.config import load_settings
from tests.rigs import points
from tests.web.serving import TOKEN


@pytest.fixture(scope="package")
def new_project(tmp_path_factory):
    """The folder of a project without sites. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("new")
    settings = load_settings(ProjectSettings, None, [("training.steps", 60)])
    create_project(folder, points(600), settings, time.time())
    return folder


@pytest.fixture(scope="package")
def browser(chromium):
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        without_gpu = ["--disable-gpu", "--disable-software-rasterizer"]  # emulating one is slow
        with playwright.chromium.launch(executable_path=chromium, args=without_gpu) as browser:
            yield browser


@pytest.fixture
def visit(browser):
    """`visit(address, "/tuner")` signs in and returns the page, once its first data is shown.

    The test fails if a script does, if the content policy refuses something, or if the page asks
    for anything from another server.
    """
    context, faults = browser.new_context(viewport={"width": 1280, "height": 900}), []
    context.set_default_timeout(120_000)

    def open_page(address, path="/", token=TOKEN):
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda said: "Security Policy" in said.text and faults.append(said.text))
        page.on("request", lambda sent: sent.url.startswith(address) or faults.append(sent.url))
        page.goto(f"{address}/login?next={path}#{token}")
        page.wait_for_selector("body[data-ready]")
        return page

    yield open_page
    context.close()
    assert not faults
