"""Defines `Project`, which has a method for every command on a project folder.

Each method imports the modules that it needs, so that `status` does not wait for the numerical libraries to load.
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
    from dimly.project.command_context import CommandContext
    from dimly.project.folder import Folder
    from dimly.project.running import WarmRefitter

File = str | os.PathLike[str]


class Project:
    r"""A project folder, with a method for each `dimly` command that works on one.

    Commands may run in any order, and from several programs. The results depend on three things: your files, the
    folder's `job.toml`, and its record of answers and language model replies.
    A method takes the flags of its command as keywords, such as `keywords="phrases.csv"` or `ignore=["email"]`.

    Parameters
    ----------
    folder : The project's folder. The first fit creates it.
    listener : An object whose callbacks receive a command's messages while it runs. The command line prints with one.

    Attributes
    ----------
    labels : `predictions.csv` as a data frame.
    model : The fitted model.

    Examples
    --------
    >>> import dimly, pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = (rows := pathlib.Path(folder, "rows.csv")).write_text("x,pet\n0,cat\n1,cat\n2,\n8,dog\n9,dog\n")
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
        """The predictions for the training rows, as a data frame."""
        from dimly.project.reading import read_predictions

        return read_predictions(self.folder)

    @property
    def model(self) -> Any:
        """The fitted model, loaded from the folder."""
        from dimly.estimators.persistence import load
        from dimly.project.reading import check_has_results

        check_has_results(self.folder)
        return load(self.folder / MODEL)

    def status(self) -> Status:
        """Return a `Status`: the last verdict, the folder's contents, what has changed since, and the next command."""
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
        """Train a classifier on a table and its imperfect labels, as `dimly fit` does, and return a `Result`."""
        from dimly.project.updating import run_job

        with self._turn() as context:
            requested = context.requested_job(
                self._job_or_default(job, data is not None or _supplies_rows(options)), options | {"data": data}
            )
            return run_job(context, requested, scheduler, checkpoint)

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
        """Label the texts with a language model, as `dimly label` does, and return a `Result`.

        `llm` is a `ChatModel`, the name of a model at `endpoint`, or a named function from texts to answers. `describe`
        is a file, or a mapping from each class to its description. `prompt` adds your own instructions. `voter` names
        this model and prompt in the results, as `--as` does. `pilot=n` sends only the checked rows and n random rows,
        and its result has no `labelling`. `regardless` continues even if the checks show that the model is not useful.
        Without `data` or `job`, the rows of the folder's job are labelled. `dry_run` and `batch` send nothing, and
        return a quote of the maximum cost.
        """
        from dimly.estimators.base import whole_number
        from dimly.jobs.asking import LabelRequest
        from dimly.labelling.budget import MAX_REQUESTS, Budget
        from dimly.labelling.chat import MAX_TOKENS, ChatModel
        from dimly.labelling.label import check_agreement, llm_name
        from dimly.project.labelling import Labeller

        check_agreement(agreement)
        pilot = None if pilot is None else whole_number("pilot", pilot, 0)
        default_max_requests = sys.maxsize if batch else MAX_REQUESTS
        budget = Budget(default_max_requests if max_requests is None else max_requests, max_cost, price)
        max_tokens = options.pop("max_tokens", MAX_TOKENS)
        if isinstance(llm, str) and (endpoint is not None or not (dry_run or batch)):
            llm = ChatModel(llm, endpoint or "", max_tokens=max_tokens)
        name = llm if isinstance(llm, str) else llm_name(llm, is_recorded=True)
        columns = [text] if isinstance(text := options.get("text") or [], str) else list(text)
        with self._turn(writes=not dry_run) as context:
            requested = context.requested_job(
                self._job_or_default(job, data is not None), options | {"data": data}, is_fit=False
            )
            request, max_tokens = LabelRequest(name, prompt, columns, voter), getattr(llm, "max_tokens", max_tokens)
            labeller = Labeller(context, requested, request, budget, max_tokens, pilot)
            if dry_run:
                return labeller.quote(getattr(llm, "host", None))
            if batch:
                return labeller.write_requests(batch)
            result = labeller.ask(llm, agreement, regardless)
        self._listener.finished(result)
        labeller.report_early_stop()
        return result

    def update(
        self, data: Any = None, *, votes: Any = (), answers: Any = (), forget: Any = None, **reading: Any
    ) -> "Result":
        """Refit with the filled-in sheet and any changed input, as `dimly update` does, and return a `Result`.

        `data` is a file or a data frame of new rows to add, and `votes` are files of votes. `answers` are sheets that
        were saved elsewhere. `forget` is a file, data frame or list of ids, whose rows are erased from everything that
        dimly has stored.
        """
        from dimly.project.updating import update

        with self._turn() as context:
            return update(context, data, votes, answers, forget, reading)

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
        """Estimate a regression, shares by group or a leaderboard, as `dimly estimate` does, and return the table.

        If the folder's results are out of date, the model is refitted first.
        """
        from dimly.project.estimating import EstimateOptions, estimate

        between, sides = (
            pair if isinstance(pair, str | None) else ",".join(map(str, pair)) for pair in (between, sides)
        )
        (question := EstimateOptions(formula, family, cluster, width, by, between, scores, sides)).check()
        with self._turn_on_current_results() as context:
            return estimate(context, question)

    def compare(self, a: str | None = None, b: str | None = None, *, close: bool = False) -> Any:
        """Compare the accuracy of the voters `a` and `b`, as `dimly compare` does, and return a `Comparison`.

        Without names, return a table of the voters. Until the comparison is settled, or you `close` it, the sheet and
        the review page ask about rows where the two voters disagree.
        """
        from dimly.project import comparing
        from dimly.project.reading import check_has_table

        comparing.check_names(a, b, close)
        if a is not None and b is not None:
            with self._turn_on_current_results() as context:
                return comparing.compare(context, a, b)
        check_has_table(self.folder)
        if close:
            with self._turn() as context:
                comparing.close_comparison(context)
            self.run()
        return comparing.voter_list(self.inputs())

    def plan(self, budget: float, costs: Mapping[str, float] | None = None) -> Any:
        """Forecast the accuracy that a budget would gain, as `dimly plan` does, in a table like `Diagnosis.plan`'s.

        Language models whose price was recorded are options too, without an entry in `costs`. The forecast for checks
        assumes that their rows are chosen as the sheet and the review page choose them.
        """
        from dimly.project.planning import plan
        from dimly.project.reading import check_has_table

        check_has_table(self.folder)
        with self._turn() as context:
            return plan(context, budget, costs or {})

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
        """Find and name the classes of an unlabelled table, as `dimly cluster` does, and return a `Result`.

        `llm` is a `ChatModel`, or the name of a model at `endpoint`, that names each class from a few of its rows. The
        limits on requests and cost are as for `label`, and `dry_run` returns a quote of the maximum cost.
        """
        from dimly.jobs.options import job_from_options
        from dimly.labelling.budget import MAX_REQUESTS, Budget
        from dimly.labelling.chat import MAX_TOKENS, ChatModel
        from dimly.project.clustering import ClusterRun, NamingOptions

        max_tokens, naming = options.pop("max_tokens", MAX_TOKENS), None
        if isinstance(llm, str) and (endpoint is not None or not dry_run):
            llm = ChatModel(llm, endpoint or "", max_tokens=max_tokens)
        if isinstance(llm, str | ChatModel):
            budget = Budget(MAX_REQUESTS if max_requests is None else max_requests, max_cost, price)
            columns = [text] if isinstance(text := options.get("text") or [], str) else list(text)
            naming = NamingOptions(llm, budget, getattr(llm, "max_tokens", max_tokens), columns)
        elif dry_run or any(value is not None for value in (llm, endpoint, max_requests, max_cost, price)):
            raise DimlyError("An endpoint, a limit or a dry run needs a language model. Name it with --llm.")
        job = job_from_options(options | {"data": data})
        with self._turn(writes=not dry_run) as context:
            run = ClusterRun(context, job, n_clusters, balance, naming)
            return run.quote(naming) if dry_run and naming else run.publish()

    def inspect(self, data: File | None = None, job: "File | Job | None" = None, **options: Any) -> Any:
        """Read the inputs as `fit` would, warn of likely problems, and return a table of how each column is read."""
        from dimly.project.reading import inspect

        with self._turn(writes=False) as context:
            requested = context.requested_job(
                self._job_or_default(job, data is not None or _supplies_rows(options)), options | {"data": data}
            )
            return inspect(context, requested)

    def review(self, port: int = 0, browser: bool = True) -> "Result | None":
        """Serve the review page until the user finishes, and return the `Result` of the refit that follows.

        After Ctrl+C, return None.
        """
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
        """Refit the folder's job on the current files and record, and return a `Result`.

        With `warm_start`, the fit continues from the last one, which is quicker, and nothing is written.
        """
        from dimly.project.updating import run_job

        if warm_start:
            return self._warm_runs.run()
        with self._turn() as context:
            return run_job(context, context.require_job())

    # The review page reads and changes the folder through the next four methods (see `review.owner.ReviewedProject`).

    def inputs(self) -> "Inputs":
        """Return the inputs of the folder's job, cached until a file or the job changes."""
        return self._folder.inputs()

    def changing(self) -> AbstractContextManager[None]:
        """Return a context manager that holds the write lock on the job, the record and the results."""
        return self._folder.changing()

    def appending(self, inputs: "Inputs") -> "AbstractContextManager[Checks]":
        """Return a context manager that yields the record's `Checks`, and saves the events added to them."""
        return self._folder.appending(inputs)

    def change_job(self, edit: "Callable[[Job], Job]", gone: str | None = None) -> None:
        """Apply `edit` to the job file. Raise DimlyError if the new job is invalid or still has the class `gone`."""
        self._folder.change_job(edit, gone)

    @cached_property
    def _folder(self) -> "Folder":
        """The folder's files and locks."""
        from dimly.project.folder import Folder

        return Folder(self.folder)

    @cached_property
    def _warm_runs(self) -> "WarmRefitter":
        """The refitter that gives the review page its quick refits."""
        from dimly.project.running import WarmRefitter

        return WarmRefitter(self._folder)

    @contextmanager
    def _turn(self, writes: bool = True) -> "Iterator[CommandContext]":
        """Yield a `CommandContext` for one command. With `writes`, first wait for the command lock."""
        from dimly.project.command_context import CommandContext

        with self._folder.command_lock(self._listener.note) if writes else nullcontext():
            yield CommandContext(self._folder, self._listener)

    @contextmanager
    def _turn_on_current_results(self) -> "Iterator[CommandContext]":
        """Yield a `CommandContext` on a finished fit of one table, after refitting if the results are out of date."""
        from dimly.project.reading import check_has_table
        from dimly.project.updating import run_job

        with self._turn() as context:
            check_has_table(self.folder)
            if changes := self.status().changes:
                self._listener.note(f"Fitting again first, since {changes[0]}.")
                run_job(context, context.require_job(), quiet=True)
            yield context

    def _job_or_default(self, job: "File | Job | None", supplies_rows: bool) -> "File | Job | None":
        """Return `job`, or the folder's job file if the command gave neither a job nor any rows."""
        return self._folder.job_file if job is None and not supplies_rows and self._folder.job_file.is_file() else job


def _supplies_rows(options: dict[str, Any]) -> bool:
    """Return whether the options name a source that can supply the rows itself, such as an export of votes."""
    return any(options.get(name) for name in ("votes", "rules", "margins", "source"))
