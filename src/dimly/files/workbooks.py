"""Read Excel workbooks."""

import datetime
import zipfile
from pathlib import Path

from dimly import limits
from dimly.errors import DimlyError, did_you_mean, format_list, short_repr, warn
from dimly.files import delimited, layout
from dimly.files.cells import as_text, floats_or_text
from dimly.files.options import ReadOptions
from dimly.files.table import Table


def read_workbook(path: Path, options: ReadOptions, keep_empty_rows: bool) -> Table:
    """Read a workbook into a `Table`: the sheet in `options`, or else the only visible sheet that has rows."""
    import python_calamine

    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                unpacked = sum(member.file_size for member in archive.infolist())
            limits.check(f"{path}: unpacked bytes", unpacked, limits.TABLE_BYTES // 4, "Save it as CSV or Parquet.")
        with path.open("rb") as file:
            workbook = python_calamine.CalamineWorkbook.from_filelike(file)
        if options.sheet is not None and options.sheet not in workbook.sheet_names:
            raise DimlyError(
                f"{path} has no sheet {short_repr(options.sheet)}. {did_you_mean(options.sheet, workbook.sheet_names)}"
            )
        visible = [
            info.name for info in workbook.sheets_metadata if info.visible == python_calamine.SheetVisibleEnum.Visible
        ]
        sheets = {name: workbook.get_sheet_by_name(name) for name in ([options.sheet] if options.sheet else visible)}
    except (python_calamine.CalamineError, zipfile.BadZipFile) as error:
        raise DimlyError(f"{path} is damaged, or is not an Excel workbook ({error}). Save it again.") from error
    filled = [name for name, sheet in sheets.items() if sheet.height > 1] or list(sheets)[:1]
    if len(filled) != 1:
        raise DimlyError(f"{path} has tables on the sheets {format_list(filled)}. Choose one with --sheet.")
    sheet = sheets[filled[0]]
    first_row = (sheet.start or (0, 0))[0] + 1
    rows = [
        [cell.total_seconds() if isinstance(cell, datetime.timedelta) else cell for cell in row]
        for row in sheet.to_python()
    ]
    records = [(line, [as_text(cell) for cell in row]) for line, row in enumerate(rows, start=first_row)]
    header, names = layout.find_header(records[: delimited.SAMPLE_RECORDS], path, options)
    notes = [f"sheet {short_repr(filled[0])}"] + ([f"the header is in row {header}"] if header > 1 else [])
    _warn_of_errors(path, filled[0])
    columns, lines = layout.records_to_columns(
        (record for record in records if record[0] > header), names, path, notes, "row"
    )
    columns = [
        floats_or_text([rows[line - first_row][j] for line in lines], column) for j, column in enumerate(columns)
    ]
    return layout.build_table(path, names, columns, lambda row: f"row {lines[row]}", options, notes, keep_empty_rows)


def _warn_of_errors(path: Path, sheet: str) -> None:
    """Warn if a sheet has cells with errors, such as #DIV/0!.

    calamine reads such a cell as empty, so a workbook that has one is read again with the slower openpyxl.
    """
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        if not any(b' t="e"' in archive.read(name) for name in archive.namelist() if "worksheets/" in name):
            return
    import openpyxl

    with path.open("rb") as file:
        rows = openpyxl.load_workbook(file, read_only=True, data_only=True)[sheet].iter_rows()
        errors = [f"{cell.value} in {cell.coordinate}" for row in rows for cell in row if cell.data_type == "e"]
    if errors:
        warn(f"{path}: {len(errors):,} cell(s) hold an error, and are read as missing: {', '.join(errors[:3])}.")
