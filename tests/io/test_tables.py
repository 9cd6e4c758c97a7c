"""Reading of spreadsheet exports, and writing of CSV and XLSX tables."""

import csv
import io

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from napari_cellclass import CellClassError
from napari_cellclass.datasets.dataset import read_dataset
from napari_cellclass.io.table_reader import parse_column, read_rows
from napari_cellclass.io.table_writer import format_csv, unescape_formula, write_workbook

CANONICAL_CSV = """image,class,specimen,pixel_size,y,x
été/a 1.png,NA,007,0.25,10.6,1200
été/a 1.png,fine speckled,007,0.25,30,40.125
b.png,fine speckled,7,0.5,1,2
"""
EXPECTED_RECORDS = [
    ("été/a 1.png", "007", 0.25, [("NA", (11, 1200)), ("fine speckled", (30, 40))]),
    ("b.png", "7", 0.5, [("fine speckled", (1, 2))]),
]
HEADER, *ROWS = CANONICAL_CSV.splitlines(keepends=True)
DECIMAL_COMMA_CSV = CANONICAL_CSV.replace(",", ";").replace(".", ",").replace(",png", ".png")


def read_records(source):
    return [
        (
            entry.name,
            entry.specimen,
            entry.options.pixel_size,
            [(annotation.name, annotation.point) for annotation in entry.annotations],
        )
        for entry in read_dataset(source, classes=True).records
    ]


def write_table(directory, text, encoding="utf-8"):
    (directory / "t.csv").write_bytes(text.encode(encoding))
    return directory / "t.csv"


VARIANTS = {
    "clean": CANONICAL_CSV,
    "semicolons": CANONICAL_CSV.replace(",", ";"),
    "tabs": CANONICAL_CSV.replace(",", "\t"),
    "decimal commas": DECIMAL_COMMA_CSV,
    "decimal commas and tabs": DECIMAL_COMMA_CSV.replace(";", "\t"),
    "quoted decimal commas": "".join(
        f'"{line}"\n' for line in DECIMAL_COMMA_CSV.splitlines()
    ).replace(";", '","'),
    "Excel's hint": "sep=;\n" + DECIMAL_COMMA_CSV,
    "Windows": CANONICAL_CSV.replace("\n", "\r\n").replace("/", "\\"),
    "old Mac": CANONICAL_CSV.replace("\n", "\r"),
    "title": "Run 3, by Jo; image list\n\n" + CANONICAL_CSV,
    "empty rows": HEADER + ",,,,,\n\n".join(ROWS) + "\n\n",
    "empty columns": CANONICAL_CSV.replace("\n", ",,\n"),
    "spaces": CANONICAL_CSV.replace(",", " , ").replace("fine s", "fine\N{NO-BREAK SPACE} s"),
    "headers": "Image,CLASS,Specimen,Pixel size (µm),Y [px],X\n" + "".join(ROWS),
    "class case": CANONICAL_CSV.replace("fine speckled,7", "Fine Speckled,7"),
    "header again": HEADER + HEADER.join(ROWS),
    "dot slash": CANONICAL_CSV.replace("été/a 1.png,NA", "./été/a 1.png,NA"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_table_dialects_give_equal_records(tmp_path, name):
    assert read_records(write_table(tmp_path, VARIANTS[name])) == EXPECTED_RECORDS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_table_encoding_is_detected(tmp_path, encoding):
    assert read_records(write_table(tmp_path, CANONICAL_CSV, encoding)) == EXPECTED_RECORDS


@given(st.text(st.characters(categories=["L", "So"]), min_size=1), st.integers(1, 30))
def test_valid_utf8_is_decoded_as_utf8(tmp_path_factory, name, row_count):
    path = write_table(
        tmp_path_factory.getbasetemp(), "image,class\n" + f"a.png,{name}\n" * row_count
    )
    assert {row.get_text("class") for row in read_rows(path)} == {name}


@pytest.mark.parametrize("missing", ["NA", "n/a", "NaN", "#N/A", "-"])
def test_missing_value_marker_is_empty_in_numeric_column(tmp_path, missing):
    text = "image,class,pixel_size,y,x,label,plane,mask,intensity\na.png,NA" + f",{missing}" * 7
    assert read_records(write_table(tmp_path, text)) == [("a.png", "a", None, [("NA", None)])]


def test_reader_name_spellings_are_merged(tmp_path):
    names = ["Zoë", "Zoë", "ZOË", "Zoe\N{COMBINING DIAERESIS}", "\uff3aoë."]
    text = "image,class,reader\n" + "".join(f"a.png,a,{name}\n" for name in names)
    (record,) = read_dataset(write_table(tmp_path, text), classes=True).records
    assert {annotation.reader for annotation in record.annotations} == {"Zoë"}


def test_full_width_digits_are_parsed(tmp_path):
    full_width_text = "".join(chr(ord(character) + 0xFEE0) for character in "10.6")
    assert (
        read_records(write_table(tmp_path, CANONICAL_CSV.replace("10.6", full_width_text)))
        == EXPECTED_RECORDS
    )


def test_workbook_with_cover_sheet_and_dataframe_give_equal_records(tmp_path):
    texts = dict.fromkeys(["class", "specimen"], str)
    frame = pd.read_csv(io.StringIO(CANONICAL_CSV), dtype=texts, keep_default_na=False)
    with pd.ExcelWriter(tmp_path / "t.xlsx") as writer:
        pd.DataFrame({"notes": ["read on"]}).to_excel(writer, sheet_name="cover")
        frame.to_excel(writer, sheet_name="cells", startrow=2, startcol=1, index=False)
    assert read_records(tmp_path / "t.xlsx") == read_records(frame) == EXPECTED_RECORDS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('image,class,y,x\na.png,a,"1,234",5', "row 2: y '1,234' could have a thousands"),
        ("image;class;y;x\na.png;a;1.234;5", "row 2: y '1.234' could have a thousands"),
        ('image,class,pixel_size\na.png,a,"1,125"\nb.png,a,0.5', "pixel_size '1,125' could have"),
        ("image,mask,class,label\na.png,m.png,a,1.234", "row 2: label '1.234' could have"),
        ("image,class,pixel_size\na.png,a,0,25", "row 2: it has more cells than the header"),
        ("title\nimage,class,pixel_size\n\na.png,a,inf", "row 4: pixel_size 'inf' is not a number"),
        ("image,class,pixel_size\na.png,a,0", "row 2: pixel_size must be above 0"),
        ("image,class,pixel_size\na.png,a,1\na.png,b,2", "differ in pixel_size"),
        ("image,class,y\na.png,a,3", "row 2: a point needs both"),
        ("image,class,label\na.png,a,3", "row 2: a label needs its mask"),
        ("image,mask,class,label\na.png,m.png,a,0", "row 2: label 0 is no cell"),
        ("image,class,plane\na.png,a,0.5", "row 2: plane '0.5' is not a whole number"),
        ("image,class\na.png,a\n,b", "row 3: the image is missing"),
        ("image,class,specimen\na.png,a,s\nb.png,a,", "row 3: the specimen is missing"),
        ("image,class,intensity\na.png,a,high", "row 2: intensity 'high' is neither"),
        ('image,class\na.png,"a\nb.png,b\n', "row 2: a cell runs over several lines"),
        ("image,class,Class\na.png,a,b", "column 'class' twice"),
        ("file,class\na.png,a", "no column 'image'"),
        ("image,pattern\na.png,a", "needs a column 'class'"),
        ("", "is empty"),
    ],
)
def test_invalid_table_error_names_row_and_cause(tmp_path, text, message):
    with pytest.raises(CellClassError, match=message):
        read_records(write_table(tmp_path, text))


def test_corrupt_workbook_is_refused(tmp_path):
    (tmp_path / "t.xlsx").write_text(CANONICAL_CSV, "utf-8")
    with pytest.raises(CellClassError, match="cannot be read as a table"):
        read_records(tmp_path / "t.xlsx")


@given(st.lists(st.text("'=+-@\t\r\n\",; aé1", min_size=1), min_size=1))
def test_csv_text_round_trips_with_formulas_escaped(texts):
    written = format_csv(pd.DataFrame({"number": 1, texts[0]: texts}), header=True)
    cells = [row[1] for row in csv.reader(io.StringIO(written, newline=""))]
    assert not any(cell.startswith(tuple("=+-@\t\r")) for cell in set(cells) - {"+", "-"})
    assert [unescape_formula(cell) for cell in cells] == [texts[0], *texts]


@given(st.lists(st.floats(), min_size=1))
def test_csv_floats_have_seven_significant_digits(numbers):
    frame = pd.DataFrame({"a": numbers, "id": 2**60 + 1, "flag": True, "b": -0.5, "c": 1 / 3})
    rows = list(csv.reader(io.StringIO(format_csv(frame, header=False))))
    assert {tuple(row[1:]) for row in rows} == {(str(2**60 + 1), "True", "-0.5", "0.3333333")}
    np.testing.assert_allclose([float(row[0] or "nan") for row in rows], numbers, 5.1e-7, 1e-22)


def test_csv_missing_values_are_empty():
    frame = pd.DataFrame({"a": [None, "x"], "b": pd.array([3, None], "Int64"), "c": [np.nan, 2]})
    assert format_csv(frame, header=True) == "a,b,c\n,3,\nx,,2.0\n"


def test_workbook_stores_text_as_string_cells(tmp_path):
    texts = ["=A1", "007", "#N/A", "<b>"]
    write_workbook(tmp_path / "t.xlsx", pd.DataFrame({"name": texts, "share": 0.5}))
    _, *rows = openpyxl.load_workbook(tmp_path / "t.xlsx").active.rows
    assert [(name.value, name.data_type, fraction.value) for name, fraction in rows] == [
        (text, "s", 0.5) for text in texts
    ]


@pytest.mark.parametrize(
    "text",
    [
        'image,dose\na,"1,000"\nb,"12,500.25"\nc,"-2,000,000"',
        'image,dose,volume\na,"1,000",0.5\nb,12500.25\nc,-2000000',
        "image;dose\na;1.000\nb;12.500,25\nc;-2.000.000",
        "image;dose\na;1\u00a0000\nb;12 500,25\nc;-2\u202f000\u202f000",
        "image;dose\na;1'000\nb;12'500.25\nc;-2'000'000",
    ],
)
def test_parse_column_reads_thousands_marks(tmp_path, text):
    rows = read_rows(write_table(tmp_path, text))
    assert parse_column(rows, "dose") == [1000, 12500.25, -2_000_000]


def test_parse_column_rejects_ambiguous_number(tmp_path):
    rows = read_rows(write_table(tmp_path, 'image,dose\na,5\nb,"1,250"'))
    with pytest.raises(CellClassError, match="row 3: dose '1,250' could have a thousands"):
        parse_column(rows, "dose")


def test_list_in_another_column_does_not_change_decimal_mark(tmp_path):
    rows = read_rows(write_table(tmp_path, 'image,dose,sites\na,1.125,"1,2"'))
    assert parse_column(rows, "dose") == [1.125]
