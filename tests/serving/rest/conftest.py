import pytest

from tests.serving.rest.browser import Browser


@pytest.fixture(scope="package")
def chromium(tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture
def page(chromium):
    """A script error, or anything that the content policy blocks, fails the test."""
    yield chromium
    chromium.execute_script("sessionStorage.clear()")
    chromium.get("about:blank")
    chromium.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    complaints = chromium.get_log("browser")
    assert [entry for entry in complaints if entry["source"] not in ("network", "recommendation")] == []


@pytest.fixture
def phone(page):
    screen = {"width": 390, "height": 844, "deviceScaleFactor": 1, "mobile": True}
    page.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    page.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": True})
    yield page
    page.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": False})
