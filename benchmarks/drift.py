"""How often `dimly.drift` fires, rightly and wrongly: `python -m benchmarks.drift DATA [SPLITS]`."""

import sys
import warnings

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import normalize, scale

import dimly
from benchmarks.common import markdown, publish, read
from dimly.monitoring.drift import detect_drift

TEXTS = [f"rules_{name}" for name in ("youtube", "sms", "trec", "agnews", "imdb")] + ["text_banking77", "llm_requests"]
TABLES = ["adult", "rules_spambase", "ssl_USPS"]
N_DRAWS, MOST_FITTED = 20, 2000


def split(table, seed):
    """Half of the rows, or 300, fit a model: on their rules where they have any, or else on their labels."""
    table = table.sample(frac=1, random_state=seed).reset_index(drop=True)
    X = table[["text"]] if "text" in table else table.filter(regex="^(?!truth$|split$|s_|p_)")
    n = 300 if seed % 2 else min(len(table) // 2, MOST_FITTED)
    rules = table.filter(regex="^s_")[:n]
    y = dimly.rules(rules) if rules.shape[1] > 3 else table["truth"][:n]
    return dimly.WeakClassifier(effort="quick", random_state=seed).fit(X[:n], y), X[n:]


def runs(tables, name, seed):
    (model, rest), rng = split(tables[name], seed), np.random.default_rng(seed)
    state, rest = model.state_, rest[:5000]
    seen = state.sampled_drift_input(rest)
    yield "All the other rows, up to 5,000", detect_drift(state.reference, seen)
    for size in (100, 500) * N_DRAWS:
        yield f"{size} of them", detect_drift(state.reference, seen.take(rng.permutation(len(rest))[:size]))
    for other in (one for one in TEXTS if one != name and name in TEXTS):
        for share in (0.2, 0.2, 0.05):
            count = round(500 * share)
            parts = rest.sample(500 - count, random_state=rng), tables[other][["text"]].sample(count, random_state=rng)
            yield f"500 texts, {share:.0%} from another set", dimly.drift(model, pd.concat(parts))
    vectors = vectors_of(rest)
    for longest in (10, 25, 25, 25):
        bursts = in_bursts(vectors, np.arange(len(rest)), longest, rng)
        rows = np.concatenate([rng.permutation(bursts[i]) for i in rng.permutation(len(bursts))])[:500]
        yield "500 of them in bursts of up to 10 or 25 similar rows", dimly.drift(model, rest.iloc[rows])


def vectors_of(table):
    if "text" in table:
        words = TfidfVectorizer(stop_words="english").fit_transform(table["text"])
        return normalize(TruncatedSVD(50, random_state=0).fit_transform(words))
    return scale(pd.get_dummies(table, dtype=float).fillna(0))


def in_bursts(vectors, rows, longest, rng):
    """Part the rows into simulated bursts of similar ones. Each row is in one, so the population stays the same."""
    if len(rows) <= longest:
        return [rows]
    centres = KMeans(2, n_init=1, random_state=rng.integers(1000)).fit(vectors[rows]).cluster_centers_
    ordered = rows[np.argsort(vectors[rows] @ (centres[0] - centres[1]))]
    halves = np.split(ordered, [longest * max(round(len(rows) / longest / 2), 1)])
    return [burst for half in halves for burst in in_bursts(vectors, half, longest, rng)]


def simulated(seed):
    """Two of six numbers are correlated at .9, and the class follows their sum."""
    rng = np.random.default_rng(seed)

    def rows(n_rows, burst=1):
        number = (np.arange(n_rows) + rng.integers(burst)) // burst
        X = 0.95 * rng.normal(size=(n_rows, 6))[number] + 0.31 * rng.normal(size=(n_rows, 6))
        X[:, 1] = 0.9 * X[:, 0] + 0.44 * X[:, 1]
        return X

    plain, bursty = (
        dimly.WeakClassifier(effort="quick").fit(X, X[:, 0] + X[:, 1] > 0) for X in (rows(1000), rows(1000, 25))
    )
    for _ in range(N_DRAWS):
        shuffled = rows(500)
        rng.shuffle(shuffled[:, 1])
        yield "500 simulated rows, one of two correlated columns shuffled", dimly.drift(plain, shuffled)
        yield "500 simulated rows in bursts of 25, like the old ones", dimly.drift(bursty, rows(500, 25))
        moved = rows(500, 25) + 2 * np.eye(6)[2]
        yield "The same, with a column two standard deviations higher", dimly.drift(bursty, moved)


def large(tables, seed):
    """No set has 100,000 rows to spare, so these are drawn from half of `adult`, with replacement."""
    model, rest = split(tables["adult"], 2 * seed)
    return dimly.drift(model, rest.sample(100_000, replace=True, random_state=seed))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    tables, lines = {name: read(sys.argv[1], name) for name in TEXTS + TABLES}, []
    for seed in range(int((sys.argv[2:] or [6])[0])):
        lines.append(("100,000 of them", "adult", large(tables, seed).shifted))
        lines += [(title, "simulated", found.shifted) for title, found in simulated(seed)]
        for name in tables:
            for title, found in runs(tables, name, seed):
                lines.append((title, name, found.shifted))
                if found.shifted == ("another set" not in title) and "5%" not in title:
                    print(name, seed, title, found, flush=True)
    table = pd.DataFrame(lines, columns=["rows", "set", "shifted"]).groupby("rows")["shifted"].agg(["size", "sum"])
    rates = [[title, f"{size:,}", f"{count:,} ({count / size:.1%})"] for title, (size, count) in table.iterrows()]
    print(text := markdown(["New rows", "Runs", "Called shifted"], rates))
    publish("drift", text)
