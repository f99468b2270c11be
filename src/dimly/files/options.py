"""Define the options for reading a file whose format is ambiguous."""

from dataclasses import dataclass, field

from dimly.errors import DimlyError, check_choice, short_repr


@dataclass(frozen=True)
class ReadOptions:
    """Options for reading an ambiguous file. Those that are None are detected. `read_table` has an example.

    Parameters
    ----------
    encoding, separator : The encoding of a text file, and the character between its cells.
    decimal : The decimal mark: "." or ",".
    dates : The order of day and month in dates such as 01/02/2024: "dmy" or "mdy".
    header : The line that holds the column names, or 0 for none.
    sheet : The name of the sheet to read from a workbook.
    totals_row : Whether the last row holds totals, and is left out.
    where : Keep only the rows with these values, given by column. Columns that the file lacks are ignored.
    """

    encoding: str | None = None
    separator: str | None = None
    decimal: str | None = None
    dates: str | None = None
    header: int | None = None
    sheet: str | None = None
    totals_row: bool | None = None
    where: dict[str, str] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if self.separator in ("tab", "\\t"):
            object.__setattr__(self, "separator", "\t")
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise DimlyError(f"separator={short_repr(self.separator)}. Give one character, or 'tab'.")
        if self.decimal is not None:
            check_choice("decimal", self.decimal, (".", ","))
        if self.dates is not None:
            check_choice("dates", self.dates, ("dmy", "mdy"))
        if self.header is not None and self.header < 0:
            raise DimlyError(f"header={self.header}. Give the header's line number, or 0 for none.")
