import os
import shutil
import time

from selenium import webdriver
from selenium.webdriver.common.by import By

from tests.support.waiting import wait_until

_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-extensions",
    # Its own toolbar would be a page too, and each test's first page would get a new process.
    "--disable-features=InitialWebUI,WebUIOmniboxPopup,WebUIOmniboxAimPopup,WebUIReloadButton,BackForwardCache",
    "--disable-site-isolation-trials",
    "--in-process-gpu",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1440,1000",
)
# The page rests for one to three seconds between polls, and tests need not.
_HASTE = "{ const real = setTimeout; setTimeout = (work, ms) => real(work, ms >= 1000 && ms <= 3000 ? 300 : ms); }"


def row(instance_id):
    return f'#rows [data-id="{instance_id}"]'


class Browser(webdriver.Chrome):
    def __init__(self, profile):
        options, driver = webdriver.ChromeOptions(), shutil.which("chromedriver")
        assert driver, "run `make setup` first"
        options.binary_location = shutil.which("chromium") or shutil.which("chromium-browser") or ""
        for flag in (*_FLAGS, f"--user-data-dir={profile}", *(["--no-sandbox"] if os.geteuid() == 0 else [])):
            options.add_argument(flag)
        options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
        super().__init__(options, webdriver.ChromeService(driver))
        self.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": _HASTE})

    def find(self, selector):
        """Waits until it shows."""
        script = "return [...document.querySelectorAll(arguments[0])].find((one) => one.checkVisibility())"
        return wait_until(lambda: self.execute_script(script, selector), what=selector)

    def count(self, selector):
        return len(self.find_elements(By.CSS_SELECTOR, selector))

    def text(self, selector):
        return self.execute_script("return document.querySelector(arguments[0])?.innerText ?? ''", selector)

    def wait_for_text(self, selector, text):
        wait_until(lambda: text in self.text(selector), 60, lambda: f"{text!r} in {self.text(selector)!r}")

    def type(self, selector, text):
        field = self.find(selector)
        field.clear()
        field.send_keys(text)

    def press(self, *keys):
        webdriver.ActionChains(self, duration=0).send_keys(*keys).perform()

    def has_focus(self, selector):
        return self.execute_script("return document.activeElement.matches(arguments[0])", selector)

    def is_on_screen(self, selector):
        """All of each such element: in the window, and in every box around it that clips."""
        script = """const done = arguments[1], elements = [...document.querySelectorAll(arguments[0])];
            const whole = (entries) => done(entries.every((entry) => entry.intersectionRatio > 0.99));
            const observer = new IntersectionObserver(whole);
            elements.forEach((element) => observer.observe(element));"""
        self.find(selector)
        return self.execute_async_script(script, selector)

    def resize(self, width, height):
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)

    def tap(self, selector, while_down=lambda: None):
        script = """arguments[0].scrollIntoView({block: "center"});
            const { x, y, width, height } = arguments[0].getBoundingClientRect();
            return { x: x + width / 2, y: y + height / 2 };"""
        point = self.execute_script(script, self.find(selector))
        # Stamped, so that a slow test does not make a long press of it.
        now = time.time()
        self.execute_cdp_cmd(
            "Input.dispatchTouchEvent", {"type": "touchStart", "touchPoints": [point], "timestamp": now}
        )
        while_down()
        self.execute_cdp_cmd(
            "Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": [], "timestamp": now + 0.05}
        )

    def wake(self):
        """Has the page ask the daemon now, and waits for the answer."""
        asked = "return performance.getEntriesByType('resource').filter((e) => e.name.includes('instances?')).length"
        self.execute_script("performance.clearResourceTimings(); document.dispatchEvent(new Event('visibilitychange'))")
        wait_until(lambda: self.execute_script(asked))

    def sign_in(self, daemon):
        self.get(daemon.address)
        self.execute_script("token.value = arguments[0]; token.form.requestSubmit()", daemon.token)
        self.find("#board")
