"""`Project`: a folder of results, with a method for every command on it.

Each method imports its own steps, so that `status` does not wait for the numerical libraries.
"""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dimly.errors import DimlyError
from dimly.project.listener import Listener
from dimly.project.names import MODEL
from dimly.project.status import Status, status

if TYPE_CHECKING:
    from dimly.checking.checks import Checks
    from dimly.jobs.inputs import Inputs
    from dimly.jobs.job import Job
    from dimly.jobs.result import Result
    from dimly.project.folder import Folder
    from dimly.project.running import WarmRuns
    from dimly.project.turn import Turn

File = str | os.PathLike[str]


class Project:
    """A folder of results, and every command on it. Commands may come in any order, and from several programs.

    The results follow from three things: your files, the folder's `job.toml`, and its record of answers and replies.
    A method takes the flags of its command as keywords, such as `keywords="phrases.csv"` or `ignore=["email"]`.

    Parameters
    ----------
    folder : The folder. The first fit makes it.
    listener : It hears what a command has read, while that runs. The command line prints with one.

    Attributes
    ----------
    labels : `predictions.csv` as a data frame.
    model : The fitted model.

    Examples
    --------
    >>> import dimly, pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = (rows := pathlib.Path(folder, "rows.csv")).write_text("x,pet\\n0,cat\\n1,cat\\n2,\\n8,dog\\n9,dog\\n")
    ...     project = dimly.Project(f"{folder}/result")
    ...     result = project.fit(rows, label="pet", model="linear", diagnose=False)
    ...     print(project.labels["label"].tolist(), project.status().is_out_of_date)
    ['cat', 'cat', 'cat', 'dog', 'dog'] False
    """

    def __init__(self, folder: File, listener: Listener | None = None) -> None:
        self.folder, self._listener = Path(folder), listener or Listener()

    def __repr__(self) -> str:
        return f"Project({str(self.folder)!r})"

    def __reduce__(self) -> tuple[type["Project"], tuple[Path]]:
        return Project, (self.folder,)

    @property
    def labels(self) -> Any:
        from dimly.project.reading import read_predictions

        return read_predictions(self.folder)

    @property
    def model(self) -> Any:
        from dimly.estimators.persistence import load
        from dimly.project.reading import check_has_results

        check_has_results(self.folder)
        return load(self.folder / MODEL)

    def status(self) -> Status:
        """Return the last verdict, what the folder holds, what has changed since, and the next command."""
        return status(self.folder)

    def fit(
        self,
        data: File | None = None,
        job: "File | Job | None" = None,
        *,
        scheduler: str | None = None,
        checkpoint: File | None = None,
        **options: Any,
    ) -> "Result":
        """Learn from a table and whatever is known of its labels, as `dimly fit` does. Return a `Result`."""
        from dimly.project.updating import run_any

        with self._turn() as turn:
            wanted = turn.requested_job(
                self._job_or_own(job, data is not None or _names_rows(options)), options | {"data": data}
            )
            return run_any(turn, wanted, scheduler, checkpoint)

    def label(
        self,
        data: File | None = None,
        job: "File | Job | None" = None,
        *,
        llm: Any,
        endpoint: str | None = None,
        agreement: float = 0.95,
        prompt: str = "",
        voter: str | None = None,
        pilot: int | None = None,
        regardless: bool = False,
        max_requests: int | None = None,
        max_cost: float | None = None,
        price: tuple[float, float] | None = None,
        dry_run: bool = False,
        batch: str | None = None,
        **options: Any,
    ) -> Any:
        """Label the texts with a language model, as `dimly label` does. Return a `Result`.

        `llm` is a `ChatModel`, a model's name beside its `endpoint`, or a named function from texts to answers.
        `describe` is a file, or a mapping from each class to its description. `prompt` is your own instructions.
        `voter` names this model and prompt, as `--as` does. A `pilot` asks only about the checked rows and so many
        random ones, and its result has no `labelling`. `regardless` goes on where checks show the model to be useless.
        Without `data` or `job`, the folder's own rows are labelled. `dry_run` and `batch` send nothing, and return the
        most that asking could cost.
        """
        from dimly.estimators.base import whole_number
        from dimly.jobs.asking import Request
        from dimly.labelling.budget import MAX_REQUESTS, Budget
        from dimly.labelling.chat import MAX_TOKENS, ChatModel
        from dimly.labelling.label import check_agreement, name_of
        from dimly.project.labelling import Labeller

        check_agreement(agreement)
        pilot = None if pilot is None else whole_number("pilot", pilot, 0)
        usual = sys.maxsize if batch else MAX_REQUESTS
        budget = Budget(usual if max_requests is None else max_requests, max_cost, price)
        max_tokens = options.pop("max_tokens", MAX_TOKENS)
        if isinstance(llm, str) and (endpoint is not None or not (dry_run or batch)):
            llm = ChatModel(llm, endpoint or "", max_tokens=max_tokens)
        name = llm if isinstance(llm, str) else name_of(llm, is_recorded=True)
        columns = [text] if isinstance(text := options.get("text") or [], str) else list(text)
        with self._turn(writes=not dry_run) as turn:
            wanted = turn.requested_job(self._job_or_own(job, data is not None), options | {"data": data}, is_fit=False)
            request, max_tokens = Request(name, prompt, columns, voter), getattr(llm, "max_tokens", max_tokens)
            labeller = Labeller(turn, wanted, request, budget, max_tokens, pilot)
            if dry_run:
                return labeller.quote(getattr(llm, "host", None))
            if batch:
                return labeller.write_requests(batch)
            result = labeller.ask(llm, agreement, regardless)
        self._listener.finished(result)
        labeller.check_it_was_not_cut_short()
        return result

    def update(
        self, data: Any = None, *, votes: Any = (), answers: Any = (), forget: Any = None, **reading: Any
    ) -> "Result":
        """Take in a filled sheet and any changed input, and fit again, as `dimly update` does. Return a `Result`.

        `data` is a file or a data frame of new rows, and `votes` are files of votes. `answers` are sheets that were
        saved elsewhere. `forget` is a file, frame or list of ids, whose rows are erased from all that dimly has stored.
        """
        from dimly.project.updating import update

        with self._turn() as turn:
            return update(turn, data, votes, answers, forget, reading)

    def estimate(
        self,
        formula: str | None = None,
        *,
        family: str | None = None,
        cluster: str | None = None,
        width: float | None = None,
        by: str | None = None,
        between: Any = None,
        scores: str | None = None,
        sides: Any = None,
    ) -> Any:
        """Estimate a regression, shares by group or a leaderboard, as `dimly estimate` does. Return the table.

        Results that are out of date are fitted again first.
        """
        from dimly.project.estimating import Question, estimate

        between, sides = (
            pair if isinstance(pair, str | None) else ",".join(map(str, pair)) for pair in (between, sides)
        )
        (question := Question(formula, family, cluster, width, by, between, scores, sides)).check()
        with self._turn_on_current_results() as turn:
            return estimate(turn, question)

    def compare(self, a: str | None = None, b: str | None = None, *, close: bool = False) -> Any:
        """Compare two voters' accuracy, as `dimly compare` does. Return a `Comparison`, or without names the voters.

        Until it is settled, or you `close` it, the sheet and the page ask about the rows where the two differ.
        """
        from dimly.project import comparing
        from dimly.project.reading import check_has_table

        comparing.check_names(a, b, close)
        if a is not None and b is not None:
            with self._turn_on_current_results() as turn:
                return comparing.compare(turn, a, b)
        check_has_table(self.folder)
        if close:
            with self._turn() as turn:
                comparing.close_comparison(turn)
            self.run()
        return comparing.voter_list(self.inputs())

    def plan(self, budget: float, costs: Mapping[str, float] | None = None) -> Any:
        """Forecast what a budget would gain, as `dimly plan` does. Return a table like that of `Diagnosis.plan`.

        Language models whose price was recorded are options too. The checks are those of the sheet or the page.
        """
        from dimly.project.planning import plan
        from dimly.project.reading import check_has_table

        check_has_table(self.folder)
        with self._turn() as turn:
            return plan(turn, budget, costs or {})

    def cluster(
        self,
        data: File,
        n_clusters: int | str = "auto",
        balance: Any = "auto",
        *,
        llm: Any = None,
        endpoint: str | None = None,
        max_requests: int | None = None,
        max_cost: float | None = None,
        price: tuple[float, float] | None = None,
        dry_run: bool = False,
        **options: Any,
    ) -> Any:
        """Find and name the classes of a table with no labels, as `dimly cluster` does. Return a `Result`.

        With `llm`, a `ChatModel` or a model's name beside its `endpoint`, that model writes the names from a few rows
        of each class. The limits are those of `label`, and `dry_run` returns the most that it could cost.
        """
        from dimly.jobs.options import job_from
        from dimly.labelling.budget import MAX_REQUESTS, Budget
        from dimly.labelling.chat import MAX_TOKENS, ChatModel
        from dimly.project.clustering import ClusterRun, Naming

        max_tokens, naming = options.pop("max_tokens", MAX_TOKENS), None
        if isinstance(llm, str) and (endpoint is not None or not dry_run):
            llm = ChatModel(llm, endpoint or "", max_tokens=max_tokens)
        if isinstance(llm, str | ChatModel):
            budget = Budget(MAX_REQUESTS if max_requests is None else max_requests, max_cost, price)
            columns = [text] if isinstance(text := options.get("text") or [], str) else list(text)
            naming = Naming(llm, budget, getattr(llm, "max_tokens", max_tokens), columns)
        elif dry_run or any(value is not None for value in (llm, endpoint, max_requests, max_cost, price)):
            raise DimlyError("An endpoint, a limit or a dry run needs a language model. Name it with --llm.")
        job = job_from(options | {"data": data})
        with self._turn(writes=not dry_run) as turn:
            run = ClusterRun(turn, job, n_clusters, balance, naming)
            return run.quote(naming) if dry_run and naming else run.publish()

    def inspect(self, data: File | None = None, job: "File | Job | None" = None, **options: Any) -> Any:
        """Read what `fit` would, and warn of what looks wrong. Return a table of how each column is understood."""
        from dimly.project.reading import inspect

        with self._turn(writes=False) as turn:
            wanted = turn.requested_job(
                self._job_or_own(job, data is not None or _names_rows(options)), options | {"data": data}
            )
            return inspect(turn, wanted)

    def review(self, port: int = 0, browser: bool = True) -> "Result | None":
        """Serve the review page until the user finishes, and return that fit's `Result`. Ctrl+C returns None."""
        import webbrowser

        from dimly.project.reading import check_has_table
        from dimly.review.server import serving
        from dimly.review.session import ReviewSession

        check_has_table(self.folder)
        with closing(ReviewSession(self)) as session, serving(session, port) as address:
            self._listener.page_opened(address)
            if browser:
                webbrowser.open(address)
            try:
                return session.wait_and_finish(self._listener.finished)
            except KeyboardInterrupt:
                return None

    def run(self, warm_start: bool = False) -> "Result":
        """Bring the results up to date with the files, the job and the record. Return a `Result`.

        With `warm_start` the fit goes on from the last one, which is quicker, and nothing is written.
        """
        from dimly.project.updating import run_any

        if warm_start:
            return self._warm_runs.run()
        with self._turn() as turn:
            return run_any(turn, turn.own_job())

    # The review page reads and changes the folder through the next four.

    def inputs(self) -> "Inputs":
        return self._folder.inputs()

    def changing(self) -> AbstractContextManager[None]:
        return self._folder.changing()

    def appending(self, inputs: "Inputs") -> "AbstractContextManager[Checks]":
        return self._folder.appending(inputs)

    def change_job(self, edit: "Callable[[Job], Job]", gone: str | None = None) -> None:
        self._folder.change_job(edit, gone)

    @cached_property
    def _folder(self) -> "Folder":
        from dimly.project.folder import Folder

        return Folder(self.folder)

    @cached_property
    def _warm_runs(self) -> "WarmRuns":
        from dimly.project.running import WarmRuns

        return WarmRuns(self._folder)

    @contextmanager
    def _turn(self, writes: bool = True) -> "Iterator[Turn]":
        """Yield this command's turn on the folder. One that writes waits until no other runs."""
        from dimly.project.turn import Turn

        with self._folder.taking_turn(self._listener.note) if writes else nullcontext():
            yield Turn(self._folder, self._listener)

    @contextmanager
    def _turn_on_current_results(self) -> "Iterator[Turn]":
        """Yield a turn on a table's results, which are fitted again first if they are out of date."""
        from dimly.project.reading import check_has_table
        from dimly.project.updating import run_any

        with self._turn() as turn:
            check_has_table(self.folder)
            if changes := self.status().changes:
                self._listener.note(f"Fitting again first, since {changes[0]}.")
                run_any(turn, turn.own_job(), quiet=True)
            yield turn

    def _job_or_own(self, job: "File | Job | None", names_rows: bool) -> "File | Job | None":
        """Return the folder's own job file, where a command gives neither a job nor any rows."""
        return self._folder.job_file if job is None and not names_rows and self._folder.job_file.is_file() else job


def _names_rows(options: dict[str, Any]) -> bool:
    """Return whether options bring rows of their own, as an export of votes does."""
    return any(options.get(name) for name in ("votes", "rules", "margins", "source"))
