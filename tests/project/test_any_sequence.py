"""Random sequences of all that a user does to a project. After each step nothing is lost, or paid for twice."""

import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest
from folders import KEYWORDS_FILE, TOPICS_FILE, SimulatedModel, answers, distinct_tickets, fill_sheet, ids
from hypothesis import HealthCheck, Phase, settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from stand_in import topic_of

import dimly
from benchmarks.reviewer import Reviewer
from dimly.checking.record import Record
from dimly.jobs.job_file import read_job

from helpers import TOPICS, read_text_table

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")
ROWS = distinct_tickets(200).drop(columns="email")
TRUTH = dict(zip(ROWS["id"], ROWS["text"].map(topic_of), strict=True))
OPTIONS = {"keywords": "keywords.csv", "model": "linear", "alpha": 0.1, "effort": "quick"}


class Work(RuleBasedStateMachine):
    """It keeps its own account of what the folder should hold."""

    def __init__(self):
        super().__init__()
        self.home = os.getcwd()
        os.chdir(tempfile.mkdtemp(dir=self.home))
        Path("keywords.csv").write_text(KEYWORDS_FILE)
        Path("topics.csv").write_text(TOPICS_FILE)
        self.in_table, self.in_batches, self.unused = list(range(50)), [], list(range(50, 200))
        self.save_table()
        self.model, self.names, self.goal = SimulatedModel(), {topic: topic for topic in TOPICS}, None
        self.answers, self.on_sheet, self.events, self.compared = {}, {}, [], None
        dimly.Project("out").fit("rows.csv", **OPTIONS)
        self.reopen()

    def teardown(self):
        os.chdir(self.home)

    def save_table(self):
        ROWS.iloc[self.in_table].to_csv("rows.csv", index=False)

    def took_in_the_sheet(self):
        self.answers, self.on_sheet = self.on_sheet | self.answers, {}

    @rule(agreement=st.sampled_from([0.5, 1]))
    def label(self, agreement):
        self.project.label("rows.csv", describe="topics.csv", llm=self.model, agreement=agreement, **OPTIONS)
        self.took_in_the_sheet()

    @rule()
    def fit(self):
        self.project.fit("rows.csv", **OPTIONS)
        self.took_in_the_sheet()

    @rule()
    def update(self):
        self.project.update()
        self.took_in_the_sheet()

    @rule(count=st.integers(1, 4))
    def answer_the_sheet(self, count):
        if len(read_text_table("out/to_label.csv")):
            self.on_sheet |= fill_sheet(count, rename=self.names)

    @rule(count=st.integers(1, 4))
    def answer_on_the_page(self, count):
        truth = {id: self.names[topic] for id, topic in TRUTH.items()}
        self.answers |= {asked["id"]: truth[asked["id"]] for asked in self.page.answer(truth, count)}

    @rule(as_batch=st.booleans())
    def add_rows(self, as_batch):
        new, self.unused = self.unused[:3], self.unused[3:]
        (self.in_batches if as_batch else self.in_table).extend(new)
        if as_batch:
            self.project.update(ROWS.iloc[new])
            self.took_in_the_sheet()
        self.save_table()

    @rule(place=st.integers(0, 30), by_export=st.booleans())
    def delete_a_row(self, place, by_export):
        if by_export:
            self.in_table, self.in_batches = self.in_table + self.in_batches, []
        del self.in_table[-1 - place]
        self.save_table()

    @rule(place=st.integers(0, 30))
    def forget_a_row(self, place):
        row = (rows := self.in_batches or self.in_table)[place % len(rows)]
        self.project.update(forget=[ROWS["id"][row]])
        rows.remove(row)
        self.took_in_the_sheet()
        self.answers.pop(ROWS["id"][row], None)
        self.events = []
        self.save_table()

    @rule(alpha=st.sampled_from([0.03, 0.3]))
    def edit_the_job(self, alpha):
        Path("out/job.toml").write_text(re.sub(r"alpha = \S+", f"alpha = {alpha}", Path("out/job.toml").read_text()))

    @rule(topic=st.sampled_from(list(TOPICS)))
    def rename_a_class(self, topic):
        old, self.names[topic] = self.names[topic], self.names[topic] + "s"
        assert "error" not in self.page.call("classes", {"old": old, "new": self.names[topic]})

    @rule(goal=st.sampled_from([0.6, 0.9]))
    def set_a_goal(self, goal):
        self.goal = goal
        assert "error" not in self.page.call("keys", {"keys": {"goal": {"certify": goal}}})

    @rule()
    def reopen(self):
        self.project, self.page = dimly.Project("out"), Reviewer()

    @invariant()
    def nothing_is_lost_or_paid_for_twice(self):
        events = [event.id for event in Record(Path("out/record.sqlite")).read().events]
        assert events[: len(self.events)] == self.events and len(self.model.asked) == len(set(self.model.asked))
        self.events = events
        assert self.answers.keys() <= answers().keys() <= (self.answers | self.on_sheet).keys()
        assert all(label.startswith(TRUTH[id]) for id, label in answers().items())
        assert read_job(Path("out/job.toml")).goal.certify == self.goal

    @invariant()
    def results_are_those_of_a_fresh_run_or_are_called_out_of_date(self):
        state = (
            Path("out/summary.json").stat().st_mtime_ns,
            Path("rows.csv").read_bytes(),
            Path("out/job.toml").read_bytes(),
            len(self.events),
        )
        if self.project.status().is_out_of_date or state == self.compared:
            return
        self.compared = state
        shutil.rmtree("fresh", ignore_errors=True)
        # Only the job and the record, with the rows that were added.
        shutil.copytree(
            "out",
            "fresh",
            ignore=lambda _, names: [
                n for n in names if n.endswith((".csv", ".dimly", ".html", ".md")) or n == "summary.json"
            ],
        )
        dimly.Project("fresh").update()
        assert Path("fresh/predictions.csv").read_text() == Path("out/predictions.csv").read_text()
        assert sorted(ids()) == ROWS["id"].iloc[sorted(self.in_table + self.in_batches)].tolist()
        labels = self.project.labels.set_index("id")["label"]
        assert all(labels[id] == self.names[TRUTH[id]] for id in self.answers if id in labels)
        assert list(self.project.model.classes_) == sorted(self.names.values())


@pytest.mark.long
@pytest.mark.parametrize(("n_sequences", "n_steps"), [(3, 12), pytest.param(8, 20, marks=pytest.mark.long)])
def test_any_sequence(n_sequences, n_steps):
    # Shrinking a sequence of fits would take hours.
    chosen = settings(
        max_examples=n_sequences,
        stateful_step_count=n_steps,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Work, settings=chosen)
