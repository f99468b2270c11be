"""Export a fine-tuned transformer as a standard Hugging Face folder, with a model card."""

import json
from pathlib import Path
from textwrap import indent

from dimly.archive import atomic_write
from dimly.errors import DimlyError, python_or_cli
from dimly.fitting.state import FitState
from dimly.fitting.tuned import Tuned

# The model card's file name, and its front matter, by which `is_export` recognises dimly's own exports.
CARD = "README.md"
_HEADER = "---\nlibrary_name: transformers\npipeline_tag: text-classification\ntags:\n- dimly\n---\n"


def is_export(folder: Path) -> bool:
    """Return whether the folder is an earlier export by dimly, which may be overwritten."""
    return (folder / CARD).is_file() and (folder / CARD).read_bytes().startswith(_HEADER.encode())


def check_free_for_export(folder: Path) -> None:
    """Raise DimlyError if the path exists and is neither an empty folder nor an earlier export."""
    if folder.exists() and not (folder.is_dir() and (is_export(folder) or not any(folder.iterdir()))):
        raise DimlyError(f"{folder} already exists and is not an export from dimly. Move it, or choose another folder.")


def export(state: FitState, folder: Path) -> None:
    """Write the fine-tuned transformer's files and its model card, or raise DimlyError if there is no such model."""
    if (tuned := state.tuned) is None:
        raise DimlyError(f"Only a tuned model can be exported. Fit with {python_or_cli('tune=True', '--tune')}.")
    check_free_for_export(folder)
    for name, content in {CARD: _model_card(state, tuned).encode(errors="replace"), **tuned.transformer.files}.items():
        with atomic_write(folder / name) as temporary:
            folder.mkdir(parents=True, exist_ok=True)
            temporary.write_bytes(bytes(content))


def _model_card(state: FitState, tuned: Tuned) -> str:
    """Return the model card in Markdown: the model's inputs and classes, its accuracy, and an example of its use."""
    is_pair = state.encoder.kinds.count("text") == 2
    example = '{"text": "the first text", "text_pair": "the second"}' if is_pair else '"a text"'
    names = state.encoder.names or range(state.encoder.n_columns)
    columns = [name for name, kind in zip(names, state.encoder.kinds, strict=True) if kind == "text"]
    # Names go into a code block, where Markdown cannot turn them into links or tags.
    facts = {"encoder": tuned.base, "columns": columns, "classes": list(map(str, state.classes))}
    accuracy = "Its accuracy is unknown, since too few random rows had exact labels."
    if tuned.accuracy:
        value, lower, upper, count = tuned.accuracy
        accuracy = (
            f"This model alone is {value:.1%} right, with a 95% interval from {lower:.1%} to {upper:.1%}. That is from "
            f"{count:,.0f} exact labels on random rows, which neither it nor its training targets have seen. It holds "
            "for texts like those."
        )
    delivery_note = (
        "dimly's own predictions average it with a model on frozen embeddings, so they and their accuracy differ."
        if tuned.is_delivered
        else "**The checks showed that tuning made the predictions worse, so dimly delivers its frozen model instead.**"
    )
    return f"""{_HEADER}
# A text classifier, fine-tuned with dimly

It was trained on soft labels: each row's class probabilities, given all available labels, votes and rules.
The encoder's licence applies to it.

{indent(json.dumps(facts, indent=2, ensure_ascii=False), "    ")}

## Accuracy

{accuracy}

{delivery_note}
This model's scores are not calibrated, and carry no guarantee. It reads no other column, and has no drift test.

## Use

```python
from transformers import pipeline

classify = pipeline("text-classification", "this/folder", truncation=True)
print(classify({example}))
```
"""
