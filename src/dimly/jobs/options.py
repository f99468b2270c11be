"""Build a job from the options of a fit, which are the command line's flags or the keywords of `Project.fit`."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from dimly.errors import DimlyError, did_you_mean, shell_join, short_repr
from dimly.files.image_folder import is_image_folder
from dimly.jobs.job import Job, ModelKeys
from dimly.jobs.job_file import parse_job
from dimly.jobs.keys import ReadKeys, Toml
from dimly.jobs.sources import SOURCES

# Each of these flags sets one key in every source that takes it.
_SOURCE_FLAGS = {"answer": "label", "sample": "totals", "pair_error": "error"}
_SOURCE_FLAGS |= {key: key for key in ("missing", "noise_sd", "rest", "size", "positive", "prior")}
_SOURCE_FLAGS |= {key: key for key in ("sensitivity", "specificity", "dependence", "unknown", "confidence")}
# Flags that add a source of the same name, from a file or from a column.
_FILE_SOURCES = ("votes", "rules", "keywords", "proportions", "counts", "pairs")
_COLUMN_SOURCES = ("candidates", "excluded", "positives")
# Options that may be given several times.
_REPEATED = {*_FILE_SOURCES, *_COLUMN_SOURCES, "label", "picked_label", "noisy_label", "vote", "rule", "confidence"}
_REPEATED |= {"describe", "presence", "group", "balance", "category", "text", "image", "answers", "rename", "where"}
_REPEATED |= {"id", "ignore", "keep", "by", "source"}
# The names of all valid options.
OPTIONS = {*_REPEATED, *_SOURCE_FLAGS, "chance", "embed_model"}
OPTIONS |= {*Job.model_fields, *ModelKeys.model_fields, *ReadKeys.model_fields} - {"read"}


def job_from_options(flags: dict[str, Any], base: Job | None = None, folders_are_classes: bool = False) -> Job:
    """Return the `base` job with the options applied on top.

    Sources that the options name come after the base job's, and are skipped if it has them already. With
    `folders_are_classes`, the subfolders of an image folder give the labels.
    """
    content = (base or Job()).as_table()
    # Not every command has every flag, so a missing one reads as an empty list.
    flags = defaultdict(list, _as_keys(flags))
    _check_answer_flags(flags)
    if str(flags.get("data")).lower().endswith(".toml"):
        raise DimlyError(f"{flags['data']} is a job file, not a table. Write --job {shell_join(flags['data'])}.")
    for key, keys in (("read", ReadKeys), ("model", ModelKeys)):
        content[key] = content.get(key, {}) | {name: flags[name] for name in keys.model_fields if _is_set(flags, name)}
    for key in (key for key in Job.model_fields if _is_set(flags, key) and key not in ("model", "source")):
        if key in ("ignore", "keep", "by", "answers"):
            content[key] = list(dict.fromkeys([*content.get(key, ()), *flags[key]]))
        else:
            content[key] = content.get(key, {}) | flags[key] if isinstance(flags[key], dict) else flags[key]
    added = [*_source_tables(flags), *map(dict, flags["source"])]
    _set_source_keys([*content["source"], *added], flags)
    known = list(map(_with_absolute_path, content["source"]))
    content["source"] += [spec for spec in added if _with_absolute_path(spec) not in known]
    if is_image_folder(content.get("data")):
        _set_image_folder_defaults(content, folders_are_classes)
    return parse_job(content, "the flags")


def _with_absolute_path(source: Toml) -> Toml:
    """Return a source's keys with its file as a canonical absolute path, so that sources can be compared."""
    return source | {"file": os.path.realpath(source["file"])} if source.get("file") else source


def _as_keys(flags: dict[str, Any]) -> Toml:
    """Convert the options to the values that a job file would have, and raise DimlyError for an unknown option.

    A value may be a flag's text or a Python object.
    """
    if unknown := [name for name in flags if name not in OPTIONS]:
        raise DimlyError(f"The option {short_repr(unknown[0])} is unknown. {did_you_mean(unknown[0], sorted(OPTIONS))}")
    keys: Toml = defaultdict(
        list, {name: _normalise_value(name, value) for name, value in flags.items() if value is not None}
    )
    for name, value in list(keys.items()):
        if isinstance(value, str) and name in ("alpha", "dependence"):
            keys[name] = number_or_word(value)
        elif isinstance(value, str) and name in ("order", "classes"):
            keys[name] = [label.strip() for label in value.split(",")] if value else []
    return keys | {
        "accuracy": parse_target(str(keys["accuracy"])) if keys["accuracy"] else None,
        "embed": keys["embed_model"] or keys["embed"],
        "images": keys["image"] or keys["images"],
        "columns": dict(keys["columns"]) | {name: kind for kind in ("category", "text") for name in keys[kind]},
        "rename": _parse_mapping(keys["rename"], "--rename Cat=cat", str.rpartition),
        "where": _parse_mapping(keys["where"], "--where office=Mayor", str.partition),
    }


def _normalise_value(name: str, value: Any) -> Any:
    """Convert an option's paths to text and its tuple to a list. A repeatable option's single value becomes a list."""
    if hasattr(value, "to_numpy"):
        raise DimlyError(f"{name} is a {type(value).__name__}, but a project reads files. Save it, and give its path.")
    if isinstance(value, list | tuple):
        return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in value]
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    return [value] if name in _REPEATED else value


def _parse_mapping(items: list[Any], example: str, split: Any) -> Toml:
    """Merge dictionaries, and texts such as `a=b`, into one dictionary."""
    parts = (item.items() if isinstance(item, dict) else [_parse_pair(item, example, split)] for item in items)
    return {key: value for pairs in parts for key, value in pairs}


def _is_set(flags: dict[str, Any], name: str) -> bool:
    """Return whether the flag was given a value."""
    return flags.get(name) not in (None, [], {})


def _kind_has_key(kind: str, key: str) -> bool:
    """Return whether this kind of source has this job key."""
    return key in SOURCES[kind].model_fields


def _set_image_folder_defaults(content: Toml, folders_are_classes: bool) -> None:
    """Set a job's defaults for an image folder, whose `folder` column is either the label or ignored."""
    content.setdefault("id", ["file"])
    content["model"].setdefault("images", ["image"])
    if any(spec.get("column") == "folder" for spec in content["source"]):
        return
    if folders_are_classes:
        content["source"].append({"kind": "labels", "column": "folder"})
    elif "folder" not in content.setdefault("ignore", []):
        content["ignore"].append("folder")


def _check_answer_flags(flags: dict[str, Any]) -> None:
    """Raise DimlyError if `--answer` (an export's question) and `--answers` (a file) seem to be mixed up."""
    if (name := flags.get("answer")) and Path(name).is_file():
        raise DimlyError(
            f"--answer picks an export's question. For a file of answers, write --answers {shell_join(name)}."
        )
    for name in flags["answers"]:
        if not (Path(name).exists() or Path(name).suffix):
            raise DimlyError(
                f"--answers takes a file, such as to_label.csv, and there is no {short_repr(name)}. To pick an "
                f"export's question, write --answer {name}."
            )


def _source_tables(flags: dict[str, Any]) -> list[Toml]:
    """Return a `[[source]]` table for each column or file that the options name as evidence."""
    sources: list[Toml] = [{"kind": "labels", "column": name} for name in flags["label"]]
    if flags["chance"] and len(sources) != 1:
        raise DimlyError("--chance goes with one --label COL, and gives each row's probability of being checked.")
    sources = [spec | {"chance": flags["chance"]} if flags["chance"] else spec for spec in sources]
    sources += [{"kind": "labels", "column": name, "representative": False} for name in flags["picked_label"]]
    sources += [{"kind": "labels", "column": name, "noise": "estimate"} for name in flags["noisy_label"]]
    sources += [{"kind": kind, "column": name} for kind in _COLUMN_SOURCES for name in flags[kind]]
    sources += [{"kind": kind, "file": name} for kind in _FILE_SOURCES for name in flags[kind]]
    sources += [{"kind": f"{flag}s", "columns": list(flags[flag])} for flag in ("vote", "rule") if flags[flag]]
    sources += [
        {"kind": "descriptions", "sentences" if isinstance(description, dict) else "file": description}
        for description in flags["describe"]
    ]
    results, groups = flags["presence"], flags["group"]
    if len(groups) > len(results) > 1 or (results and not groups and not flags.get("size")):
        raise DimlyError("Give each --presence COL a --group COL; or --size COL, where each row is a whole pool.")
    for i, name in enumerate(results):
        # One result may have a key of several columns. A result past the last --group is a test of single rows.
        key = list(groups) if len(results) == 1 else list(groups[i : i + 1])
        sources.append({"kind": "presence", "column": name} | ({"group": key} if key else {}))
    if groups and not results:
        tallies = [spec for spec in sources if _kind_has_key(spec["kind"], "total")]
        if not tallies:
            raise DimlyError("--group goes with --presence COL, --counts FILE or --proportions FILE. Add one.")
        for spec in tallies:
            spec["group"] = list(groups)
    balances = (balance if isinstance(balance, dict) else parse_class_shares(balance) for balance in flags["balance"])
    return sources + [{"kind": "balance", "shares": shares} for shares in balances]


def _set_source_keys(sources: list[Toml], flags: dict[str, Any]) -> None:
    """Copy flags such as `--missing` into every source that takes them, in place.

    Raise DimlyError if no source takes a flag. `--classes` replaces the sources' own lists of classes.
    """
    for flag, key in ((flag, key) for flag, key in _SOURCE_FLAGS.items() if _is_set(flags, flag)):
        if not (targets := [spec for spec in sources if _kind_has_key(spec["kind"], key)]):
            kinds = ", ".join(kind for kind in SOURCES if _kind_has_key(kind, key))
            fix = "For a file of answers, write --answers." if flag == "answer" else "Remove it."
            raise DimlyError(f"--{flag.replace('_', '-')} applies to {kinds}, and there are none. {fix}")
        for spec in targets:
            spec[key] = flags[flag]
    for spec in sources if flags["classes"] else ():
        # An `allowed` source keeps its classes, because they give the order of its sets' coordinates.
        if not _kind_has_key(spec["kind"], "sets"):
            spec.pop("classes", None)


def _parse_pair(text: str, example: str, split: Any = str.rpartition) -> tuple[str, str]:
    """Split `name=value` into its two parts, or raise DimlyError that shows `example`."""
    # The default splits at the last "=", because a class such as "<=50K" contains one.
    key, equals, value = split(text, "=")
    if not (key.strip() and equals):
        raise DimlyError(f"{short_repr(text)} is not a name and a value. Write it as in {example}.")
    return key.strip(), value.strip()


def number_or_word(text: str) -> float | str:
    """Return a text as a float if it is a number, and otherwise unchanged."""
    try:
        return float(text)
    except ValueError:
        return text


def _parse_bounds(text: str) -> list[float]:
    """Parse numbers or percentages that are separated by colons, such as `20%:40%`."""
    return [float(part.strip().removesuffix("%")) / (100 if "%" in text else 1) for part in text.split(":")]


def parse_target(text: str, flag: str = "--accuracy", may_be_all: bool = False) -> float:
    """Parse a target such as `0.95` or `95%`, which must lie strictly between 0 and 1.

    With `may_be_all`, 1 is allowed too. `flag` is named in the error.
    """
    try:
        (share,) = _parse_bounds(text)
    except ValueError:
        share = 0
    if not (0 < share < 1 or (may_be_all and share == 1)):
        limit = "at most" if may_be_all else "below"
        raise DimlyError(f"{flag} {text} must be a number above 0 and {limit} 1. Write it as 0.95 or 95%.")
    return share


def parse_price(text: str) -> tuple[float, float]:
    """Parse `--price IN,OUT` into the prices of a million input tokens and of a million output tokens."""
    try:
        input_price, output_price = (float(part.strip(" $€£")) for part in text.split(","))
    except ValueError:
        raise DimlyError(
            f"--price {text} is not two prices, of a million tokens in and out. Write it as 0.15,0.6."
        ) from None
    return input_price, output_price


def parse_amount(text: str) -> Any:
    """Parse an amount of money. Text that is not a number is returned as text, for the caller to reject."""
    return number_or_word(text.strip(" $€£"))


def parse_costs(texts: tuple[str, ...]) -> Toml:
    """Parse texts of the form `NAME=PRICE` into a dictionary of prices."""
    pairs = [_parse_pair(text, "--cost check=0.5") for text in texts]
    if len(dict(pairs)) < len(pairs):
        raise DimlyError("--cost names an option twice. Give each one price.")
    return {name: parse_amount(price) for name, price in pairs}


def parse_share(text: str) -> Any:
    """Parse a share such as `0.3` or `30%` into a number, or bounds such as `0.2:0.4` into a list."""
    try:
        bounds = _parse_bounds(text)
    except ValueError as error:
        raise DimlyError(
            f"--balance: {short_repr(text)} is not a share. Write 0.3, 30%, or the bounds 0.2:0.4."
        ) from error
    return bounds[0] if len(bounds) == 1 else bounds


def parse_balance(text: str | None, n_clusters: int | None) -> Any:
    """Parse the `--balance` of a clustering.

    The text is "auto", "uniform", one share or pair of bounds for all clusters, or a comma-separated one for each.
    """
    if text in (None, "auto", "uniform"):
        return text or "auto"
    shares = [parse_share(part) for part in str(text).split(",")]
    return shares * (n_clusters or 1) if len(shares) == 1 else shares


def parse_class_shares(text: str) -> Toml:
    """Parse a text such as `a=0.3,b=0.7` into each class's share, or its bounds."""
    pairs = [_parse_pair(part, "--balance a=0.3,b=0.7") for part in text.split(",")]
    if len(dict(pairs)) < len(pairs):
        raise DimlyError(f"--balance {text} names a class twice. Give each one share.")
    return {label: parse_share(share) for label, share in pairs}
