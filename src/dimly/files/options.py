"""The options that settle an ambiguous file."""

from dataclasses import dataclass, field

from dimly.errors import DimlyError, check_choice, shown


@dataclass(frozen=True)
class ReadOptions:
    """What settles an ambiguous file. None leaves a choice to the reader. `read_table` has an example.

    Parameters
    ----------
    encoding, separator : Of a text file.
    decimal : "." or ",".
    dates : "dmy" or "mdy".
    header : The line that holds the columns' names, or 0 for none.
    sheet : The sheet of a workbook.
    totals_row : Whether a last row that is named as a total is one.
    where : Only the rows with these values are kept, in those of its columns that the file has.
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
            raise DimlyError(f"separator={shown(self.separator)}. Give one character, or 'tab'.")
        if self.decimal is not None:
            check_choice("decimal", self.decimal, (".", ","))
        if self.dates is not None:
            check_choice("dates", self.dates, ("dmy", "mdy"))
        if self.header is not None and self.header < 0:
            raise DimlyError(f"header={self.header}. Give the header's line number, or 0 for none.")
