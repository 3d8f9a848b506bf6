"""Every format, packing and arrangement of files gives the rows of one plain CSV file."""

import bz2
import dataclasses
import gzip
import io
import json
import lzma
import os
import pickle
import tarfile
import zipfile

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

from recjax.data import Categorical, DataConfig, Dense
from recjax.data.sources import discovery
from recjax.data.sources.chunk import Request
from recjax.errors import InputError, TransientError
from recjax.storage import paths
from tests.data.samples import assert_same
from tests.data.test_text import read
from tests.storage import emulator

CONFIG = DataConfig(dense=(Dense(("price",)),), categorical=(Categorical(("user", "city")),))
FRAME = pl.DataFrame(
    {
        "label": [1, 0, 0, 1],
        "price": [1.5, None, 3.0, 4.25],
        "user": [2**60 + 1, -2, 3, 4],
        "city": ["São Paulo", "São Paulo", "a/b=c", None],
    }
)
CSV = FRAME.write_csv().encode()


def saved(write, frame=FRAME):
    write(frame, file := io.BytesIO())
    return file.getvalue()


def json_lines(frame=FRAME):
    rows = ({k.upper(): v for k, v in row.items() if v is not None} for row in frame.to_dicts())
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, data):
    return varint(number << 3 | 2) + varint(len(data)) + data


def feature(values):
    if isinstance(values[0], str):
        return field(1, b"".join(field(1, value.encode()) for value in values))
    if isinstance(values[0], float):
        return field(2, field(1, np.array(values, "<f4").tobytes()))
    return field(3, field(1, b"".join(varint(value % 2**64) for value in values)))


def tfrecord(frame=FRAME):
    def checked(data):
        return data + masked_crc32c(data).to_bytes(4, "little")

    result = b""
    for row in frame.to_dicts():
        lists = {
            k: v if isinstance(v, list) else [v] for k, v in row.items() if v not in (None, [])
        }
        entries = (field(1, field(1, k.encode()) + field(2, feature(v))) for k, v in lists.items())
        example = field(1, b"".join(entries))
        result += checked(len(example).to_bytes(8, "little")) + checked(example)
    return result


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def tarred(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
        for name, data in members.items():
            (entry := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return file.getvalue()


def npz(frame, file):
    arrays = frame.with_columns(pl.col("city").fill_null("")).to_dict()
    np.savez(
        file,
        **{
            k: v.to_numpy().astype(str if k == "city" else v.to_numpy().dtype)
            for k, v in arrays.items()
        },
    )


HALVES = FRAME[:2], FRAME[2:]
PARQUET, ARROW = saved(pl.DataFrame.write_parquet), saved(pl.DataFrame.write_ipc)
FORMS = {
    "csv": CSV,
    "bz2": bz2.compress(CSV),
    "xz": lzma.compress(CSV),
    "zst": b"".join(pa.compress(half.write_csv().encode(), "zstd", True) for half in HALVES),
    "lz4": pa.compress(CSV, "lz4", True),
    "zip": zipped({"a/": b"", "a/1.csv": CSV, "__MACOSX/a/._1.csv": b"?"}),
    "json": json_lines() + b"\n",
    "gz": gzip.compress(json_lines()),
    "tfrecord": tfrecord(),
    "tfrecord.gz": gzip.compress(tfrecord()),
    "parquet": PARQUET,
    "arrow": ARROW,
    "arrows": b"".join(saved(pl.DataFrame.write_ipc_stream, half) for half in HALVES),
    "npz": saved(npz),
}


@pytest.fixture(scope="module")
def clean():
    return read(FRAME, CONFIG)


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def refusal(path, config=CONFIG):
    with pytest.raises(InputError) as error:
        read(path, config)
    return str(error.value)


@pytest.mark.parametrize("form", FORMS)
def test_formats_under_any_name(form, tmp_path, clean):
    path = put(tmp_path / "a [1] *?%20#" / f"b[2] %41#?.{form}", FORMS[form])
    for source, chunk_bytes in [(path, 40), (path.parent, 2**20), (f"{path.parent}/b*", 2**20)]:
        assert_same(read(source, CONFIG, chunk_bytes), clean)
    kept = discovery.kept_columns(path, CONFIG.schema(), ["user"])
    assert [int(v) for part in kept for v in part["user"].to_pylist()] == FRAME["user"].to_list()
    assert "no column 'town'" in refusal(path, DataConfig(categorical=(Categorical(("town",)),)))


@pytest.mark.parametrize("form", list(FORMS)[1:])
def test_a_file_that_is_cut_short_is_named(form, tmp_path):
    assert f"rows.{form}" in refusal(put(tmp_path / f"rows.{form}", FORMS[form][:-25]))


@pytest.mark.parametrize("form", ["csv", "zst", "zip", "parquet", "arrow", "npz"])
@pytest.mark.parametrize("kind", [TransientError, PermissionError])
def test_a_failure_of_storage_is_never_blamed_on_the_file(form, kind, tmp_path, monkeypatch):
    path, left = put(tmp_path / f"rows.{form}", FORMS[form]), [0]

    def perform(operation, *arguments):
        left[0] -= 1
        if left[0] == 0:
            raise OSError(5, "Outage") if kind is TransientError else OSError(13, "Denied")
        return operation(*arguments)

    monkeypatch.setattr(paths, "_perform", perform)
    read(path, CONFIG)
    for number in range(1, 1 - left[0]):
        left[0] = number
        with pytest.raises(kind):
            read(path, CONFIG)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (PARQUET + PARQUET, "several files joined"),
        (saved(pl.DataFrame.write_parquet, FRAME[:1]) + PARQUET, "several files joined"),
        (ARROW + ARROW, "several files joined"),
        (gzip.compress(PARQUET), "compressed Parquet"),
        (zipped({"a": CSV, "b": CSV}), "zip archive of 2 files"),
        (tarred({"a": CSV}), "tar archive"),
        (zipped({"[Content_Types].xml": b""}), "workbook"),
        (b"Obj\x01\x04", "Avro"),
        (pickle.dumps([]), "pickle"),
        (FRAME.write_json().encode(), "one object a line"),
        (json_lines() + b"\n[1]\n", "line 6 is not a JSON object"),
        (json_lines() + b'\n{"LABEL": 2}\n', "line 6, column label"),
        (tfrecord().replace(b"a/b", b"a/c"), "damaged at record 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_their_cause(data, message, tmp_path):
    assert message in refusal(put(tmp_path / "rows", data))


def test_libsvm_is_named_unless_the_config_has_its_columns(tmp_path):
    path = put(tmp_path / "rows", b"1 3:1 9:0.5\n")
    config = DataConfig(columns=("label", "a"), delimiter=" ", categorical=(Categorical(("a",)),))
    assert "is libsvm" in refusal(path, config)
    assert read(path, dataclasses.replace(config, columns=("label", "a", "b")))[0].labels == [1]


def test_bad_json_lines_are_counted(tmp_path, clean):
    path = put(tmp_path / "rows", json_lines(HALVES[0]) + b"{\n" + json_lines(HALVES[1]))
    assert_same(read(path, CONFIG, skip_bad_rows=True), (clean[0], 1))


WRITERS = {
    "csv": lambda frame: frame.write_csv().encode(),
    "parquet": lambda frame: saved(pl.DataFrame.write_parquet, frame),
    "json": json_lines,
    "tfrecord": tfrecord,
}


@pytest.mark.parametrize("form", WRITERS)
def test_partition_keys_are_columns_and_small_files_share_a_chunk(form, tmp_path, clean):
    cities = ["S%C3%A3o Paulo"] * 2 + ["a%2Fb%3Dc", "__HIVE_DEFAULT_PARTITION__"]
    for row, city in enumerate(cities):
        path = tmp_path / f"user={row}/City={city}/part.{form}"
        put(path, WRITERS[form](FRAME.drop("city")[row]))
    assert_same(read(tmp_path, CONFIG), clean)
    request = Request(CONFIG.schema())
    [piece] = discovery.find(tmp_path, request).pieces()
    *others, last = piece(request)
    assert form == "tfrecord" or not others
    assert last.locate(last.num_rows - 1).startswith(f"{path}, ")


def test_a_bucket_with_placeholders_and_a_late_file(tmp_path, clean):
    with emulator.serve(tmp_path) as bucket:
        for name in ("raw/", "raw/day=1/", "raw/day=2/"):
            bucket.put(name, b"")
        bucket.put("raw/day=1/a.csv", HALVES[0].write_csv().encode())
        assert len(read(f"{bucket.url}/raw/", CONFIG)[0].labels) == 2
        bucket.put("raw/day=2/b.tsv", HALVES[1].write_csv(separator="\t").encode())
        for source, chunk_bytes in [("raw", 2**20), ("raw/*/*", 30)]:
            assert_same(read(f"{bucket.url}/{source}", CONFIG, chunk_bytes), clean)


def test_a_file_without_a_header_has_partition_keys(tmp_path):
    put(tmp_path / "user=7/part", b"1,2.5,9\n")
    config = dataclasses.replace(CONFIG, columns=("label", "price", "city", "user"))
    assert {k: v.tolist() for k, v in read(tmp_path, config)[0].ids.items()} == {
        "user": [7],
        "city": [9],
    }


def test_nothing_is_passed_over_without_a_word(tmp_path, caplog, clean):
    for name in ("a.csv", "b.json", "_c.csv", "day/d.csv", "_SUCCESS", ".a.csv.crc", "README"):
        put(tmp_path / name, CSV)
    assert_same(read(tmp_path, CONFIG), clean)
    [message] = caplog.messages
    assert "passed over: _c.csv, b.json, day." in message
    stat = os.stat(tmp_path / "a.csv")
    identity = [[str(tmp_path / "a.csv"), stat.st_size, stat.st_mtime_ns]]
    assert discovery.find(tmp_path, Request(CONFIG.schema())).identity == identity


def test_a_delta_table_gives_its_current_version(tmp_path, clean):
    deltalake = pytest.importorskip("deltalake")
    table, options = tmp_path / "table", {"partition_by": "city"}
    deltalake.write_deltalake(table, FRAME.reverse().drop("price").to_arrow(), **options)
    deltalake.write_deltalake(table, FRAME.drop("price")[1].to_arrow(), mode="overwrite")
    deltalake.DeltaTable(table).create_checkpoint()
    deltalake.write_deltalake(
        table, FRAME[[0, 2, 3]].to_arrow(), mode="append", schema_mode="merge"
    )
    table = table.rename(tmp_path / "a [1] %20#?")
    for source in (table, f"{table}/*/*.parquet"):
        batch, _ = read(source, CONFIG)
        order = [batch.ids["user"].tolist().index(user) for user in FRAME["user"]]
        assert len(batch.labels) == 4
        assert_same(
            (batch.ids["city"][order], batch.dense[order]), (clean[0].ids["city"], clean[0].dense)
        )
    log = table / "_delta_log" / f"{3:020d}.json"
    features = {f"{side}Features": ["deletionVectors"] for side in ("reader", "writer")}
    log.write_text(
        json.dumps({"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
    )
    assert "deletion vectors" in refusal(table)


def test_lists_in_tfrecords(tmp_path):
    frame = pl.DataFrame({"label": [1, 0, 1], "a": [[1, 2], [], [3]], "b": [["x"], [], ["y"]]})
    config = DataConfig(categorical=(Categorical(("a", "b"), bag_size=2),))
    assert_same(read(put(tmp_path / "rows", tfrecord(frame)), config), read(frame, config))


def test_a_flipped_bit_in_a_page_with_a_checksum_is_found(tmp_path):
    options = {"compression": "none", "write_page_checksum": True, "write_statistics": False}
    pq.write_table(FRAME.to_arrow(), path := tmp_path / "rows", **options)
    assert "as Parquet" in refusal(put(path, path.read_bytes().replace(b"a/b", b"a/c")))
