"""Tables as people save them: each gives the clean file's result, or a message that names the cause."""

import csv
import datetime
import io
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st

from dimly import DimlyError, limits
from dimly.files import ReadOptions, read_table, readers
from dimly.files.stacking import concat_tables

CLEAN = pd.DataFrame(
    {
        "id": ["007", "7", "8", "9"],
        "town": ["Zürich", "NA", "None", 'a, "b"; c'],
        "amount": [1234.5, -0.25, np.nan, 1e6],
        "share": [0.125, 0.5, 1, 0],
        "day": pd.to_datetime(["2024-01-31", "2024-02-01", None, "2023-12-25"], utc=True).as_unit("us"),
    }
)


def written(separator=",", decimal=".", thousands="", percent=False, day="%Y-%m-%d", pad="", end="\n"):
    def number(value):
        return "" if pd.isna(value) else f"{value:,.2f}".translate({ord(","): thousands, ord("."): decimal})

    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=separator, lineterminator=end)
    writer.writerow([pad + name + pad for name in CLEAN])
    for row in CLEAN.itertuples():
        share = number(100 * row.share) + " %" if percent else str(row.share).replace(".", decimal)
        cells = [row.id, row.town, number(row.amount), share, "" if pd.isna(row.day) else row.day.strftime(day)]
        writer.writerow([pad + cell + pad for cell in cells])
    return buffer.getvalue()


def read(tmp_path, content, name="table.csv", **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(tmp_path / name, ReadOptions(**options))


def assert_clean(table):
    frame = table.to_frame(text=["id", "town"])
    pd.testing.assert_frame_equal(frame.assign(day=frame["day"].dt.as_unit("us")), CLEAN, check_dtype=False)


HEAD, BODY = written().split("\n", 1)
VARIANTS = {
    "plain": written(),
    "tabs": written("\t"),
    "bars": written("|"),
    "windows": b"\xef\xbb\xbf" + written(end="\r\n").encode(),
    "old mac": written(end="\r"),
    "cp1252": written().encode("cp1252"),
    "utf-16": written("\t").encode("utf-16"),
    "german": written(";", ",", ".", day="%d.%m.%Y"),
    "french": written(";", ",", "\u202f", percent=True, day="%d/%m/%Y"),
    "swiss": written(";", ".", "'"),
    "american": written(",", ".", ",", percent=True, day="%m/%d/%Y"),
    "quoted decimal commas": written(",", ","),
    "named months": written(day="%d %b %Y"),
    "stray spaces": written(pad="  "),
    "spaces outside quotes": written().replace(',"a', ', "a').replace('c",', 'c" ,'),
    "title": "Sales, by town\n\n" + written(),
    "padded title": "Sales,,,,\nExported,2024,,,\n,,,,\n" + written(),
    "declared separator": "sep=;\n" + written(";"),
    "empty rows": f"{HEAD}\n\n,,,,\n{BODY}\n\n",
    "totals": written() + "Total,,1001234.25,1.625,\n",
    "footnote": written() + "\nSource: the survey\n",
    "trailing separators": written(end=",\n"),
    "header again": written().replace("\n8,", f"\n{HEAD}\n8,"),
    "marked gaps": written().replace("None,,", "None,N/A,"),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("arrow", [False, True])
def test_every_dialect_reads_as_the_clean_file(variant, arrow, tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "_ARROW_BYTES", 0 if arrow else 1 << 30)
    assert_clean(read(tmp_path, VARIANTS[variant]))


def test_parquet_excel_and_json_lines(tmp_path):
    CLEAN.to_parquet(tmp_path / "t.parquet")
    local = CLEAN.assign(day=CLEAN["day"].dt.tz_localize(None))
    local.to_excel(tmp_path / "t.xlsx", index=False, startrow=2, startcol=1)
    local.to_json(tmp_path / "t.jsonl", orient="records", lines=True, date_format="iso")
    for name in ("t.parquet", "t.xlsx", "t.jsonl"):
        assert_clean(read_table(tmp_path / name))


def test_a_workbook_with_two_tables_needs_a_sheet(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        for name in ("first", "second"):
            pd.DataFrame({name: [1, 2], "day": datetime.date(2024, 1, 1)}).to_excel(book, sheet_name=name, index=False)
    with pytest.raises(DimlyError, match="--sheet"):
        read_table(tmp_path / "t.xlsx")
    assert read_table(tmp_path / "t.xlsx", ReadOptions(sheet="second")).names == ["second", "day"]


@pytest.mark.parametrize(
    ("content", "message", "option", "expected"),
    [
        ("a;b\n1.234;x\n2;y\n", "line 2.*--decimal", {"decimal": ","}, [1234, 2]),
        ("a\tb\n1,234\tx\n2\ty\n", "line 2.*--decimal", {"decimal": ","}, [1.234, 2]),
        ("a,b\n01/02/2024,x\n", "line 2.*--dates", {"dates": "dmy"}, [pd.Timestamp("2024-02-01", tz="UTC")]),
        ("b,a\nx,1\ny,2\ntotal,9\n", "line 4.*--totals-row", {"totals_row": False}, [1, 2, 9]),
        ("a\n1\n".encode("utf-16-le"), "--encoding", {"encoding": "utf-16-le"}, [1]),
    ],
)
def test_an_ambiguous_file_names_the_option_that_settles_it(tmp_path, content, message, option, expected):
    with pytest.raises(DimlyError, match=message):
        read(tmp_path, content).to_frame()
    assert read(tmp_path, content, **option).to_frame()["a"].tolist() == expected


@pytest.mark.parametrize("arrow", [False, True])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("a,b\n", "no rows"),
        ("1,2\n3,4\n", "--header 0"),
        ("a,a\n1,2\n", "two columns named 'a'"),
        ("a,b\n1,2\n3,4\n5,6,7\n", "line 4 has 3 cells"),
        ("a,b\n1,2\n3,4\n5\n", "line 4 has 1 cells"),
        ("a,b\n1,2,3\n4,5,6\n", "line 2 has 3 cells"),
        ('a,b\n1,"open\n2,x\n', "line 2.*quote"),
        ('a,b\n1,"two\nlines"\n\n2,x\n3,x\n4,x\n5o,x\n', "line 8, column 'a': '5o' is not a number"),
        ("a\n2024-01-01\n2024-01-02\n2024-01-03\n2024-02-30\n", "line 5.*not a date"),
        ("PAR1 but no more", "not a Parquet"),
        ("PK\x03\x04 but no more", "not an Excel"),
    ],
)
def test_a_broken_file_names_its_line(tmp_path, monkeypatch, content, message, arrow):
    monkeypatch.setattr(readers, "_ARROW_BYTES", 0 if arrow else 1 << 30)
    with pytest.raises(DimlyError, match=message):
        read(tmp_path, content).to_frame()


def test_numbers_that_were_parsed_for_speed_keep_their_text(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "_ARROW_BYTES", 0)
    table = read(tmp_path, "code,x\n1.1,0.5\n\n1.10,\n2.0,7\n").take(np.array([1, 0]))
    assert table.text("code").tolist() == ["1.10", "1.1"]
    np.testing.assert_array_equal(table.numbers("x"), [np.nan, 0.5])


def test_one_column_of_sets_is_not_split_at_its_bars(tmp_path):
    assert read(tmp_path, "maybe\ncat|lynx\ndog|wolf\n").text("maybe").tolist() == ["cat|lynx", "dog|wolf"]


@pytest.mark.parametrize("limit", ["TABLE_BYTES", "TABLE_ROWS", "TABLE_COLUMNS", "CELL_CHARACTERS"])
def test_input_past_a_limit_is_refused(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 2)
    with pytest.raises(DimlyError, match="limit of 2"):
        read(tmp_path, written())


words = st.text("abcXYZé€ ,;|\t\"'\n=019", min_size=1, max_size=12).map(lambda text: f"w{text}".strip())
rows = st.lists(st.tuples(words, st.integers(-(10**9), 10**9), st.booleans()), min_size=1, max_size=12)


@given(
    rows,
    st.sampled_from(",;\t|"),
    st.sampled_from([(".", ""), (".", ","), (",", ""), (",", "."), (",", " ")]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["", "A title\n\n"]),
)
def test_random_tables_in_random_dialects_read_back_equal(
    tmp_path_factory, rows, separator, marks, encoding, end, quoting, title
):
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=separator, lineterminator=end, quoting=quoting)
    writer.writerow(["id", "word", "amount"])
    for i, (word, cents, gap) in enumerate(rows):
        writer.writerow([f"{i:03}", word, "" if gap else f"{cents / 100:,.2f}".translate({46: marks[0], 44: marks[1]})])
    table = read(tmp_path_factory.mktemp("dialect"), (title + buffer.getvalue()).encode(encoding))
    assert table.text("id").tolist() == [f"{i:03}" for i in range(len(rows))]
    assert table.text("word").tolist() == [word for word, _, _ in rows]
    np.testing.assert_array_equal(table.numbers("amount"), [np.nan if gap else cents / 100 for _, cents, gap in rows])


@given(rows)
def test_random_json_lines_read_back_equal(tmp_path_factory, rows):
    content = "\n".join(json.dumps({"word": word, "amount": cents / 100}) for word, cents, _ in rows)
    table = read(tmp_path_factory.mktemp("json"), content, "t.jsonl")
    assert list(zip(table.text("word"), table.numbers("amount"), strict=True)) == [(w, c / 100) for w, c, _ in rows]


@pytest.mark.parametrize("mark", ";\t|")
def test_one_column_of_texts_may_hold_a_separator_here_and_there(tmp_path, mark):
    texts = ["plain words", f"one{mark} two", "more, with a comma", f"a{mark} b{mark} c", "the end", "truly"]
    pd.DataFrame({"text": texts}).to_csv(tmp_path / "texts.csv", index=False)
    assert read_table(tmp_path / "texts.csv").text("text").tolist() == texts


@pytest.mark.parametrize("mark", [";", "; ", ",", ", ", "\t", " | "])
@pytest.mark.parametrize("n_rows", [3, 6, 12])
def test_one_column_stays_whole_when_its_last_texts_hold_a_separator(tmp_path, mark, n_rows):
    for n_marked in range(1, n_rows + 1 if mark.endswith(" ") else n_rows // 2 + 1):
        texts = [f"note {i}" + f"{mark}and more" * (i >= n_rows - n_marked) for i in range(n_rows)]
        assert list(read(tmp_path, "\n".join(["text", *texts])).text("text")) == texts


@pytest.mark.parametrize("title", ["Sales\n", "Sales\nby town\nin euros\nof 2024\n\n"])
def test_a_short_table_below_a_title_is_still_split(tmp_path, title):
    assert read(tmp_path, title + "town;amount\nBern;3\nGenf;4\n").names == ["town", "amount"]


def test_embedded_images_and_paths_stack_without_losing_either(tmp_path):
    pd.DataFrame({"id": [1], "photo": [{"bytes": b"pixels", "path": None}]}).to_parquet(tmp_path / "embedded.parquet")
    (tmp_path / "paths.csv").write_text("id,photo\n2,b.png\n3,\n")
    embedded, paths = read_table(tmp_path / "embedded.parquet"), read_table(tmp_path / "paths.csv")
    first, others = [{"bytes": b"pixels", "path": None}], [{"bytes": None, "path": "b.png"}, None]
    assert concat_tables(embedded, paths).column("photo").to_pylist() == first + others
    assert concat_tables(paths, embedded).column("photo").to_pylist() == others + first
