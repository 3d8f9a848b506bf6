"""Tables that start from a file of keys and vectors."""

import os
import pathlib

import numpy as np
import polars as pl
import pytest

import recjax
from recjax.config.loading import config_from_dict
from recjax.data import prepare
from recjax.training.resume import initial_vectors
from recjax.training.resume.trained_run import load_run
from recjax.training.state import Blueprint

ROWS = pl.DataFrame({"label": [0, 1] * 4, "item": [7, 3, 3, 9, 5, 7, 3, 9], "user": [1, 2] * 4})
VECTORS = pl.DataFrame(
    {"key": [3, 11, 7, 3], "vector": np.array([[0, 0], [1, 2], [3, 4], [5, 6.5]])}
)


def config(file, *overrides, **item):
    settings = {
        "data": {"categorical": [{"columns": ["item"], **item}, {"columns": ["user"]}]},
        "embeddings": {"dim": 2, "init_scale": 0, "tables": {"item": {"init_from": str(file)}}},
        "model": {"kind": "wide_deep", "top": [1]},
        "train": {"batch_size": 4},
    }
    return config_from_dict(settings, ["embeddings.kernel=xla", *overrides])


def rows_of(embed, transform, items):
    ids = transform.encode({"item": items, "user": [1] * len(items)}).ids["item"]
    return embed.read_rows("item", ids).tolist()


def load(config):
    cache = pathlib.Path(os.environ["XDG_CACHE_HOME"]) / "initial_vectors"
    transform = prepare(config.data, ROWS, cache, seed=0).transform
    embed = recjax.EmbeddingCollection(Blueprint(config, transform.features, 0).specs, kernel="xla")
    initial_vectors.load_vectors(config.embeddings, embed, transform)
    return embed, transform


@pytest.mark.parametrize(
    ("item", "unseen"),
    [
        ({}, [0, 0]),
        ({"encoding": "raw"}, [1, 2]),
        ({"encoding": "hash", "vocabulary_size": 1000}, [1, 2]),
        ({"encoding": "identity", "vocabulary_size": 12}, [1, 2]),
    ],
)
def test_each_vector_reaches_the_row_of_its_key(item, unseen, tmp_path, caplog):
    VECTORS.write_parquet(file := tmp_path / "items.parquet")
    rows = rows_of(*load(config(file, **item)), [3, 7, 9, 11])
    assert rows == [[5, 6.5], [3, 4], [0, 0], unseen]
    assert ("no vector for 2 of the 4 keys" in caplog.text) == (not item)


def test_a_spreadsheets_file_with_other_names_gives_the_same_rows(tmp_path):
    (file := tmp_path / "items.csv").write_text('\ufeffID;Emb\r\n3;"[5, 6.5]"\r\n7;[3 4]\r\n')
    settings = config(file, "embeddings.tables.item.init_columns=['id', 'emb']")
    assert rows_of(*load(settings), [3, 7]) == [[5, 6.5], [3, 4]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('key,vector\n3,"[1, 2, 3]"', "line 2.*not a vector of 2 numbers"),
        ('key,vector\n3,"[1, null]"', "lacks a number"),
        ("key,vector\n3,", "is empty"),
        ('id,vector\n3,"[1, 2]"', "no column 'key'"),
        ('key,vector\n4,"[1, 2]"', "none of the keys of table 'item'"),
    ],
)
def test_a_file_that_does_not_suit_the_table_is_refused(text, message, tmp_path):
    (file := tmp_path / "items.csv").write_text(text)
    with pytest.raises(recjax.InputError, match=message):
        load(config(file))


def test_a_missing_file_is_found_before_the_data_is_read(tmp_path):
    with pytest.raises(recjax.InputError, match="cannot start from its init_from"):
        recjax.train(config(tmp_path / "none.parquet"), tmp_path / "none.csv", tmp_path / "run")


def test_a_run_keeps_a_frozen_tables_vectors_and_resumes_without_the_file(tmp_path):
    VECTORS.write_parquet(file := tmp_path / "items.parquet")
    for steps in 2, 4:
        settings = config(file, "embeddings.tables.item.frozen=true", f"train.steps={steps}")
        recjax.train(settings, ROWS, tmp_path / "run")
        file.unlink(missing_ok=True)
    run = load_run(tmp_path / "run")
    assert rows_of(run.state.embed, run.transform, [3, 7, 9]) == [[5, 6.5], [3, 4], [0, 0]]
    assert run.state.step == 4 and run.state.embed.read_rows("user").any()
