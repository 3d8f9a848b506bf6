"""Search, the two-tower loss, the metrics and served top-k, against plain NumPy."""

import dataclasses

import jax
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from flax import nnx
from scipy.special import logsumexp

import recjax
from recjax.cli.main import run
from recjax.config.loading import config_from_dict
from recjax.embeddings import search
from recjax.serving.output_files import write_outputs
from recjax.serving.retrieval import ItemIndex
from recjax.tasks.catalogue import Catalogue
from recjax.tasks.objective import inputs_of
from recjax.training.resume.trained_run import load_run

K = 5


@pytest.mark.parametrize(("size", "k"), [(6, 3), (6, 31), (160, 7)], ids=["few", "all", "blocks"])
def test_top_k_orders_by_score_and_then_number_and_leaves_items_out(size, k):
    """Nine queries take the five chunks in pairs, so the last pair overlaps. Ties are common."""
    rng, count = np.random.default_rng(0), 5 * size - 2
    queries, items = (rng.integers(-3, 4, size=(n, 3)).astype("f4") for n in (9, 5 * size))
    orders = np.argsort(-queries @ items[:count].T, kind="stable")
    exclude = np.c_[orders[:, [0, 2]], rng.integers(-1, count, size=(9, 4))].astype("i4")
    scores, found = jax.jit(search.top_k, static_argnums=3)(
        queries, items.reshape(5, size, 3), count, k, exclude
    )
    for row, order in enumerate(orders):
        best = [i for i in order if i not in exclude[row]][:k]
        assert found[row].tolist() == best + [-1] * (k - len(best))
        assert scores[row][: len(best)].tolist() == (items[best] @ queries[row]).tolist()


def test_what_is_no_id_does_not_stand_for_item_0():
    data = {"categorical": [{"columns": ["item"], "type": "integer"}], "catalogue": ["item"]}
    schema, keys = config_from_dict({"data": data}).data.schema(), np.arange(2)
    index = ItemIndex(schema, jax.devices()[0], keys.astype(object), keys, np.eye(2, dtype="f4"))
    found = index.top_k(np.array([[2, 1]], "f4"), 2, [[None, "", "tea"]], None)
    assert found.items.tolist() == [[0, 1]]
    with pytest.raises(recjax.InputError, match="Row 1 has no item"):
        index.with_items([None], np.ones((1, 2), "f4"))


def test_a_row_with_the_label_0_brings_no_candidates():
    data = {"categorical": [{"columns": ["user", "item"]}], "catalogue": ["item"]}
    task = config_from_dict({"data": data, "task": {"kind": "two_tower"}}).create_task()
    ids, labels = {"item": np.arange(3, dtype="i4")}, np.array([1, 0, 1], "f4")
    batch = recjax.Batch(np.zeros((3, 0), "f4"), ids, labels, np.ones(3, bool))
    draw = recjax.Draw(0, 0, range(3), {}, Catalogue("item", batch, labels))
    assert task.sample(batch, draw).targets["candidates"].tolist() == [[0], [-1], [2]]


def test_items_beyond_int64_are_written(tmp_path):
    items = np.array([[None, None], [2**63 + 1, 1]], object)
    chunks = {"item": items[:1]}, {"item": items[1:]}
    write_outputs(tmp_path / "found.parquet", chunks, id_type=pa.uint64())
    assert pl.read_parquet(tmp_path / "found.parquet")["item"].to_list() == items.tolist()


class Keep(recjax.Observer):
    def on_rows(self, step, rows):
        self.rows = rows


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A user mostly buys from one of four shelves."""
    folder, rng = tmp_path_factory.mktemp("shop"), np.random.default_rng(0)
    users = rng.integers(30, size=600)
    items = np.where(rng.random(600) < 0.8, users % 4, 0) + 4 * rng.integers(8, size=600)
    names = [f"=é{item}" for item in range(32)]
    log = pl.DataFrame({"user": users, "item": [names[i] for i in items], "time": np.arange(600)})
    log.write_parquet(folder / "log.parquet")
    shelves = {"item": names, "shelf": np.arange(32) % 4, "price": np.arange(32) / 32}
    pl.DataFrame(shelves).write_parquet(folder / "items.parquet")
    data = {
        "label": "",
        "categorical": [{"columns": ["user", "item", "shelf"]}],
        "dense": [{"columns": ["price"]}],
        "side_tables": [{"data": "items.parquet", "key": "item", "columns": ["shelf", "price"]}],
        "catalogue": ["item"],
        "group": "user",
        "time": "time",
        "history": {"features": ["item"], "length": 3},
        "eval_fraction": 0.1,
    }
    settings = {
        "data": data,
        "task": {"kind": "two_tower", "settings": {"k": [K], "exclude_seen": True}},
        "embeddings": {"dim": 4, "kernel": "xla"},
        "optimizer": {"kind": "adagrad", "learning_rate": 0.1},
        "train": {"batch_size": 36, "epochs": 4},
    }
    keep = Keep()
    result = recjax.train(config_from_dict(settings), folder, folder / "_run", observers=[keep])
    recjax.export(folder / "_run", folder / "_model")
    events = log.to_dicts()
    queries = [
        event | {"item_history": [e["item"] for e in events[:i] if e["user"] == event["user"]][-3:]}
        for i, event in enumerate(events)
    ][540:]
    queries.sort(key=lambda event: event["user"])
    return folder, queries, keep.rows, result, log[:540]


def test_served_top_k_and_the_metrics_equal_the_evaluations(shop):
    folder, queries, rows, result, training = shop
    seen = [each["item_history"] for each in queries]
    found = recjax.Predictor(folder / "_model").top_k(queries, K, exclude=seen)
    names = np.array(load_run(folder / "_run").transform.catalogue.rows["item"].to_pylist())
    assert found.items.tolist() == names[rows["found"]].tolist()

    def rank(item, listed):
        return list(listed).index(item) + 1 if item in listed else np.inf

    ranks = np.array([rank(q["item"], own) for q, own in zip(queries, found.items, strict=True)])
    counts = dict(training["item"].value_counts().iter_rows())
    popular = sorted(names, key=lambda name: -counts[name])
    plain = [
        rank(q["item"], [n for n in popular if n not in q["item_history"]][:K]) for q in queries
    ]
    expected = {
        f"recall@{K}": np.mean(ranks <= K),
        f"ndcg@{K}": np.mean(1 / np.log2(ranks + 1)),
        "mrr": np.mean(1 / ranks),
        f"coverage@{K}": len(set(found.items.flat)) / len(names),
        f"popularity/recall@{K}": np.mean(np.array(plain) <= K),
    }
    assert {name: result[name] for name in expected} == pytest.approx(expected)
    assert result[f"recall@{K}"] > result[f"popularity/recall@{K}"]


def test_the_loss_is_a_corrected_softmax_over_the_batch_without_accidental_hits(shop):
    folder, queries, _, _, training = shop
    run = load_run(folder / "_run")
    embed, task = run.state.embed, run.blueprint.task
    draw = recjax.Draw(0, 0, range(len(queries)), {}, Catalogue.of(run.transform))
    batch = task.sample(dataclasses.replace(run.transform.encode(queries), groups=None), draw)
    losses = nnx.jit(
        lambda embed, model: task.losses(model, inputs_of((), batch, embed(batch.ids)[0]), batch)
    )(embed, run.state.model)["loss"]

    predictor, items = recjax.Predictor(folder / "_model"), np.array([q["item"] for q in queries])
    users, vectors = (predictor.predict(queries, signature=name) for name in ("query", "item"))
    counts = dict(training["item"].value_counts().iter_rows())
    logits = users @ vectors.T - np.log([counts[item] / len(training) for item in items])
    logits[(items[:, None] == items) & ~np.eye(len(items), dtype=bool)] = -np.inf
    np.testing.assert_allclose(losses, logsumexp(logits, axis=1) - logits.diagonal(), 0, 1e-5)


def test_a_new_item_is_found_by_its_features_and_faiss_agrees(shop):
    folder, queries, *_ = shop
    predictor, query = recjax.Predictor(folder / "_model"), {"user": 1, "item_history": []}
    assert predictor.top_k(query, 40).items[0, 32:].tolist() == [None] * 8
    predictor.add_items([{"item": f"new{n}", "shelf": n, "price": 0.5} for n in (1, 2)])
    ranked = predictor.top_k(query, 40).items[0].tolist()
    assert ranked.index("new1") < ranked.index("new2") < 34
    seen = [each["item_history"] for each in queries]
    exact, by_faiss = (predictor.top_k(queries, K, exclude=seen, nprobe=n) for n in (None, 9))
    np.testing.assert_allclose(by_faiss.scores, exact.scores, 0, 1e-5)
    assert np.mean(by_faiss.items == exact.items) > 0.99
    with pytest.raises(recjax.InputError, match="a list of items for each of the 1 row"):
        predictor.top_k(query, exclude=["=é1"])


def test_the_command_writes_items_as_text_and_vectors_as_lists(shop, tmp_path):
    folder, queries, *_ = shop
    pl.DataFrame(queries).write_parquet(rows := tmp_path / "rows.parquet")
    predictor, common = recjax.Predictor(folder / "_model"), ["predict", f"--model={folder}/_model"]
    found = predictor.top_k(queries, 2, exclude=[each["item_history"] for each in queries])
    for name in "found.csv", "found.parquet":
        flags = f"--input={rows}", f"--output={tmp_path / name}", "--exclude=item_history"
        assert not run([*common, *flags, "--top_k=2", "--keep=user"])
    assert pl.read_parquet(tmp_path / "found.parquet")["item"].to_list() == found.items.tolist()
    sheet = pl.read_csv(tmp_path / "found.csv")
    assert sheet.columns == ["user", "item_0", "item_1", "score_0", "score_1"]
    assert sheet["item_1"].to_list() == ["'" + item for item in found.items[:, 1]]

    flags = f"--input={folder}/items.parquet", f"--output={tmp_path}/items.parquet", "--keep=item"
    assert not run([*common, *flags, "--signature=item"])
    written = pl.read_parquet(tmp_path / "items.parquet")
    expected = predictor.predict(written, signature="item")
    np.testing.assert_allclose(written["vector"].to_list(), expected, 0, 1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("movielens_two_tower data.catalogue=none", "needs data.catalogue"),
        ("movielens_two_tower task.settings.exclude_seen=true", "see data.history"),
        ("amazon_sasrec task={kind='two_tower'} model={}", "A packed row holds several users"),
        ("amazon_sasrec model={}", "needs a sequence encoder"),
        ("amazon_sasrec data.history.packed=false", "packed = true"),
        ("amazon_sasrec task.settings.times=true", "makes no use of"),
        ("amazon_sasrec task.settings.softmax=full embeddings.kind=hash", "hash table of items"),
        ("amazon_din embeddings.features={}", 'combiner = "none"'),
    ],
)
def test_mistakes_are_named_before_the_data_is_opened(settings, message, tmp_path):
    name, *overrides = settings.split()
    with pytest.raises(recjax.InputError, match=message):
        recjax.train(recjax.load_config(name, overrides), tmp_path / "absent", tmp_path)
