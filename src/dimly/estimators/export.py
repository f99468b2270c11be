"""Writing a tuned model as an ordinary Hugging Face folder, with its card."""

import json
from pathlib import Path
from textwrap import indent

from dimly.archive import replacing
from dimly.errors import DimlyError, worded
from dimly.fitting.state import FitState
from dimly.fitting.tuned import Tuned

CARD = "README.md"
_HEADER = "---\nlibrary_name: transformers\npipeline_tag: text-classification\ntags:\n- dimly\n---\n"


def is_export(folder: Path) -> bool:
    """Return whether dimly has written this folder, and may replace it."""
    return (folder / CARD).is_file() and (folder / CARD).read_bytes().startswith(_HEADER.encode())


def check_free_for_export(folder: Path) -> None:
    """Refuse a place that holds anything but an earlier export."""
    if folder.exists() and not (folder.is_dir() and (is_export(folder) or not any(folder.iterdir()))):
        raise DimlyError(f"{folder} holds something other than an export of dimly's. Move it, or choose another place.")


def export(state: FitState, folder: Path) -> None:
    """Write the transformer's files and its card."""
    if (tuned := state.tuned) is None:
        raise DimlyError(f"Only a tuned model can be exported. Fit with {worded('tune=True', '--tune')}.")
    check_free_for_export(folder)
    for name, content in {CARD: _card(state, tuned).encode(errors="replace"), **tuned.transformer.files}.items():
        with replacing(folder / name) as temporary:
            folder.mkdir(parents=True, exist_ok=True)
            temporary.write_bytes(bytes(content))


def _card(state: FitState, tuned: Tuned) -> str:
    is_pair = state.encoder.kinds.count("text") == 2
    example = '{"text": "the first text", "text_pair": "the second"}' if is_pair else '"a text"'
    names = state.encoder.names or range(state.encoder.n_columns)
    columns = [name for name, kind in zip(names, state.encoder.kinds, strict=True) if kind == "text"]
    # In a block of code, no name can turn into a link or a tag.
    facts = {"encoder": tuned.base, "columns": columns, "classes": list(map(str, state.classes))}
    accuracy = "Its accuracy is unknown, since too few random rows had exact labels."
    if tuned.accuracy:
        value, lower, upper, count = tuned.accuracy
        accuracy = (
            f"This model alone is {value:.1%} right, with a 95% interval from {lower:.1%} to {upper:.1%}. That is from "
            f"{count:,.0f} exact labels on random rows, which neither it nor its training targets have seen. It holds "
            "for texts like those."
        )
    delivered = (
        "dimly's own predictions average it with a model on frozen vectors, so they and their figures differ."
        if tuned.is_delivered
        else "**The checks showed that tuning made the predictions worse, so dimly delivers its frozen model instead.**"
    )
    return f"""{_HEADER}
# A text classifier, fine-tuned with dimly

It was trained toward each row's class probabilities, given all the labels, votes and rules that there were.
The encoder's licence applies to it.

{indent(json.dumps(facts, indent=2, ensure_ascii=False), "    ")}

## Accuracy

{accuracy}

{delivered}
This model's scores are not calibrated, and carry no guarantee. It reads no other column, and tests for no drift.

## Use

```python
from transformers import pipeline

classify = pipeline("text-classification", "this/folder", truncation=True)
print(classify({example}))
```
"""
