"""`dimly review`: serve the page until the user finishes or stops."""

import webbrowser
from contextlib import closing
from pathlib import Path

from dimly.cli import runs
from dimly.cli.printing import collected_warnings, say, say_warnings, working
from dimly.jobs.job_file import read_job
from dimly.review.server import serving
from dimly.review.session import ReviewSession


def review(folder: Path, port: int, opens_browser: bool) -> None:
    with working("Reading"), collected_warnings() as warnings:
        session = ReviewSession(folder)
    say_warnings(warnings)
    with closing(session), collected_warnings(), serving(session, port) as address:
        say(f"Review at {address}", "bold")
        say(f"Each answer is saved in {folder} at once. Finish on the page to refit, or stop with Ctrl+C.")
        if opens_browser:
            webbrowser.open(address)
        try:
            session.wait_and_finish(lambda: runs.fit(read_job(folder / "job.toml"), folder, folder / "job.toml"))
        except KeyboardInterrupt:
            say(f"\nStopped. The answers are kept, and the next fit or review of {folder} takes them in.")
