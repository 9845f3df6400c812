"""The worst page that can be made up, in headless Chromium."""

import shutil
import socket

import matplotlib
import pytest

from peer.report.page import write_result
from tests.report import made_up

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on the path")

QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
QUIET += ["--disable-background-networking", "--disable-component-update"]
# Chart text that pokes out of its card, and anything else that widens the page.
SPILLS = """() => [...document.querySelectorAll("svg text")].filter(text => {
  const own = text.getBoundingClientRect(), card = text.closest("figure").getBoundingClientRect();
  return own.left < card.left || own.right > card.right;
}).map(text => text.textContent).concat(
  document.documentElement.scrollWidth > innerWidth ? ["the page"] : [])"""
FETCH = """url => new Promise(done => {
  document.addEventListener("securitypolicyviolation", event => done(event.effectiveDirective));
  const image = Object.assign(new Image(), {onerror: () => setTimeout(done, 2000), src: url});
  document.body.append(image);
})"""


@pytest.mark.slow
def test_a_hostile_live_market_of_a_hundred_sellers(tmp_path):
    """One test, since the page and the browser each take seconds to make."""
    names = [*made_up.NAMES, *(f"farm {number}" for number in range(93))]
    path = tmp_path / "page.html"
    with matplotlib.rc_context({"text.usetex": True}):  # a user's own settings have no say
        write_result(made_up.live(names, count=20, periods=30), path)

    with playwright.sync_playwright() as driver, socket.create_server(("127.0.0.1", 0)) as server:
        page = driver.chromium.launch(executable_path=CHROMIUM, args=QUIET).new_page()
        requests, complaints = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(path.as_uri())
        assert (requests, complaints) == ([path.as_uri()], [])
        assert page.title() == "peermarket report"
        assert page.locator("script, img, iframe, [onerror], td td").count() == 0
        assert page.locator("h1").inner_text().startswith("5,040 live ticks cost 1,755.00")

        page.evaluate("document.querySelectorAll('details').forEach(part => part.open = true)")
        text = page.locator("main").inner_text()
        assert all(name in text for name in [*names, made_up.MARKUP])
        assert "resale\\u202e is barred" in text
        assert "long The end." in text
        drawn = "".join(page.locator("svg.similarity text").all_text_contents())
        assert all(name in drawn for name in made_up.NAMES[:-1])
        assert "W…W" in drawn
        assert "_x" in "".join(page.locator("svg.payments text").all_text_contents())
        images = page.get_by_role("img").all()
        assert len(images) == page.locator("svg").count() == 8
        assert all(len(image.get_attribute("aria-label")) > 40 for image in images)

        for width in (340, 760, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate(SPILLS) == []

        # Even if an image got in, the page's policy would stop its fetch.
        assert page.evaluate(FETCH, f"http://127.0.0.1:{server.getsockname()[1]}/") == "img-src"
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
