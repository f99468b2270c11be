"""Fine-tuning beside frozen vectors, and its time beside Trainer's: `python -m benchmarks.tuning DATA [PART]`."""

import tempfile
import time

import numpy as np
import pandas as pd

import dimly
from benchmarks.common import markdown, read, run_parts
from dimly.estimators.predictions import predict_rows
from dimly.models.fine_tuning import DEFAULT_ENCODER, EPOCHS, fine_tune, load_pretrained

SMALL_SET, TIMED_ROWS = 4000, 2100
RULES, LABELS, VOTER = "rules", "every true label", "one language model"
TASKS = [
    *((f"rules_{name}", RULES) for name in ("youtube", "sms", "trec", "agnews", "imdb", "banking")),
    *((name, LABELS) for name in ("rules_trec", "text_banking77")),
    *((name, VOTER) for name in ("llm_requests", "llm_warming")),
]


def splits(folder, name):
    """Return pairs of training rows and test rows. A set without a split is tested on random thirds."""
    table = read(folder, name).sample(frac=1, random_state=0)
    if "split" in table:
        return [(table[table["split"] == "train"], table[table["split"] == "test"])]
    third = np.arange(len(table)) % 3
    # One third of a small set is too few to test on, so there each third has its turn.
    folds = range(3 if len(table) < SMALL_SET else 1)
    return [(table[third != fold], table[third == fold]) for fold in folds]


def accuracies(train, test, source):
    """Return the test accuracy of the frozen model, the delivered one and the export."""
    weak = train.filter(regex="^s_")
    y = train["truth"] if source == LABELS else dimly.rules(weak) if source == RULES else dimly.votes(weak)
    model = dimly.WeakClassifier(tune=True).fit(train[["text"]], y)
    rows = predict_rows(model, test[["text"]])
    alone = model.state_.tuned.transformer.logits([(text,) for text in test["text"].fillna("")])
    truth = test["truth"].to_numpy(str)
    scores = (rows.untuned, rows.probabilities, alone)
    return [np.mean(model.classes_[score.argmax(axis=1)] == truth) for score in scores]


def in_words(results):
    table = pd.DataFrame(results, ["frozen", "delivered", "export"]).T
    table["gain"] = table["delivered"] - table["frozen"]
    means = table.groupby(level=1, sort=False).mean().rename(index=lambda source: ("**Mean**", source))
    lines = [
        [*task, *map("{:.3f}".format, line[:3]), f"{line[3]:+.3f}"]
        for part in (table, means)
        for task, *line in part.itertuples()
    ]
    return markdown(["Set", "From", "`embed=True`", "`tune=True`", "The export alone", "Gain"], lines)


def tuning(folder):
    return in_words(
        {
            (name, source): np.mean([accuracies(*pair, source) for pair in splits(folder, name)], axis=0)
            for name, source in TASKS
        }
    )


def tuning_speed(folder):
    import transformers

    train = splits(folder, "rules_trec")[0][0].head(TIMED_ROWS)
    classes, labels = np.unique(train["truth"], return_inverse=True)
    texts = [(text,) for text in train["text"]]
    ours, theirs = (load_pretrained(DEFAULT_ENCODER, list(classes), texts, 0) for _ in range(2))
    start = time.perf_counter()
    fine_tune(ours, texts, np.eye(len(classes))[labels], 0)
    own, start = time.perf_counter() - start, time.perf_counter()
    rows = [tokens | {"label": int(label)} for tokens, label in zip(theirs.tokenise(texts), labels, strict=True)]
    with tempfile.TemporaryDirectory() as scratch:
        arguments = transformers.TrainingArguments(scratch, num_train_epochs=EPOCHS, report_to=[], disable_tqdm=True)
        transformers.Trainer(theirs.model, arguments, train_dataset=rows, processing_class=theirs.tokenizer).train()
    peer = time.perf_counter() - start
    return (
        f"{EPOCHS} epochs on {len(texts):,} questions of `trec`, on the device `{ours.model.device.type}`: dimly "
        f"{own:.0f} s, and `transformers.Trainer` with its defaults {peer:.0f} s, a ratio of {own / peer:.2f}."
    )


if __name__ == "__main__":
    run_parts(tuning, tuning_speed)
