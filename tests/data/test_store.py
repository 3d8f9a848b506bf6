import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import recjax
from recjax.data import Categorical, DataConfig, Dense
from recjax.data.sources import parquet
from tests.data import samples

PLAIN = {"use_dictionary": False, "compression": "none", "write_statistics": False}


def read_plain(path, num_rows, **options):
    arrays = [np.arange(num_rows, dtype=np.float32), np.arange(num_rows) - 2**40]
    schema = pa.schema([("x", pa.float32(), False), ("id", pa.int64(), False)])
    pq.write_table(pa.table(arrays, schema=schema), path, **(PLAIN | options))
    return parquet.read_plain_columns(str(path), pq.read_metadata(path).row_group(0)), arrays


@pytest.mark.parametrize("num_rows", [1, 7, 8, 15, 16, 1023, 1024, 2048, 16384])
def test_plain_pages_are_taken_as_they_lie(num_rows, tmp_path):
    for version in ("1.0", "2.0"):
        samples.assert_same(*read_plain(tmp_path / "a", num_rows, data_page_version=version))


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "snappy"},
        {"use_dictionary": True},
        {"use_byte_stream_split": True},
        {"data_page_size": 4000, "write_batch_size": 100},
    ],
)
def test_other_pages_are_left_to_arrow(options, tmp_path):
    assert read_plain(tmp_path / "a", 1000, **options)[0] is None


def test_rewritten_files_give_the_same_rows_or_an_error(tmp_path):
    source = samples.write(tmp_path / "raw.tsv", samples.criteo_rows(14))
    rows = samples.whole(recjax.preprocess(samples.CRITEO, source, tmp_path / "out").train)
    table = pq.read_table(path := tmp_path / "out/train/part-00000.parquet")

    def reread(table, **options):
        pq.write_table(table, path, **options)
        return samples.whole(recjax.load_preprocessed(tmp_path / "out").train)

    samples.assert_same(reread(table, compression="zstd"), rows)
    for changed, group_rows in [(table[1:], None), (table.drop(["I3"]), None), (table, 5)]:
        with pytest.raises(recjax.InputError, match="not the file that was written"):
            reread(changed, row_group_size=group_rows)


@pytest.mark.parametrize("has_bags", [False, True])
def test_a_flipped_bit_changes_no_row_unnoticed(has_bags, tmp_path):
    random = np.random.default_rng(0)
    rows = {name: random.integers(2, size=200) for name in ("label", "x", "w", "b")}
    rows["a"] = [list(range(1 + has_bags * (i % 3))) for i in range(200)]
    groups = (Categorical(("a",), bag_size=1 + 2 * has_bags), Categorical(("b",), encoding="raw"))
    config = DataConfig(dense=(Dense(("x",)),), categorical=groups, weight="w", eval_fraction=0.5)
    clean = samples.whole(recjax.preprocess(config, rows, tmp_path / "out").eval)
    path, num_noticed = tmp_path / "out/eval/part-00000.parquet", 0
    original = path.read_bytes()
    for bit in random.integers(8 * len(original), size=100):
        damaged = bytearray(original)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        try:
            samples.assert_same(
                samples.whole(recjax.load_preprocessed(path.parents[1]).eval), clean
            )
        except recjax.InputError as error:
            num_noticed += 1
            assert str(path) in str(error)
    assert num_noticed > 50
