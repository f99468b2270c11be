"""A simulated reviewer, who makes the page's own requests without a browser. Refits happen when they ask for one."""

from types import SimpleNamespace
from unittest.mock import patch

from dimly import Project
from dimly.review import session as sessions
from dimly.review.assessment import Assessment, assess
from dimly.review.server import create_app


class RefitsOnDemand:
    """It stands in for the process that refits, so that a run does not depend on timing."""

    is_behind, has_rows = False, SimpleNamespace(wait=bool)

    def __init__(self, project, _):
        self._project = Project(project.folder)
        self.latest = Assessment(dict.fromkeys(range(100), ("", "")))

    def refit(self):
        *_, self.latest = assess(self._project, is_first=False)

    def close(self):
        pass


class Reviewer:
    def __init__(self, folder="out", name="", beside=None):
        """`beside` is another reviewer, whose server this one shares."""
        with patch.object(sessions, "Refitter", RefitsOnDemand):
            self.session = beside.session if beside else sessions.ReviewSession(Project(folder))
        self.client, self.name = beside.client if beside else create_app(self.session, "t").test_client(), name

    def call(self, path, body=None, **query):
        query |= {"token": "t", "tab": self.name, "reviewer": self.name}
        return self.client.open(path, method="GET" if body is None else "POST", json=body, query_string=query).json

    def answer(self, truth, count):
        """The questions that were asked. `truth` has an answer for each id."""
        asked, question = [], self.call("next")["question"]
        while question and len(asked) < count:
            asked.append(question)
            given = {"row": question["row"], "answer": truth[question["id"]], "kind": question["kind"]}
            question = self.call("answer", given)["question"]
        return asked

    def give(self, row, answer, before=None, **more):
        """As for a row that was looked up."""
        reply = self.call("answer", {"row": row, "answer": answer, "before": before} | more)
        assert "error" not in reply, reply

    def keep(self, label, rule, is_on=True):
        return self.call("switch", {"switches": [{"label": label, "rule": rule, "is_on": is_on}]})

    def look(self):
        """The status after a refit."""
        self.session.refitter.refit()
        return self.call("status")
