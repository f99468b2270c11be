"""From the flags of `dimly fit` to a job."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from dimly.errors import DimlyError, shown
from dimly.jobs.job import Job
from dimly.jobs.schema import SOURCES, Spec, takes

READ_FLAGS = ("encoding", "separator", "decimal", "dates", "header", "sheet", "totals_row")
# Each of these flags sets one key in every source that takes it.
_SOURCE_FLAGS = {"answer": "label", "sample": "totals", "pair_error": "error"}
_SOURCE_FLAGS |= {key: key for key in ("missing", "noise_sd", "rest", "size", "positive", "prior")}
_SOURCE_FLAGS |= {key: key for key in ("sensitivity", "specificity", "dependence", "unknown", "confidence")}


def with_flags(job: Job, flags: dict[str, Any]) -> Job:
    """The job with the flags' settings on top of its own, and their sources after its own."""
    # A command may lack a flag that is repeated elsewhere.
    flags = defaultdict(tuple, flags | {"confidence": list(flags.get("confidence", ())) or None})
    for key in ("data", "margins", "seed", "diagnose", "skip_unmatched"):
        if flags.get(key) is not None:
            setattr(job, key, flags[key])
    job.id = list(flags["id"]) or job.id
    job.ignore += flags["ignore"]
    job.by += flags["by"]
    job.answers += flags["answers"]
    _check_answer_flags(flags)
    job.read |= {key: flags[key] for key in READ_FLAGS if flags.get(key) is not None}
    job.model |= {key: number_or_word(flags[key]) for key in ("model", "alpha") if flags.get(key) is not None}
    job.model |= {
        key: value
        for key, value in (("embed", flags["embed_model"] or flags["embed"]), ("images", list(flags["image"])))
        if value
    }
    job.model |= {key: flags[key] for key in ("effort", "multi_label", "empty") if flags.get(key) is not None}
    job.model |= {"order": [label.strip() for label in flags["order"].split(",")]} if flags["order"] else {}
    job.columns |= {name: kind for kind in ("category", "text") for name in flags[kind]}
    job.rename |= dict(_pair(text, "--rename Cat=cat") for text in flags["rename"])
    job.where |= dict(_pair(text, "--where office=Mayor", str.partition) for text in flags["where"])
    job.source += _sources(flags)
    _set_source_keys(job.source, flags)
    return job


def _check_answer_flags(flags: dict[str, Any]) -> None:
    if (name := flags.get("answer")) and Path(name).is_file():
        raise DimlyError(f"--answer picks an export's question. For a file of answers, write --answers {name}.")
    for name in flags["answers"]:
        if not (Path(name).exists() or Path(name).suffix):
            raise DimlyError(
                f"--answers takes a file, such as to_label.csv, and there is no {shown(name)}. To pick an export's "
                f"question, write --answer {name}."
            )


def _sources(flags: dict[str, Any]) -> list[Spec]:
    sources: list[Spec] = [{"kind": "labels", "column": name} for name in flags["label"]]
    sources += [{"kind": "labels", "column": name, "representative": False} for name in flags["picked_label"]]
    sources += [{"kind": "labels", "column": name, "noise": "estimate"} for name in flags["noisy_label"]]
    sources += [
        {"kind": kind, "column": name} for kind in ("candidates", "excluded", "positives") for name in flags[kind]
    ]
    sources += [
        {"kind": kind, "file": name}
        for kind in ("votes", "rules", "keywords", "proportions", "counts", "pairs")
        for name in flags[kind]
    ]
    sources += [{"kind": f"{flag}s", "columns": list(flags[flag])} for flag in ("vote", "rule") if flags[flag]]
    sources += [{"kind": "descriptions", "file": name} for name in flags["describe"]]
    results, groups = flags["presence"], flags["group"]
    if len(groups) > len(results) > 1 or (results and not groups and not flags.get("size")):
        raise DimlyError("Give each --presence COL a --group COL; or --size COL, where each row is a whole pool.")
    for i, name in enumerate(results):
        # One result may have a key of several columns. A result past the last --group is a test of single rows.
        key = list(groups) if len(results) == 1 else list(groups[i : i + 1])
        sources.append({"kind": "presence", "column": name} | ({"group": key} if key else {}))
    if groups and not results:
        tallies = [spec for spec in sources if takes(spec, "total")]
        if not tallies:
            raise DimlyError("--group goes with --presence COL, --counts FILE or --proportions FILE. Add one.")
        for spec in tallies:
            spec["group"] = list(groups)
    return sources + [{"kind": "balance", "shares": shares_in(text)} for text in flags["balance"]]


def _set_source_keys(sources: list[Spec], flags: dict[str, Any]) -> None:
    for flag, key in _SOURCE_FLAGS.items():
        kinds = [kind for kind in SOURCES if takes({"kind": kind}, key)]
        targets = [spec for spec in sources if takes(spec, key)]
        if flags.get(flag) is not None and not targets:
            fix = "For a file of answers, write --answers." if flag == "answer" else "Remove it."
            raise DimlyError(f"--{flag.replace('_', '-')} applies to {', '.join(kinds)}, and there are none. {fix}")
        for spec in targets if flags.get(flag) is not None else ():
            spec[key] = number_or_word(flags[flag]) if flag == "dependence" else flags[flag]
    for spec in sources if flags["classes"] else ():
        spec["classes"] = [label.strip() for label in flags["classes"].split(",")]


def _pair(text: str, example: str, split: Any = str.rpartition) -> tuple[str, str]:
    # A class such as "<=50K" holds an equals sign of its own.
    key, equals, value = split(text, "=")
    if not (key.strip() and equals):
        raise DimlyError(f"{shown(text)} is not a name and a value. Write it as in {example}.")
    return key.strip(), value.strip()


def number_or_word(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def share_in(text: str) -> Any:
    """`0.3`, `30%`, or the bounds `0.2:0.4`."""
    try:
        bounds = [float(part.strip().removesuffix("%")) / (100 if "%" in text else 1) for part in text.split(":")]
    except ValueError as error:
        raise DimlyError(f"--balance: {shown(text)} is not a share. Write 0.3, 30%, or the bounds 0.2:0.4.") from error
    return bounds[0] if len(bounds) == 1 else bounds


def shares_in(text: str) -> Spec:
    pairs = [_pair(part, "--balance a=0.3,b=0.7") for part in text.split(",")]
    if len(dict(pairs)) < len(pairs):
        raise DimlyError(f"--balance {text} names a class twice. Give each one share.")
    return {label: share_in(share) for label, share in pairs}
