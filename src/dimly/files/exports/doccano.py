"""Read votes from doccano's classification exports, which have one file for each annotator."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from dimly.errors import DimlyError
from dimly.files.exports.export import AnswerLines, Export, ExportTraits
from dimly.files.exports.export_file import ExportFile
from dimly.files.readers import is_json

# Names of the column with an item's content.
_CONTENT = ("text", "data", "filename")
# Names of the column of answers. An intent detection project has its classes in "cats".
_ANSWERS = ("cats", "label")
_BOOKKEEPING = (*_ANSWERS, "entities", "relations", "Comments", "annotation_approver")
# The column names in doccano's upper and lower case.
SPELLINGS = ("id", *_CONTENT, *_BOOKKEEPING)


def matches_columns(names: Sequence[str]) -> bool:
    """Return whether the columns fit doccano's layout: an id, a column of content and a column of answers."""
    return "id" in names and all(set(names) & set(required) for required in (_ANSWERS, _CONTENT))


def read(file: ExportFile) -> Export:
    """Read one annotator's labels as votes. The annotator is named after the file."""
    table = file.table
    label = file.choose_question(
        [name for name in _ANSWERS if name in table.names][: None if file.label else 1] or ["label"]
    )
    for place, record in file.objects:
        if isinstance(spans := record.get(label), list) and any(isinstance(span, list | dict) for span in spans):
            raise DimlyError(f"{file.path}, {place} has labels on parts of the item. dimly reads only classification.")
    answers = pd.Series(table.keys([label]), dtype=object)
    if not is_json(file.path):
        # A CSV joins several labels with "#", which may also end one, as in "C#".
        answers = answers.str.replace(r"#(?=[^#])", "|", regex=True)
    fields = {name: name for name in table.names if name not in (*_BOOKKEEPING, file.confidence)}
    key = file.item or [name for name in fields if name in file.known_columns] or ["id"]
    voter = np.full(len(table), file.path.stem, dtype=object)
    traits = ExportTraits(is_one_voter=True)
    lines = AnswerLines(table, key, fields, voter, answers.to_numpy(), confidence=file.confidences, traits=traits)
    return lines.as_export("doccano", file.missing, label)
