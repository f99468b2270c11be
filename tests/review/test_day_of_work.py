"""Goals, several reviewers, looking rows up, and a spreadsheet beside the page: in a real browser."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from pages import HOSTILE, IN_A_BROWSER, answer, idle, opened, press, row_on, saved, served_here, undo, view
from playwright.sync_api import expect

import dimly

from helpers import read_text_table, run, write_tickets

pytestmark = [*IN_A_BROWSER, pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")]
FIT = "fit rows.csv --keywords keywords.csv --model linear --alpha 0.1 --out out"


@pytest.fixture
def truth(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    truth = write_tickets(tmp_path, 400)
    run(FIT)
    return truth


def summary():
    return json.loads(Path("out/summary.json").read_text())


@pytest.mark.long
def test_a_goal_is_set_from_the_keyboard_and_the_page_says_when_to_stop(browser, truth):
    with served_here() as (address, other):
        page = opened(browser, address)
        page.get_by_text("Set a goal").press("Enter")
        page.keyboard.press("Tab")
        page.keyboard.press("Tab")
        page.keyboard.type("80")
        page.keyboard.press("Enter")
        expect(page.locator("#saved")).to_contain_text("The goal is set")
        assert "certify = 0.8" in Path("out/job.toml").read_text() and not Path("out/answers.csv").exists()
        other.answer(truth, 60)
        other.look()
        expect(page.locator("#how-far")).to_contain_text("frozen for it")
        expect(page.get_by_role("progressbar")).to_be_visible()
        other.answer(truth, 60)
        expect(page.locator("#stop")).to_contain_text("Certified: at least 80%")
        undo(page, "as it was")
        expect(page.locator("#stop")).to_be_hidden()

        # The panel and the report have the same words.
        lead = other.look()["figures"]["verdict"]["lead"]
        expect(page.get_by_role("complementary")).to_contain_text(lead[0])
        for name in ("Rows", "Find rows", "Rules and voters", "Classes", "Reviewers"):
            view(page, name)
            expect(page.get_by_role("region")).to_have_count(1)
            unnamed = [one for one in page.locator("body").aria_snapshot().splitlines() if _is_unnamed(one)]
            assert not unnamed


def _is_unnamed(line):
    roles = ("button", "textbox", "searchbox", "combobox", "spinbutton", "progressbar", "region", "img")
    return line.strip(" -:").partition(":")[0] in roles


@pytest.mark.long
def test_two_reviewers_share_a_few_rows_and_settle_what_they_disagree_on(browser, truth):
    with served_here() as (address, other):
        other.name = HOSTILE
        first = {one["id"] for one in other.answer(truth, 9)}
        page = opened(browser, address)
        page.get_by_label("Your name").fill("second")
        page.keyboard.press("Enter")
        assert not first & {answer(page, truth) for _ in range(9)}
        expect(page.locator("#about")).to_contain_text("second opinion")
        row = row_on(page)
        assert row in first and page.locator("#classes .chosen, #hints .pair").count() == 0
        answer(page, truth)
        undo(page, "Took back")
        wrong = "billing" if truth[row] != "billing" else "login"
        assert answer(page, truth | {row: wrong}) == row and saved()[row] == truth[row]
        run("fit --job out/job.toml --out out")
        assert "disagree on 1 row" in str(summary()["warnings"]) and "agreed on 0 of the 1" in str(summary()["notes"])

        view(page, "Reviewers")
        expect(page.locator("#team .card")).to_contain_text(f"{HOSTILE}{truth[row]}second{wrong}")
        for choice in (truth[row], wrong):
            page.get_by_label(f"Answer for row {row}").select_option(choice)
            page.get_by_label(f"Save row {row}").click()
            expect(page.locator("#team")).to_contain_text("none to settle")
            assert saved()[row] == choice
            undo(page, "as it was")
            expect(page.locator("#team .card")).to_have_count(1)
        assert saved()[row] == truth[row]


def test_a_row_that_is_looked_up_teaches_and_does_not_measure(browser, truth):
    texts = read_text_table("rows.csv").set_index("id")["text"]
    with served_here() as (address, other):
        other.look()
        page = opened(browser, address)
        view(page, "Find rows")
        page.fill("#words", "PARCEL late")
        expect(page.locator("#count")).to_contain_text(
            f"{sum('parcel' in one and 'late' in one for one in texts)} rows"
        )
        page.fill("#words", "")
        page.select_option("#of-source", "keywords \u203a login: today")
        expect(page.locator("#count")).to_contain_text(f"of {texts.str.contains('today').sum()} rows")
        page.select_option("#of-class", "billing")
        labels = read_text_table("out/predictions.csv").set_index("id")["label"]
        found = texts.index[texts.str.contains("today") & (labels == "billing")]
        expect(page.locator("#count")).to_contain_text(f"{len(found)} rows")
        page.get_by_label(f"Save row {found[0]}").click()
        expect(page.locator("#saved")).to_contain_text("is billing")
        idle(page)
    assert read_text_table("out/answers.csv")[["id", "why", "chance"]].to_numpy().tolist() == [[found[0], "picked", ""]]


@pytest.mark.long
def test_a_theme_among_the_other_rows_becomes_a_class(browser, truth):
    with Path("rows.csv").open("a") as file:
        file.writelines(
            f"v{i},vacancy salary interview {word}\n" for i, word in enumerate(["today", "help", "again"] * 14)
        )
    run(f"{FIT} --other none")
    with served_here() as (address, other):
        for row in range(400, 410):
            other.give(row, "none")
        other.look()
        page = opened(browser, address)
        view(page, "Classes")
        page.locator("#themes form", has_text="vacancy").first.get_by_role("textbox").fill("jobs")
        page.keyboard.press("Enter")
        expect(page.get_by_label("Name of jobs")).to_be_visible()
        run("fit --job out/job.toml --no-diagnose --out again")
        assert (read_text_table("again/predictions.csv")["label"][410:] == "jobs").mean() > 0.9
        idle(page)
        page.click("#undo")
        expect(page.locator("#names input")).to_have_count(4)
        assert other.call("rules")["count"] == 4


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("soffice"), reason="needs LibreOffice")
def test_a_sheet_from_libreoffice_is_fitted_while_the_page_is_answered(browser, truth, monkeypatch, tmp_path):
    sheet, fit, given = read_text_table("out/to_label.csv")[:40], dimly.WeakClassifier.fit, []
    sheet.assign(answer=sheet["id"].map(truth)).to_csv("typed.csv", index=False)
    # Opened as by a double click, which turns the ids into numbers; and saved as a workbook.
    profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
    subprocess.run(["soffice", profile, "--headless", "--convert-to", "xlsx", "typed.csv"], check=True, timeout=120)
    with served_here() as (address, _):
        page = opened(browser, address)

        def fit_and_answer(*arguments):
            given.extend([] if given else [answer(page, truth), press(page, "Space")])
            return fit(*arguments)

        monkeypatch.setattr(dimly.WeakClassifier, "fit", fit_and_answer)
        run(f"{FIT} --answers typed.xlsx")
        given.append(answer(page, truth))
    expected = {one: truth[one] for one in {*sheet["id"], given[0], given[2]} - {given[1]}}
    assert expected.items() <= saved().items() and given[1] in saved()
    assert summary()["accuracy"]["labels"]["n"] == sheet["chance"].astype(bool).sum()
