import os
import shutil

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
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1440,1000",
)


class Browser(webdriver.Chrome):
    def __init__(self, profile):
        options, driver = webdriver.ChromeOptions(), shutil.which("chromedriver")
        assert driver, "run `make setup` first"
        options.binary_location = shutil.which("chromium") or shutil.which("chromium-browser") or ""
        for flag in (*_FLAGS, f"--user-data-dir={profile}", *(["--no-sandbox"] if os.geteuid() == 0 else [])):
            options.add_argument(flag)
        options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
        super().__init__(options, webdriver.ChromeService(driver))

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

    def sign_in(self, daemon):
        self.get(daemon.address)
        self.type("#token", daemon.token + "\n")
        self.find("#board")
