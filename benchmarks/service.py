"""`dimly serve` beside the bare `predict_proba`, in one run: `python -m benchmarks.service DATA [REQUESTS]`."""

import http.client
import io
import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, contextmanager, redirect_stdout
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

import dimly
from benchmarks.common import markdown, publish, read
from dimly.cli.main import main

N_TIMED, N_CLIENTS = 1600, 8


@contextmanager
def served(model):
    command = [sys.executable, "-u", "-m", "dimly", "serve", model, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield int(re.search(r"127.0.0.1:(\d+)", server.stdout.readline())[1]), psutil.Process(server.pid)
        finally:
            server.terminate()


def client(port):
    connection = http.client.HTTPConnection("127.0.0.1", port)

    def ask(body):
        connection.request("POST", "/predict", body)
        assert json.loads(connection.getresponse().read())["predictions"]

    return ask


def milliseconds(function, item):
    start = time.perf_counter()
    function(item)
    return 1000 * (time.perf_counter() - start)


def measured(table, n_requests):
    table = table.sample(frac=1, random_state=0).drop(columns="split", errors="ignore")[:8000]
    table[:4000].to_parquet("rows.parquet")
    with redirect_stdout(io.StringIO()):
        main(["fit", "rows.parquet", "--label", "truth", "--out", "out"])
    model, X = dimly.load("out/model.dimly"), table[4000:].drop(columns="truth")
    bodies = [json.dumps({"rows": [row]}).encode() for row in json.loads(X.to_json(orient="records"))]
    with served("out/model.dimly") as (port, process):
        ask = client(port)
        # In turns, so that both meet the same machine.
        times = [
            (milliseconds(model.predict_proba, X[i : i + 1]), milliseconds(ask, bodies[i])) for i in range(N_TIMED)
        ]

        def crowd(count):
            """The seconds that so many requests take."""
            with ThreadPoolExecutor(N_CLIENTS) as pool:
                start, own = time.perf_counter(), list(islice(cycle(bodies), count // N_CLIENTS))
                list(pool.map(lambda _: list(map(client(port), own)), range(N_CLIENTS)))
            return time.perf_counter() - start

        rate, before = N_TIMED / crowd(N_TIMED), process.memory_info().rss
        print(np.median(times, axis=0), rate, flush=True)
        crowd(n_requests)
        memory = f"{before / 1e6:.0f}, and {process.memory_info().rss / 1e6:.0f} after {n_requests:,} more"
    bare, whole = (f"{np.median(one):.1f}, {np.quantile(one, 0.99):.1f}" for one in np.transpose(times))
    ratio = rate * np.mean(times, axis=0)[0] / 1000
    return [bare, whole, f"{rate:.0f} ({ratio:.2f})", memory]


if __name__ == "__main__":
    folder, n_requests = Path(sys.argv[1]).resolve(), int((sys.argv[2:] or [100_000])[0])
    lines = []
    for name, columns, count in (("adult", ".", n_requests // 100), ("text_banking77", "^(text|truth)$", n_requests)):
        with TemporaryDirectory() as own, chdir(own):
            lines.append([f"`{name}`", *measured(read(folder, name).filter(regex=columns), count)])
    header = ["Model", "`predict_proba`, ms", "The service, ms", "Rows a second (times the bare rate)", "MB"]
    print(text := markdown(header, lines))
    publish("service", text)
