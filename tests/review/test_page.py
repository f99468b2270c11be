"""The review page, in a real browser, against the real server."""

import http.client
import json
import re
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from pages import HOSTILE, IN_A_BROWSER, answer, idle, opened, press, row_on, saved, served, served_here, undo, view
from playwright.sync_api import expect

from helpers import read_text_table, run, tagged, write_tickets

pytestmark = IN_A_BROWSER


@pytest.fixture
def truth(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    truth, rows = write_tickets(tmp_path), read_text_table("rows.csv")
    rows.assign(text=rows["text"] + f" {HOSTILE}").to_csv("rows.csv", index=False)
    run("fit rows.csv --keywords keywords.csv --model linear --alpha 0.1 --out out")
    return truth


@pytest.mark.long
def test_every_view_an_undo_a_restart_and_the_finish(browser, truth):
    with served() as address:
        page = opened(browser, address)
        expect(page.locator("#fields")).to_contain_text(HOSTILE)
        assert page.locator("#fields img").count() == 0
        first = press(page, "1")
        assert saved() == {first: "billing"}
        press(page, "Control+z")
        assert row_on(page) == first and saved() == {}
        page.keyboard.type("deli")
        press(page, "Enter")
        skipped = press(page, "Space")
        assert saved() == {first: "delivery", skipped: ""}
        while "random" not in page.locator("#about").text_content():
            answer(page, truth)
        assert page.locator("#classes .chosen, #hints .pair").count() == 0
        for _ in range(12):
            answer(page, truth)
        expect(page.locator("#accuracy")).to_contain_text("% to")
        expect(page.locator("#outlook")).to_contain_text("Another 100 answer")
        fetched = page.evaluate("performance.getEntriesByType('resource').map((one) => one.name)")
        assert fetched and all(name.startswith(address.split("?")[0]) for name in fetched)
        before = saved()
    expect(page.locator("#problem")).to_contain_text("The server has stopped")

    with served() as address:
        page = opened(browser, address)
        assert row_on(page) not in before and saved() == before
        view(page, "Find rows")
        page.select_option("#among", "answered")
        choice = page.get_by_label(f"Answer for row {first}")
        expect(choice).to_have_value("delivery")
        choice.select_option("login")
        assert saved() == before
        page.get_by_label(f"Save row {first}").click()
        expect(page.locator("#saved")).to_contain_text("is login")
        idle(page)
        assert saved() == before | {first: "login"}
        page.click("[data-view=sources]")
        page.locator("#suggested button").first.click()
        # The refits' timing decides which rows were answered, and so which phrase is suggested and how good it is.
        covered = read_text_table("rows.csv")["text"].str.contains(rf"\b{page.input_value('#phrase')}\b").sum()
        expect(page.locator("#preview")).to_contain_text(f"It covers {covered} row")
        expect(page.locator("#preview")).to_contain_text(re.compile(r"% to \d+% right|No drawn row measures it"))
        page.select_option("#meaning", "delivery")
        page.fill("#phrase", "Parcel")
        covered = read_text_table("rows.csv")["text"].str.contains("parcel").sum()
        expect(page.locator("#preview")).to_contain_text(f"It covers {covered} row")
        page.click("#keep")
        expect(page.locator("#rules .card").first).to_contain_text(re.compile("“Parcel” means delivery.*Coverage"))
        page.fill("#phrase", "courier")
        expect(page.locator("#preview")).to_contain_text("already a rule")
        page.get_by_label("Remove Parcel").click()
        expect(page.get_by_label("Remove Parcel")).to_have_count(0)
        undo(page, "as they were")
        page.get_by_label("Edit today").click()
        page.fill("#phrase", "reset")
        page.click("#keep")
        expect(page.get_by_label("Restore today")).to_be_visible()
        idle(page)
        page.click("#finish")
        expect(page.locator("#result")).to_contain_text("Labels are ")
        summary = json.loads(Path("out/summary.json").read_text())
        for line in (summary["tag"], *summary["lead"], *summary["advice"], *summary["warnings"]):
            expect(page.locator("#result")).to_contain_text(line)
    run("fit --job out/job.toml --out again")
    assert read_text_table("again/predictions.csv").equals(read_text_table("out/predictions.csv"))
    rules = set(read_text_table("again/rules.csv")["rule"])
    assert {"delivery: Parcel", "login: reset"} <= rules and "login: today" not in rules


@pytest.mark.long
def test_a_second_tab_loses_nothing_and_strangers_are_refused(browser, truth):
    with served_here() as (address, _):
        one, other = opened(browser, address), opened(browser, address)
        row, second = press(one, "1"), press(other, "2")
        assert row != second and row_on(one) != row_on(other)
        assert press(other, "Control+z") and saved() == {row: "billing"}

        # Slips: a key that bounces, an undo without a connection and after a reload, and a double click.
        shown = row_on(one)
        idle(one)
        one.keyboard.press("3")
        one.evaluate("lastPress.time = 1e9")
        expect(one.locator("#about")).not_to_contain_text(shown)
        one.keyboard.press("3")
        one.context.set_offline(True)
        idle(one)
        one.keyboard.press("Control+z")
        expect(one.locator("#problem")).to_contain_text("The server has stopped")
        one.context.set_offline(False)
        expect(one.locator("#problem")).to_be_hidden()
        assert saved() == {row: "billing", shown: "login"}
        view(one, "Find rows")
        one.select_option("#among", "answered")
        one.get_by_role("button", name="Remove").first.dblclick(delay=150)
        expect(one.locator("#found form")).to_have_count(1)
        idle(one)
        one.reload()
        expect(one.locator("#about")).to_contain_text("Row")
        for said in ("as it was", "Took back"):
            idle(one)
            one.keyboard.press("Control+z")
            expect(one.locator("#saved")).to_contain_text(said)

        parts = urlsplit(address)
        assert parts.hostname == "127.0.0.1"

        def status(path, body=None, **headers):
            connection = http.client.HTTPConnection("127.0.0.1", parts.port)
            connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
            return connection.getresponse().status

        vote, token = {"row": 0, "answer": "login"}, f"?{parts.query}"
        assert status("/next" + token) == 200
        assert status("/next") == status("/next?token=x") == status("/next" + token, Host="example.test") == 403
        assert status("/answer" + token, vote, Origin="http://example.test") == 403
        assert status("/../job.toml" + token) == status("/answer" + token, vote | {"row": -1}) == 404
        assert status(f"/image/0{token}&column=text") == status("/answer" + token, vote | {"answer": "x"}) == 400
        assert saved() == {row: "billing"}


def test_several_labels_are_ticked_and_then_saved(browser, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows, _, sets = tagged(60)
    rows.assign(vote=sets).to_csv("rows.csv", index=False)
    run("fit rows.csv --vote vote --multi-label --empty none --model linear --alpha 1 --no-diagnose --out out")
    with served_here() as (address, _):
        page = opened(browser, address)
        page.keyboard.type("4312")
        page.keyboard.type("2")
        both = press(page, "Enter")
        page.keyboard.press("4")
        assert {both: "billing|login", press(page, "Enter"): "none"} == saved()


def test_classes_are_made_renamed_and_merged_while_it_runs(browser, truth):
    def named(page, *names):
        is_loaded = "typeof isBusy !== 'undefined' && !isBusy && question"
        page.wait_for_function(
            f"(names) => {is_loaded} && [...setup.classes].sort().join() === names", arg=",".join(sorted(names))
        )

    def rename(page, old, new):
        page.get_by_label(f"Name of {old}").fill(new)
        page.keyboard.press("Enter")

    with served_here() as (address, _):
        page = opened(browser, address)
        stray = row_on(page)
        page.keyboard.press("0")
        named(page, "billing", "delivery", "login", "none")
        page.click("#undo")
        named(page, "billing", "delivery", "login")
        assert saved() == {}
        stray = row_on(page)
        page.keyboard.press("0")
        named(page, "billing", "delivery", "login", "none")
        assert saved() == {stray: "none"}
        page.click("[data-view=naming]")
        page.fill("#added", "returns")
        page.keyboard.press("Enter")
        named(page, "billing", "delivery", "login", "none", "returns")
        rename(page, "returns", "refunds")
        named(page, "billing", "delivery", "login", "none", "refunds")
        rename(page, "login", "billing")
        named(page, "billing", "delivery", "none", "refunds")
        page.click("#undo")
        named(page, "billing", "delivery", "login", "none", "refunds")
        rename(page, "delivery", "parcels")
        named(page, "billing", "parcels", "login", "none", "refunds")
    run("fit --job out/job.toml --no-diagnose --out out")
    summary = json.loads(Path("out/summary.json").read_text())
    assert summary["classes"] == ["billing", "login", "none", "parcels", "refunds"] and saved() == {stray: "none"}
    assert summary["other"]["class"] == "none"


def test_a_digit_means_its_own_class_and_a_name_is_typed(browser, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.csv").write_text("id,x,vote\n" + "".join(f"r{i:02},{i % 7},{i % 3}\n" for i in range(30)))
    run(
        "fit rows.csv --vote vote --classes 0,1,2,top_up,top_up_failed --model linear --alpha 1 --no-diagnose --out out"
    )
    with served_here() as (address, _):
        page = opened(browser, address)
        first = press(page, "2")
        page.keyboard.type("sux")
        expect(page.locator("#classes")).to_contain_text("No class matches")
        page.keyboard.press("Escape")
        page.keyboard.type("top-up")
        page.keyboard.press("ArrowDown")
        assert {first: "2", press(page, "Enter"): "top_up_failed"} == saved()
