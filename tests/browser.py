"""A page in Chromium."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright


@contextmanager
def page(width=1200, height=800):
    with sync_playwright() as playwright:
        system = next(
            filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
        )
        if not Path(path := system or playwright.chromium.executable_path).exists():
            pytest.skip("needs Chromium")
        with playwright.chromium.launch(executable_path=path) as browser:
            yield browser.new_page(viewport={"width": width, "height": height})
