"""The HTML report, in Chromium."""

from collections import OrderedDict
from pathlib import Path

from torch import nn

from tests.browser import page
from tests.helpers import cli, recorded

NASTY = "</script><img src=x onerror=alert(1)>"


def test_it_draws_everything_with_no_network_and_keeps_names_as_text():
    layers = OrderedDict({NASTY: nn.Linear(8, 16), "relu": nn.ReLU(), "head": nn.Linear(16, 3)})
    run = recorded(40, nan_at=30, name=NASTY, model=nn.Sequential(layers))
    Path("notebook.html").write_text(run._repr_html_())
    with page() as tab:
        requests, errors = [], []
        tab.on("request", lambda request: requests.append(request.url))
        tab.on("pageerror", lambda error: errors.append(error))
        tab.goto(address := Path(cli("report").output.strip()).as_uri())
        assert tab.inner_text("h1").startswith("CRITICAL: non_finite since step 30")
        assert NASTY in tab.inner_text("header")
        assert tab.locator("figure canvas").count() == tab.locator("figure").count() >= 7
        assert tab.locator("article").first.locator("canvas").count() == 1
        heat_map = tab.locator("figure", has_text="Gradient norm")
        heat_map.locator(".u-over").hover(position={"x": 5, "y": 5})
        assert heat_map.locator(".readout").inner_text().startswith(f"{NASTY}, step 1: ")
        assert (requests, errors, tab.locator("img").count()) == ([address], [], 0)
        tab.goto(Path("notebook.html").absolute().as_uri())
        tab.frame_locator("iframe").locator("canvas").first.wait_for()
