"""What users start on the page, they can finish there: in a real browser, with real key presses."""

import json
from pathlib import Path

import pytest
from pages import IN_A_BROWSER, answer, idle, opened, press, row_on, saved, served_here, view
from playwright.sync_api import expect

import dimly
from benchmarks.reviewer import Reviewer

from helpers import read_text_table, run, write_tickets

pytestmark = [*IN_A_BROWSER, pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")]
FIT = "fit rows.csv --keywords keywords.csv --model linear --alpha 0.1 --out out"


@pytest.fixture
def truth(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    truth = write_tickets(tmp_path)
    run(f"{FIT} --no-diagnose")
    return truth


def named(page, name):
    page.click("#reviewer")
    page.keyboard.type(name)
    page.keyboard.press("Enter")
    return page


def test_a_name_is_typed_and_every_tab_has_its_own_row_until_it_is_closed(browser, truth):
    with served_here() as (address, _):
        page = named(opened(browser, address), "Reviewer 1")
        expect(page.locator("#reviewer")).to_have_value("Reviewer 1")
        assert not Path("out/answers.csv").exists() or saved() == {}
        while "random" not in page.locator("#about").text_content():
            answer(page, truth)
        # Such a window gets a copy of the session's storage, as a duplicated tab does.
        with page.expect_popup() as popup:
            page.evaluate("() => { open(location.href); }")
        expect((copy := popup.value).locator("#about")).to_contain_text("Row")
        expect(copy.locator("#reviewer")).to_have_value("Reviewer 1")
        shown = row_on(page)
        assert row_on(copy) != shown
        page.reload()
        expect(page.locator("#about")).to_contain_text(shown)
        answered = [answer(copy, truth) for _ in range(3)]
        page.goto("about:blank")
        copy.wait_for_function("() => !others.length")
        answer(copy, truth)
        assert shown not in answered and row_on(copy) == shown and "" not in saved().values()


def test_the_interval_of_a_comparison_narrows_on_the_page(browser, truth):
    rows = read_text_table("rows.csv")
    rows.assign(good=rows["id"].map(truth), poor="login").to_csv("rows.csv", index=False)
    run(f"{FIT} --vote good --vote poor --no-diagnose")
    run("compare out good poor")
    with served_here() as (address, _):
        page = opened(browser, address)
        expect(page.locator("#comparison")).to_contain_text("not yet settled")
        while "Stop checking" not in page.locator("#compare-advice").text_content():
            assert page.locator("#hints .pair").count() == 0 and truth[answer(page, truth)] != "login"
        expect(page.locator("#difference")).to_contain_text("'good' is more accurate")
        assert float(page.locator("#gap").evaluate("(bar) => parseFloat(bar.style.left)")) > 50


@pytest.mark.long
def test_every_answer_and_every_skip_is_found_again(browser, truth):
    with served_here() as (address, script):
        first = Reviewer(name="A", beside=script).answer(truth, 60)[0]["id"]
        page = named(opened(browser, address), "B")
        while "random" not in page.locator("#about").text_content():
            answer(page, truth)
        skipped = press(page, "Space")
        view(page, "Find rows")
        page.select_option("#among", "answered")
        page.select_option("#of-reviewer", "A")
        expect(page.locator("#count")).to_contain_text("1 to 50 of 60 rows")
        page.get_by_role("button", name="Next page").press("Enter")
        expect(page.locator("#found .card").last).to_contain_text(f"Row {first}")
        page.select_option("#of-reviewer", "")
        page.select_option("#among", "skipped")
        expect(page.locator("#found .card")).to_have_count(1)
        expect(page.locator("#found .pair")).to_have_count(0)
        page.get_by_label(f"Answer for row {skipped}").focus()
        page.keyboard.type(truth[skipped])
        page.get_by_label(f"Save row {skipped}").press("Enter")
        expect(page.locator("#count")).to_contain_text("0 rows")
    line = read_text_table("out/answers.csv").set_index("id").loc[skipped]
    assert line["answer"] == truth[skipped] and line["why"] != "picked"


def test_an_older_view_of_a_disagreement_overwrites_nothing(browser, truth):
    with served_here() as (address, script):
        Reviewer(name="A", beside=script).answer(dict.fromkeys(truth, "billing"), 3)
        (disputed,) = (
            one["id"]
            for one in Reviewer(name="B", beside=script).answer(dict.fromkeys(truth, "login"), 10)
            if one["kind"] == "second"
        )
        newer, older = named(opened(browser, address), "C"), opened(browser, address)
        view(older, "Reviewers")
        older.get_by_label(f"Answer for row {disputed}").select_option("login")
        view(newer, "Find rows")
        newer.select_option("#among", "disputed")
        expect(newer.locator("#found .card")).to_have_count(1)
        newer.get_by_label(f"Save row {disputed}").press("Enter")
        expect(newer.locator("#count")).to_contain_text("0 rows")
        older.get_by_label(f"Save row {disputed}").press("Enter")
        expect(older.locator("#problem")).to_contain_text("C has answered that row 'billing' meanwhile")
        assert saved()[disputed] == "billing"


@pytest.mark.long
def test_a_merge_is_announced_takes_the_balance_along_and_is_undone_after_a_restart(browser, truth):
    def retyped(page, old, new):
        view(page, "Classes")
        page.get_by_label(f"Name of {old}").click()
        page.keyboard.press("Control+a")
        page.keyboard.type(new)

    def shares():
        (stated,) = (source for source in dimly.Project("out").inputs().sources.sources if source.is_balance)
        return dict(zip(stated.classes, stated.lower[0].round(6), strict=True))

    run(f"{FIT} --no-diagnose --balance billing=0.3,delivery=0.3,login=0.4")
    with served_here() as (address, script):
        script.answer(truth, 12)
        script.look()
        page, n_answers = opened(browser, address), list(saved().values()).count("login")
        retyped(page, "login", "billing")
        expect(page.locator("#names")).to_contain_text(f"rows and {n_answers} answers will join those of “billing”")
        page.keyboard.press("Enter")
        expect(page.locator("#former")).to_contain_text("“login” was merged into “billing”")
        idle(page)
        retyped(page, "delivery", "parcels")
        page.keyboard.press("Enter")
        expect(page.locator("#former")).to_contain_text("“delivery” was renamed “parcels”")
    run("update out")
    assert shares() == {"billing": 0.7, "parcels": 0.3}
    with served_here() as (address, _):
        view(page := opened(browser, address), "Classes")
        for former in ("login", "delivery"):
            page.get_by_label(f"Restore {former}").press("Enter")
            expect(page.get_by_label(f"Name of {former}")).to_be_visible()
            idle(page)
    run("update out")
    assert shares() == {"billing": 0.3, "delivery": 0.3, "login": 0.4}


@pytest.mark.parametrize("flags", ["", "--balance billing=0.3,delivery=0.3,login=0.4"])
def test_a_class_from_the_page_has_its_share_and_leaves_room_for_one_from_a_file(truth, flags):
    run(f"{FIT} --no-diagnose {flags}")
    (page := Reviewer()).call("classes", {"new": "returns"})
    for row in range(4):
        page.give(row, "returns")
    page.look()
    assert any(
        label == "returns" and n_rows >= n_answers == 4 for label, n_rows, n_answers in page.call("classes")["sizes"]
    )
    with Path("keywords.csv").open("a") as file:
        file.write("" if flags else "urgent,help\n")
    run(f"{FIT} {flags}")
    summary = json.loads(Path("out/summary.json").read_text())
    (share,) = (line for line in summary["shares"] if line["class"] == "returns")
    assert ("urgent" in summary["classes"]) == (not flags) and share["adjusted"] >= 4 / len(truth)
