"""The folders are written here, as HugeCTR's source lays them out; none is from a real run."""

import numpy as np
import pytest

import recjax
from recjax.compat import hugectr
from recjax.config.loading import config_from_dict

SIZES = {"a": 4, "b": 3, "a_b": 5}
CONFIG = config_from_dict(
    {
        "data": {
            "dense": [{"count": 1}],
            "categorical": [
                {"columns": list(SIZES), "encoding": "identity", "vocabulary_size": [4, 3, 5]}
            ],
        },
        "embeddings": {"dim": 2},
        "model": {"kind": "wide_deep", "top": [1], "deep": ["a", "b"], "wide": ["a_b"]},
    }
)


def rows_of(keys, dim):
    return (np.array(keys)[:, None] + np.arange(1, dim + 1) / 4).astype(np.float32)


def sparse_model(folder, keys, dim):
    folder.mkdir()
    np.array(keys, np.int64).tofile(folder / "key")
    rows_of(keys, dim).tofile(folder / "emb_vector")
    return folder


def collection(folder, tables, key_type):
    folder.mkdir()
    head = np.int32([len(tables), key_type == np.int64, 0, 0, 0, *tables])
    counts, dims = np.uint64([len(keys) for keys in tables.values()]), np.int32([2] * len(tables))
    (folder / "meta_data").write_bytes(head.tobytes() + counts.tobytes() + dims.tobytes())
    for table, keys in tables.items():
        (folder / f"key{table}").write_bytes(bytes(128) + np.array(keys, key_type).tobytes())
        (folder / f"weight{table}").write_bytes(bytes(128) + rows_of(keys, 2).tobytes())
    return folder


@pytest.fixture
def folders(tmp_path):
    deep = sparse_model(tmp_path / "wdl1_sparse_9.model", [6, 0, 4, 3], 2)
    return [sparse_model(tmp_path / "wdl0_sparse_9.model", [11, 7], 1), deep]


@pytest.fixture(scope="module")
def embed():
    tables = [recjax.TableSpec(n, SIZES[n], 2, optimizer=recjax.SGD(0.1)) for n in ("a", "b")]
    return recjax.EmbeddingCollection([recjax.FeatureSpec(t.name, t) for t in tables])


def test_keys_lose_their_slots_offset_and_unseen_rows_are_zero(folders, tmp_path):
    summary = recjax.import_weights(folders, tmp_path / "run", config=CONFIG)
    assert "3 table(s) with 6 rows" in summary and "afresh: the dense layers" in summary
    assert {name: a.tolist() for name, a in recjax.export_weights(tmp_path / "run").items()} == {
        "a": [[0.25, 0.5], [0, 0], [0, 0], [3.25, 3.5]],
        "b": [[4.25, 4.5], [0, 0], [6.25, 6.5]],
        "a_b:wide": [[7.25], [0], [0], [0], [11.25]],
    }


def test_hash_tables_take_only_the_saved_keys(tmp_path):
    folder = sparse_model(tmp_path / "deep", [2**40 + 5, 2**32 + 1, 1], 2)
    summary = recjax.import_weights(
        folder,
        tmp_path / "run",
        config=CONFIG,
        overrides=["embeddings.kind=hash"],
        slot_size_array=[2**40, 9, 9],
    )
    tables = recjax.export_weights(tmp_path / "run")
    assert (tables["a.keys"].tolist(), tables["b.keys"].tolist()) == ([1, 2**32 + 1], [5])
    np.testing.assert_array_equal(tables["a"], rows_of([1, 2**32 + 1], 2))
    assert "afresh: table a_b:wide" in summary and not len(tables["a_b:wide"])


@pytest.mark.parametrize("key_type", [np.uint32, np.int64])
def test_a_collections_keys_are_the_ids_of_its_tables(embed, tmp_path, key_type):
    folder = collection(tmp_path / "embedding_collection_0", {0: [3], 1: [2, 0, 1]}, key_type)
    assert hugectr.load_tables(embed, hugectr.read_folder(folder), SIZES) == {"a": 1, "b": 3}
    np.testing.assert_array_equal(embed.read_rows("b"), rows_of([0, 1, 2], 2))


@pytest.mark.parametrize(
    ("keys", "dim", "copies", "message"),
    [
        ([0, 7], 2, 1, "Key 7 .* no table of width 2"),
        ([-1], 2, 1, "Key -1 "),
        ([0], 3, 1, "no table of width 3"),
        ([1, 1], 2, 1, "repeat"),
        ([1], 2, 2, "Give each folder once"),
    ],
)
def test_no_row_is_dropped_or_overwritten(embed, tmp_path, keys, dim, copies, message):
    saved = hugectr.read_folder(sparse_model(tmp_path / "model", keys, dim))
    with pytest.raises(recjax.InputError, match=message):
        hugectr.load_tables(embed, saved * copies, SIZES)


def test_wrong_folders_and_settings_are_named(folders, tmp_path):
    def refused(message, weights=folders, **options):
        with pytest.raises(recjax.InputError, match=message):
            recjax.import_weights(weights, tmp_path / "run", **{"config": CONFIG} | options)

    refused("Give its --config", config=None)
    refused("neither emb_vector nor meta_data", tmp_path)
    refused("each of the config's 3", slot_size_array=[4, 3])
    fitted = (
        "data.categorical=[{columns=['a', 'b', 'a_b'], encoding='hash', vocabulary_size=[4,3,5]}]"
    )
    refused("numbers the values of 'a' anew", overrides=[fitted])
    (folders[1] / "emb_vector").write_bytes(bytes(28))
    refused("cut short")
