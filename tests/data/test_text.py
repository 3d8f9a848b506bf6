import csv
import dataclasses
import gzip
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recjax.data import Categorical, DataConfig, Dense, Transform, prepare
from recjax.data.conversion.hashing import MISSING_KEY
from recjax.data.parser import Parser
from recjax.data.sources import discovery
from recjax.data.sources.chunk import Request
from recjax.errors import InputError
from tests.data.samples import CRITEO, CRITEO_COLUMNS, as_text, assert_same, criteo_rows, join

ROWS = criteo_rows(30)
HEADED = [list(CRITEO_COLUMNS), *ROWS]
FORMS = {
    "header": as_text(HEADED, ","),
    "lower case": as_text(HEADED, ";").lower(),
    "upper case": as_text(HEADED).upper(),
    "reversed columns": as_text([row[::-1] for row in HEADED], ","),
    "extra columns": as_text([["", *row, "x y"] for row in HEADED], ","),
    "spaces": as_text(HEADED, ", "),
    "windows": "\ufeff" + as_text(HEADED, ";", "\r\n") + "\r\n\r\n",
    "byte-order mark without header": "\ufeff" + as_text(ROWS),
    "blank lines": "\n" + as_text(ROWS, ",", "\n \n"),
    "blank spreadsheet rows": as_text([*HEADED, [""] * 40, [""] * 40], ","),
    "no last newline": as_text(ROWS)[:-1],
    "carriage returns": as_text(HEADED, ",", "\r"),
    "joined files": as_text(HEADED[:9]) + "\ufeff" + as_text([HEADED[0], *HEADED[9:]], end="\r\n"),
    "quoted line breaks": as_text([['"a,\n\n""b""\r\n"', *row, '"\tc\n"'] for row in HEADED], ","),
    "spark's escapes": as_text([['"27\\", wide\\\\"', *row, '"\\""'] for row in HEADED], ","),
    "floats": as_text([[v and v + ".0" for v in row[:14]] + row[14:] for row in ROWS]),
    "quotes": as_text([[*(f'"{v}"' for v in row), '"a, ""b"""'] for row in HEADED], ", "),
}


def read(path, config=CRITEO, chunk_bytes=2**20, **options):
    request = Request(config.schema(), chunk_bytes=chunk_bytes, **options)
    parser = Parser(request.schema)
    parts = [
        p for piece in discovery.find(path, request).pieces() for p in parser.read(piece, request)
    ]
    return join([parser.layout.to_batch(block) for block, _ in parts]), sum(n for _, n in parts)


def save(tmp_path, text, zipped=False):
    data = text if isinstance(text, bytes) else text.encode()
    (path := tmp_path / "rows.txt").write_bytes(gzip.compress(data) if zipped else data)
    return path


@pytest.mark.parametrize("form", FORMS)
def test_files_as_people_save_them(form, tmp_path):
    clean = read(save(tmp_path, as_text(ROWS)))
    for zipped, chunk_bytes in [(False, 2**20), (False, 1500), (True, 1500)]:
        assert_same(read(save(tmp_path, FORMS[form], zipped), chunk_bytes=chunk_bytes), clean)


def test_every_cut_gives_each_line_once(tmp_path):
    config = DataConfig(categorical=(Categorical(("a",)),))
    path = save(tmp_path, "label,a\n1,1\n0,22222222\n1,3\n0,4")
    for chunk_bytes in range(1, 24):
        assert read(path, config, chunk_bytes)[0].ids["a"].tolist() == [1, 22222222, 3, 4]


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        (slice(37, None), [], " has 37 fields"),
        (slice(40, None), ["x"], " has 41 fields"),
        (0, "2", ", column label: .*positive_labels"),
        (0, "", ", column label: an empty value"),
        (5, "inf", ", column I5"),
        (5, "NA", ", column I5: 'NA' .*data.missing"),
        (15, "2.87E+05", ", column C2"),
        (15, '"abc', " has a quote .*data.quoted"),
    ],
)
def test_bad_rows_are_named_or_counted(field, value, message, tmp_path):
    rows = [list(row) for row in ROWS]
    rows[24][field] = value
    without, _ = read(save(tmp_path, as_text(ROWS[:24] + ROWS[25:])))
    for zipped, chunk_bytes in [(False, 2**20), (False, 1500), (True, 1500)]:
        path = save(tmp_path, as_text([CRITEO_COLUMNS, [], *rows[:22], [], *rows[22:]]), zipped)
        with pytest.raises(InputError, match=f"rows.txt, line 28{message}.*skip_bad_rows"):
            read(path, chunk_bytes=chunk_bytes)
        assert_same(read(path, chunk_bytes=chunk_bytes, skip_bad_rows=True), (without, 1))


def test_a_long_line_cannot_hide_a_short_one(tmp_path):
    with pytest.raises(InputError, match="line 2 has 39 fields"):
        read(save(tmp_path, as_text([ROWS[0], ROWS[1][:-1], [*ROWS[2], ""]])))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "has no rows"),
        (as_text(HEADED[:1]), "has no rows"),
        (as_text([row[1:] for row in ROWS]), "the label is missing"),
        (as_text([row[1:] for row in HEADED]), "the label is missing"),
        (as_text([row[:-1] for row in HEADED]), "no column 'C26'"),
        (as_text([[*row, row[1]] for row in HEADED]), "2 columns named 'I1'"),
        ("Clicks\n" + as_text(ROWS), "line 1 .*data.skip_lines"),
        ("Clicks" + "\t" * 39 + "\n\n" + as_text(HEADED), "line 1 .*data.skip_lines = 2"),
        (as_text(ROWS, "|"), "data.delimiter"),
        ("1 3:1 9:0.5\n", "libsvm"),
        ("1 0:3:1 1:9:0.5\n", "libffm"),
        (as_text(ROWS).encode("utf-16"), "line 1 is not UTF-8.*data.encoding"),
        (as_text(ROWS).encode() + b"\xe9", "line 31 is not UTF-8"),
        (as_text(ROWS) + "x" * 2**21, "line 31 is longer than the limit"),
        (gzip.compress(as_text(ROWS).encode())[:-20], "rows.txt is cut short"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_unusable_files(data, message, tmp_path):
    with pytest.raises(InputError, match=message):
        prepare(CRITEO, save(tmp_path, data), tmp_path / "cache", seed=0)


def test_the_settings_that_messages_name_cure_them(tmp_path):
    rows = [[v or "NA" for v in row] + ['"5'] for row in HEADED]
    config = dataclasses.replace(CRITEO, skip_lines=1, delimiter="|", missing=("NA",), quoted=False)
    cured = read(save(tmp_path, "Clicks\n" + as_text(rows, "|")), config)
    assert_same(cured, read(save(tmp_path, as_text(ROWS))))


def test_an_empty_row_is_scored(tmp_path):
    transform = Transform.stated(DataConfig(categorical=(Categorical(("a", "b")),)), raw_keys=True)
    [batch] = transform.encode_chunks(save(tmp_path, "a,b\n1,2\n,\n\n3,4\n"))
    assert len(batch.labels) == 3
    config = DataConfig(columns=("label", "a", "b"), categorical=(Categorical(("a", "b")),))
    transform = Transform.stated(config, raw_keys=True)
    [batch] = transform.encode_chunks(save(tmp_path, "\ufeff\n,\n1,2\n"))
    assert batch.ids["a"].tolist() == [MISSING_KEY, 1]


def test_decimal_marks(tmp_path):
    def numbers(texts, mark=None):
        groups = {"dense": (Dense(("x",)),), "categorical": (Categorical(("a",)),)}
        path = save(tmp_path, "label;a;x\n" + "".join(f"1;a;{text}\n" for text in texts))
        return read(path, DataConfig(decimal_mark=mark, **groups))[0].dense[:, 0].tolist()

    assert numbers(["12,5", "1.234,5", "-2.125", "", "7"], ",") == [12.5, 1234.5, -2125, 0, 7]
    assert numbers(["7", "2.125"], ".") == [7, 2.125]
    assert numbers(["7", "2.125", "0.5"]) == [7, 2.125, 0.5]
    assert numbers(["7.000", "2.125"]) == [7, 2.125]
    for texts in (["7", "2.125"], ["7", "12,5"]):
        with pytest.raises(InputError, match=r"line 3, column x: .*data\.decimal_mark"):
            numbers(texts)


AB = DataConfig(categorical=(Categorical(("a", "b")),))


def written(path, names, schema=None, **options):
    request = Request(schema or AB.schema(), keep=names, **options)
    chunks = [chunk for piece in discovery.find(path, request).pieces() for chunk in piece(request)]
    columns = [[v or "" for c in chunks for v in c.columns[name].to_pylist()] for name in names]
    return list(zip(*columns, strict=True))


FIELD = st.text('x,"\n ', max_size=5).map(lambda text: "é" + text)


@settings(max_examples=15)
@given(st.lists(st.tuples(FIELD, FIELD), min_size=1, max_size=5), st.integers(1, 30), st.booleans())
def test_no_cut_falls_inside_quotes(tmp_path_factory, rows, chunk_bytes, zipped):
    csv.writer(text := io.StringIO()).writerows(
        [("a", "label", "b"), *((a, 1, b) for a, b in rows)]
    )
    path = save(tmp_path_factory.mktemp("cuts"), text.getvalue(), zipped)
    assert written(path, ("a", "b"), chunk_bytes=chunk_bytes) == rows


def test_backslashes_escape_only_quotes(tmp_path):
    text = 'label,a,b\n1,"C:\\dir\\","x\\\\y"\n1,"[\\"p\\",\\"q\\"]",27"\n'
    assert written(save(tmp_path, text), ("a", "b")) == [
        ("C:\\dir\\", "x\\\\y"),
        ('["p","q"]', '27"'),
    ]


def test_lines_are_counted_past_a_field_of_several(tmp_path):
    with pytest.raises(InputError, match="line 5, column label"):
        read(save(tmp_path, 'label,a,b\n1,"x\n\ny",2\n7,1,2\n'), AB)


def test_a_long_delimiter_and_other_encodings(tmp_path):
    text = 'label::a::b\n1::Café: 2::"x::y"\n0::é::\n'
    for encoding in ("utf-8", "cp1252", "utf-16"):
        schema = dataclasses.replace(AB.schema(), delimiter="::", encoding=encoding)
        path = save(tmp_path, text.encode(encoding))
        assert written(path, ("a", "b"), schema) == [("Café: 2", "x::y"), ("é", "")]
    with pytest.raises(InputError, match=r"not UTF-16 text .*data\.encoding"):
        written(save(tmp_path, text.encode("utf-16")[:-1]), ("a",), schema)


@pytest.mark.parametrize(
    ("top", "numeric"),
    [
        ("", True),
        ("_2,_3\n", True),
        ("b,a\n", False),
        ("Clicks\n", False),
        ("Clicks,\nb,a\n", False),
    ],
)
def test_each_row_is_scored_whatever_training_skipped(top, numeric, tmp_path):
    groups = {
        "dense": (Dense(("b",)),) * numeric,
        "categorical": (Categorical(("a", "b")[: 2 - numeric]),),
    }
    schema = DataConfig(columns=("label", "b", "a"), skip_lines=1, **groups).schema()
    [kept] = discovery.kept_columns(save(tmp_path, top + "1.50,x\n02,y\n"), schema, ["B"])
    assert kept["B"].to_pylist() == ["1.50", "02"]


def test_a_line_that_may_be_a_title_or_a_row_is_refused(tmp_path):
    schema = dataclasses.replace(AB, columns=("label", "a", "b"), skip_lines=1).schema()
    with pytest.raises(InputError, match="line 1 may be a row to score"):
        next(discovery.kept_columns(save(tmp_path, "who,what\nann,tea\n"), schema, ["a"]))


@pytest.mark.parametrize("columns", [(), ("label", "user")])
def test_a_file_may_hold_only_columns_that_are_kept(tmp_path, columns):
    schema = DataConfig(categorical=(Categorical(("user",)),), columns=columns).schema()
    [kept] = discovery.kept_columns(save(tmp_path, "user\nann\nbob\n"), schema, ["user"])
    assert kept["user"].to_pylist() == ["ann", "bob"]
