"""From the flags of `dimly fit` to a job."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from dimly.errors import DimlyError, shown
from dimly.files.image_folder import is_image_folder
from dimly.jobs.folder_keys import with_folder_keys
from dimly.jobs.job import Job, ModelKeys
from dimly.jobs.job_file import job_of, read_job
from dimly.jobs.keys import ReadKeys, Toml
from dimly.jobs.sources import SOURCES

# Each of these flags sets one key in every source that takes it.
_SOURCE_FLAGS = {"answer": "label", "sample": "totals", "pair_error": "error"}
_SOURCE_FLAGS |= {key: key for key in ("missing", "noise_sd", "rest", "size", "positive", "prior")}
_SOURCE_FLAGS |= {key: key for key in ("sensitivity", "specificity", "dependence", "unknown", "confidence")}


def job_from(
    flags: dict[str, Any], job_file: Path | None = None, folders_are_classes: bool = False, out: Path | None = None
) -> Job:
    """The job file's keys with the flags' on top, and its sources with the flags' after them."""
    content = (Job() if job_file is None else read_job(job_file)).as_table()
    # A command may lack a flag that is repeated elsewhere.
    flags = defaultdict(list, _as_keys(flags))
    _check_answer_flags(flags)
    if str(flags.get("data")).lower().endswith(".toml"):
        raise DimlyError(f"{flags['data']} is a job file, and no table. Write --job {flags['data']}.")
    for key, keys in (("read", ReadKeys), ("model", ModelKeys)):
        content[key] = content.get(key, {}) | {name: flags[name] for name in keys.model_fields if _is_set(flags, name)}
    for key in (key for key in Job.model_fields if _is_set(flags, key) and key != "model"):
        if key in ("ignore", "keep", "by", "answers"):
            content[key] = list(dict.fromkeys([*content.get(key, ()), *flags[key]]))
        else:
            content[key] = content.get(key, {}) | flags[key] if isinstance(flags[key], dict) else flags[key]
    added = _sources(flags)
    _set_source_keys([*content["source"], *added], flags)
    content["source"] += [spec for spec in added if spec not in content["source"]]
    if is_image_folder(content.get("data")):
        _settle_image_folder(content, folders_are_classes)
    job = job_of(content, "the flags")
    return with_folder_keys(job, out) if out is not None and job_file is None else job


def _as_keys(flags: dict[str, Any]) -> Toml:
    """Each flag's value as the job file would write it."""
    keys: Toml = defaultdict(
        list, {name: list(value) if type(value) is tuple else value for name, value in flags.items()}
    )
    keys.update({name: number_or_word(keys[name]) for name in ("alpha", "dependence") if _is_set(keys, name)})
    keys.update({name: [one.strip() for one in keys[name].split(",")] for name in ("order", "classes") if keys[name]})
    return keys | {
        "accuracy": target_in(keys["accuracy"]) if keys["accuracy"] else None,
        "embed": keys["embed_model"] or keys["embed"],
        "images": keys["image"],
        "columns": {name: kind for kind in ("category", "text") for name in keys[kind]},
        "rename": dict(_pair(text, "--rename Cat=cat") for text in keys["rename"]),
        "where": dict(_pair(text, "--where office=Mayor", str.partition) for text in keys["where"]),
    }


def _is_set(flags: dict[str, Any], name: str) -> bool:
    return flags.get(name) not in (None, [], {})


def _takes(kind: str, key: str) -> bool:
    return key in SOURCES[kind].model_fields


def _settle_image_folder(content: Toml, folders_are_classes: bool) -> None:
    content.setdefault("id", ["file"])
    content["model"].setdefault("images", ["image"])
    if not folders_are_classes:
        content.setdefault("ignore", []).append("folder")
    elif all(spec.get("column") != "folder" for spec in content["source"]):
        content["source"].append({"kind": "labels", "column": "folder"})


def _check_answer_flags(flags: dict[str, Any]) -> None:
    if (name := flags.get("answer")) and Path(name).is_file():
        raise DimlyError(f"--answer picks an export's question. For a file of answers, write --answers {name}.")
    for name in flags["answers"]:
        if not (Path(name).exists() or Path(name).suffix):
            raise DimlyError(
                f"--answers takes a file, such as to_label.csv, and there is no {shown(name)}. To pick an export's "
                f"question, write --answer {name}."
            )


def _sources(flags: dict[str, Any]) -> list[Toml]:
    sources: list[Toml] = [{"kind": "labels", "column": name} for name in flags["label"]]
    if flags["chance"] and len(sources) != 1:
        raise DimlyError("--chance goes with one --label COL, whose rows had those chances of being checked.")
    sources = [spec | {"chance": flags["chance"]} if flags["chance"] else spec for spec in sources]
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
        tallies = [spec for spec in sources if _takes(spec["kind"], "total")]
        if not tallies:
            raise DimlyError("--group goes with --presence COL, --counts FILE or --proportions FILE. Add one.")
        for spec in tallies:
            spec["group"] = list(groups)
    return sources + [{"kind": "balance", "shares": shares_in(text)} for text in flags["balance"]]


def _set_source_keys(sources: list[Toml], flags: dict[str, Any]) -> None:
    for flag, key in ((flag, key) for flag, key in _SOURCE_FLAGS.items() if _is_set(flags, flag)):
        if not (targets := [spec for spec in sources if _takes(spec["kind"], key)]):
            kinds = ", ".join(kind for kind in SOURCES if _takes(kind, key))
            fix = "For a file of answers, write --answers." if flag == "answer" else "Remove it."
            raise DimlyError(f"--{flag.replace('_', '-')} applies to {kinds}, and there are none. {fix}")
        for spec in targets:
            spec[key] = flags[flag]
    for spec in sources if flags["classes"] else ():
        # An `allowed` source's classes are its sets' axes.
        if not _takes(spec["kind"], "sets"):
            spec.pop("classes", None)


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


def _bounds_in(text: str) -> list[float]:
    return [float(part.strip().removesuffix("%")) / (100 if "%" in text else 1) for part in text.split(":")]


def target_in(text: str, flag: str = "--accuracy", may_be_all: bool = False) -> float:
    try:
        (share,) = _bounds_in(text)
    except ValueError:
        share = 0
    if not (0 < share < 1 or (may_be_all and share == 1)):
        limit = "up to" if may_be_all else "below"
        raise DimlyError(f"{flag} {text} is no share above 0 and {limit} 1. Write it as 0.95 or 95%.")
    return share


def price_in(text: str) -> tuple[float, float]:
    try:
        read, written = (float(part.strip(" $€£")) for part in text.split(","))
    except ValueError:
        raise DimlyError(
            f"--price {text} is not two prices, of a million tokens in and out. Write it as 0.15,0.6."
        ) from None
    return read, written


def share_in(text: str) -> Any:
    """`0.3`, `30%`, or the bounds `0.2:0.4`."""
    try:
        bounds = _bounds_in(text)
    except ValueError as error:
        raise DimlyError(f"--balance: {shown(text)} is not a share. Write 0.3, 30%, or the bounds 0.2:0.4.") from error
    return bounds[0] if len(bounds) == 1 else bounds


def shares_in(text: str) -> Toml:
    pairs = [_pair(part, "--balance a=0.3,b=0.7") for part in text.split(",")]
    if len(dict(pairs)) < len(pairs):
        raise DimlyError(f"--balance {text} names a class twice. Give each one share.")
    return {label: share_in(share) for label, share in pairs}
