"""Read a table that gives phrases or descriptions for classes."""

from typing import Any

import pandas as pd

from dimly.arrays import first_true
from dimly.errors import DimlyError, format_list
from dimly.files.table import Table
from dimly.files.writing import unescape_formula


def read_by_class(table: Table, what: str) -> Any:
    """Return a data frame with the columns "class" and `what`, such as "phrase" or "description".

    The header matches in any case. A missing column or an empty cell raises DimlyError.
    """
    columns = {name.casefold(): name for name in table.names}
    if not {"class", what} <= set(columns):
        raise DimlyError(f"{table.path} has the columns {format_list(table.names)}. Give it the header class,{what}.")
    frame = pd.DataFrame({"class": table.keys([columns["class"]]), what: table.text(columns[what])}, dtype=object).map(
        unescape_formula, na_action="ignore"
    )
    for name, cells in frame.items():
        if cells.isna().any():
            raise table.cell_error(first_true(cells.isna()), columns[name], "is empty. Fill it in, or remove the line.")
    return frame
