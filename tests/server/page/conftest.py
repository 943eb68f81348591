"""One browser and one server for all the tests of the page."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.server.process import serving
from tests.support.tiny import save_drafter, save_target

from .using import DESKTOP, KEY, SECOND, opened, watched

_ON_PATH = ["chromium", "chromium-browser", "google-chrome", "google-chrome-stable"]
_ON_A_MAC = [
    f"/Applications/{name}.app/Contents/MacOS/{name}" for name in ("Google Chrome", "Chromium")
]


@pytest.fixture(scope="package")
def browser():
    found = next(filter(None, map(shutil.which, [*_ON_PATH, *_ON_A_MAC])), None)
    if found is None:
        pytest.skip("no Chromium or Chrome is installed")
    with sync_playwright() as playwright:
        # Playwright itself turns off the browser's updates, sync and background requests.
        flags = ["--disable-gpu", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=found, args=flags)


@pytest.fixture(scope="package")
def url(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    pair = ["--model", save_target(folder / "t"), "--draft-model", save_drafter(folder / "d")]
    config, second = folder / "config.toml", save_target(folder / "o")
    table = f"[models.'{SECOND}']\nmodel = '{second}'\nno-draft = true"
    config.write_text(f"block-size = 4\n{table}")  # as a flag it would beat no-draft
    with serving(*pair, "--config", config, "--api-key", KEY, "--max-tokens", 24) as url:
        yield url


@pytest.fixture(scope="package")
def shared_tab(browser):
    """A new one for each test would double their time."""
    return browser.new_page()


@pytest.fixture
def tab(shared_tab, url):
    shared_tab.set_viewport_size(DESKTOP)
    with watched(shared_tab, url):
        yield shared_tab
    shared_tab.unroute_all()
    shared_tab.evaluate("onpagehide = onbeforeunload = null; sessionStorage.clear()")


@pytest.fixture
def page(tab, url):
    return opened(tab, url)


@pytest.fixture
def own_tab(browser, url):
    """For a test that changes the browser for good."""
    with browser.new_page() as tab, watched(tab, url):
        yield tab
