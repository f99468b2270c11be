"""What the tests of the review page share. Each runs the real server, and a real browser."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from benchmarks.reviewer import Reviewer
from dimly.review.server import serving

from helpers import BROWSER, read_text_table

IN_A_BROWSER = [
    pytest.mark.skipif(BROWSER is None and not os.environ.get("CI"), reason="needs Chromium"),
    pytest.mark.xdist_group("browser"),
]
HOSTILE = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=60_000)


@contextmanager
def served():
    """The page's address. The server is killed without warning."""
    with subprocess.Popen(
        [sys.executable, "-u", "-m", "dimly", "review", "out"], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            yield next(found[0] for line in server.stdout if (found := re.search(r"http://\S+", line)))
        finally:
            server.kill()


@contextmanager
def served_here():
    """The page's address, and a simulated reviewer on the same session, who decides when it refits."""
    reviewer = Reviewer()
    with serving(reviewer.session, 0) as address:
        yield address, reviewer


def opened(browser, address):
    page = browser.new_page()
    page.on("pageerror", lambda error: browser.errors.append(error))
    page.goto(address)
    expect(page.locator("#about")).to_contain_text("Row")
    idle(page)
    return page


def view(page, name):
    page.get_by_role("navigation").get_by_role("button", name=name, exact=True).click()


def idle(page):
    page.wait_for_function("() => typeof isBusy !== 'undefined' && !isBusy")


def undo(page, said):
    idle(page)
    page.click("#undo")
    expect(page.locator("#saved")).to_contain_text(said)
    idle(page)


def row_on(page):
    return page.locator("#about").text_content().split()[1]


def press(page, key):
    """Returns the row that was showing."""
    row = row_on(page)
    # The same key again at once would be a bounce.
    page.wait_for_timeout(110)
    idle(page)
    page.keyboard.press(key)
    expect(page.locator("#about")).not_to_contain_text(row)
    return row


def answer(page, truth):
    return press(page, str(1 + sorted(set(truth.values())).index(truth[row_on(page)])))


def saved():
    return read_text_table("out/answers.csv").set_index("id")["answer"].to_dict()
