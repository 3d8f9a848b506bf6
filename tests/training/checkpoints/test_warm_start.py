"""A new model takes what it can use of an old one."""

import numpy as np
import pytest

from recjax.config.loading import config_from_dict
from recjax.embeddings.initial_values import initial_rows
from recjax.errors import InputError
from recjax.training.loop import train
from recjax.training.observers import Observer
from recjax.training.resume.trained_run import load_run


class Started(Exception):
    pass


class StopAtStart(Observer):
    def on_warm_start(self, warm_start):
        self.warm_start = warm_start

    def on_start(self, state, data, step, last_step):
        self.state, self.data = state, data
        raise Started


def config(*overrides, added=()):
    categorical = [
        {"columns": ["word", "small", *added]},
        {"columns": ["number"], "type": "integer", "encoding": "identity", "vocabulary_size": 7},
        {"columns": ["key"], "type": "integer", "encoding": "raw"},
        {"columns": ["bucket"], "encoding": "hash", "vocabulary_size": 5},
    ]
    for override in overrides:
        if isinstance(override, tuple):
            categorical[override[0]]["vocabulary_size"] = override[1]
    settings = {
        "data": {"dense": [{"columns": ["x"]}], "categorical": categorical},
        "embeddings": {"dim": 4, "kernel": "xla"},
        "model": {"bottom": [4], "top": [3, 1]},
        "optimizer": {"kind": "adagrad", "learning_rate": 0.5, "initial_accumulator": 0.1},
        "train": {"batch_size": 8},
    }
    return config_from_dict(settings, [each for each in overrides if isinstance(each, str)])


def write_rows(path, words):
    rows = [
        f"{i % 2},{i / 9},w{w},s{w % 3},e{i % 2},{i % 7},{2**40 + i % 5},b{i}"
        for i, w in enumerate(words)
    ]
    path.write_text("\n".join(["label,x,word,small,extra,number,key,bucket", *rows]))
    return str(path)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """Its `word` and `key` are offloaded. Some of its words are gone from the new rows."""
    folder = tmp_path_factory.mktemp("old")
    data = write_rows(folder / "old.csv", [*range(20), 3, 3, 4, 5])
    train(config("embeddings.cache_fraction=0.5"), data, folder / "run")
    return folder / "run", write_rows(folder / "new.csv", [*range(10, 40), 12, 14, 38, 38])


def start(old, workdir, *overrides, **options):
    observer = StopAtStart()
    with pytest.raises(Started):
        train(
            config(f"checkpoint.warm_start={old[0]}", *overrides, **options),
            old[1],
            workdir,
            observers=[observer],
        )
    return observer


def test_rows_follow_their_values_into_a_larger_model(old, tmp_path):
    then = load_run(old[0])
    new = start(
        old,
        tmp_path,
        (1, 11),
        "seed=1",
        "sharding.strategy=column",
        "checkpoint.warm_start_skip=['bucket']",
        added=["extra"],
    )
    embed, transform = new.state.embed, new.data.transform

    def rows_of(embed, transform, table, texts):
        others = {"x": 0, "word": "", "small": "", "extra": "", "number": 0, "key": 0, "bucket": ""}
        ids = transform.encode([others | {table: text} for text in texts]).ids[table]
        return embed.read_rows(table, ids.ravel()), ids.ravel()

    for table, texts in (
        ("word", [f"w{i}" for i in range(10, 20)]),
        ("small", ["s0", "s1", "s2", "?"]),
    ):
        now, before = (
            rows_of(embed, transform, table, texts),
            rows_of(then.state.embed, then.transform, table, texts),
        )
        np.testing.assert_array_equal(now[0], before[0])
        assert np.array_equal(now[1], before[1]) == (table == "small")  # Only words have new ids.
    np.testing.assert_array_equal(
        embed.read_rows("number")[:7], then.state.embed.read_rows("number")
    )
    np.testing.assert_array_equal(embed.keys("key"), 2**40 + np.arange(5))
    np.testing.assert_array_equal(embed.read_rows("key"), then.state.embed.read_rows("key"))

    def initial(table, ids):
        return initial_rows(1, table, np.asarray(ids), dim=4, scale=embed.table_spec(table).scale)

    new_words = rows_of(embed, transform, "word", [f"w{i}" for i in range(20, 40)])[1]
    for table, ids in (
        ("word", new_words),
        ("number", range(7, 11)),
        ("extra", [1, 2]),
        ("bucket", range(5)),
    ):
        np.testing.assert_array_equal(embed.read_rows(table, np.asarray(ids)), initial(table, ids))
    for table in "word", "key":
        assert (
            new.state.row_optimizer.read_state(embed, table, "accumulator") == np.float32(0.1)
        ).all()

    assert new.state.step == 0
    assert new.warm_start.new == ["extra", "bucket", "model.top.layers.0.kernel"]
    kernels = (s.model.bottom.layers[0].kernel[...] for s in (new.state, then.state))
    np.testing.assert_array_equal(*kernels)


def test_an_offloaded_row_that_was_never_looked_up_follows_its_value_too(old, tmp_path):
    settings = config("embeddings.cache_fraction=0.5", "train.steps=0")
    train(settings, str(old[0].parent / "old.csv"), tmp_path / "untrained")
    then = load_run(tmp_path / "untrained")
    new = start((tmp_path / "untrained", old[1]), tmp_path / "new", "seed=1")
    shared, *places = np.intersect1d(
        then.transform.keys("word"), new.data.transform.keys("word"), return_indices=True
    )
    assert len(shared) == 10
    np.testing.assert_array_equal(
        new.state.embed.read_rows("word", 1 + places[1]),
        then.state.embed.read_rows("word", 1 + places[0]),
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ((3, 6), "'bucket' cannot start warm: it had a hash of 5, and now has 6"),
        ("checkpoint.warm_start_skip=['wrd']", "Did you mean 'word'"),
        ("checkpoint.warm_start_step=1", r"no checkpoint of step 1; it has \[3\]"),
    ],
)
def test_rows_that_would_mean_other_things_are_refused(old, tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        start(old, tmp_path, override)


def test_resuming_on_another_vocabulary_points_to_warm_start(old):
    with pytest.raises(InputError, match=r"other vocabularies.*checkpoint\.warm_start"):
        train(config(), old[1], old[0])
