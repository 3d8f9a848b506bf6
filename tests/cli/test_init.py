"""`recjax init` on made-up tables."""

import dataclasses
import json
import shlex

import numpy as np
import polars as pl
import pytest

from recjax.cli.main import run
from recjax.config.loading import load_config
from recjax.data import prepare
from recjax.drafting import sample
from tests.data import samples

SIZE = 600


def shop():
    r = np.random.default_rng(0)
    item = r.integers(30, size=SIZE)
    clicked = (r.random(SIZE) < np.where(item % 2, 0.9, 0.1)).astype(int)
    return pl.DataFrame(
        {
            "row": np.arange(SIZE),
            "request": [f"r{i:x}" for i in r.permutation(SIZE)],
            "shop": "main",
            "seen_at": 1_700_000_000_000 + 600_000 * r.permutation(SIZE),
            "userId": r.integers(10**6, size=40)[r.integers(40, size=SIZE)],
            "slot": item * 7,
            "city": r.choice(["São Paulo", "New York", "Oslo"], SIZE),
            "age": pl.Series(r.integers(18, 80, SIZE)).scatter([3, 5], None),
            "price": r.lognormal(3, 1.5, SIZE).round(2),
            "tags": ["|".join(r.choice(list("abcdef"), r.integers(1, 4))) for _ in item],
            "history": [r.integers(30, size=r.integers(5)).tolist() for _ in item],
            "taste": r.normal(size=(SIZE, 3)).round(3).tolist(),
            "clicked": clicked,
        }
    )


def as_csv(frame, path, **options):
    lists = (pl.col(name) for name, kind in frame.schema.items() if kind == pl.List)
    texts = (c.map_elements(lambda v: json.dumps(v.to_list()), pl.String) for c in lists)
    frame.with_columns(texts).write_csv(path, **options)


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def init(data, *flags, label="clicked", output="a.toml"):
    assert run(["init", f"--data={data}", f"--label={label}", f"--output={output}", *flags]) == 0
    config = load_config(output)
    return config, prepare(config.data, data, "cache", seed=0)


def test_roles_are_the_same_in_every_format(capsys):
    shop().write_parquet("a.parquet")
    config, data = init("a.parquet")
    schema = config.data.schema()
    assert [(c.name, c.log, c.fill) for c in schema.dense] == [
        ("age", False, "mean"),
        ("price", True, "mean"),
        *((f"taste[{i}]", False, "mean") for i in range(3)),
    ]
    assert {f.name: f.bag_size for f in data.features} == {
        **dict.fromkeys(["seen_at_hour", "seen_at_weekday", "userId", "slot", "city"], 1),
        **{"tags": 3, "history": 4, "age_bucket": 1, "price_bucket": 1},
    }
    assert (config.data.split, schema.time, schema.time_unit) == ("time", "seen_at", "ms")
    out, err = capsys.readouterr()
    assert 'id: "row", "request".' in out and 'sample: "shop".' in out and not err
    as_csv(shop(), "a.csv")
    shop().write_ndjson("a.jsonl")
    for name in ("a.csv", "a.jsonl"):
        assert init(name, output=f"{name}.toml")[1].fingerprint == data.fingerprint


def test_the_printed_command_learns(capsys, tmp_path):
    shop().select("slot", "city", "clicked").write_csv("my clicks.csv")
    init("my clicks.csv")
    program, *arguments = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert program == "recjax" and run(arguments) == 0
    assert json.loads((tmp_path / "runs/a/result.json").read_text())["auc"] > 0.8


def test_a_european_spreadsheet():
    frame = shop().select("city", "age", "price", "clicked")
    frame.write_parquet("a.parquet")
    text = "Clicks\n" + frame.write_csv(separator=";", decimal_comma=True, null_value="NA")
    with open("a.csv", "w", encoding="cp1252") as file:
        file.write(text)
    _, found = init("a.csv", "--set=data.encoding=cp1252", "--set=data.skip_lines=1")
    _, expected = init("a.parquet", output="b.toml")
    samples.assert_same(samples.whole(found.train), samples.whole(expected.train))


@pytest.mark.parametrize("form", ["%Y-%m-%dT%H:%M:%SZ", "%d.%m.%Y %H:%M", "%m/%d/%Y", "%y%m%d%H"])
def test_the_latest_rows_are_held_out_however_times_are_written(form):
    hours = np.random.default_rng(0).permutation(SIZE)
    times = pl.Series(np.datetime64("2024-02-20", "ms") + hours * np.timedelta64(1, "h"))
    frame = pl.DataFrame({"time": times.dt.strftime(form), "clicked": hours >= 0.8 * SIZE})
    frame.write_csv("a.csv")
    _, data = init("a.csv")
    assert samples.whole(data.eval).labels.all() and not samples.whole(data.train).labels.any()


def test_names_stay_text(tmp_path):
    names = ['a"]\n[train]\nsteps = 0 #', "b\\\x7f\x1b[2J\u2028", "😀 = 1", "c\rd"]
    frame = shop().select("city", "shop", "price", "clicked")
    frame.columns = names
    frame.write_parquet("a\n.parquet")
    config, _ = init("a\n.parquet", label=names[3])
    assert config.data.schema().inputs == (names[2], names[0])
    assert (config.data.label, config.train.steps) == (names[3], None)
    assert (tmp_path / "a.toml").read_text().replace("\n", "").isprintable()


def test_warnings(capsys):
    odd = pl.col("age").cast(pl.String).replace("20", "twenty")
    shop().select("city", "clicked", odd, spent=pl.col("price") * pl.col("clicked")).write_csv("a")
    init("a")
    odd, leak = capsys.readouterr().err.splitlines()
    assert '"spent" gives "clicked" away' in leak and 'because of "twenty"' in odd


def test_kinds_of_labels():
    r = np.random.default_rng(0)
    choices = {
        "income": [">50K", ">50K.", "<=50K", "<=50K", "<=50K."],
        "liked": ["Yes", "Yes", "no", None],
        "sign": [-1, 1],
        "flag": [True, False],
        "rate": [0.0, 0.25, 1.0],
        "stars": [1, 3, 5],
    }
    drawn = {name: [v[i] for i in r.integers(len(v), size=SIZE)] for name, v in choices.items()}
    shop().select("city").hstack(pl.DataFrame(drawn)).write_csv("a.csv")
    config, _ = init("a.csv", *(f"--label={name}" for name in list(choices)[1:]), label="income")
    assert [(x.kind, x.positive, x.optional) for x in config.data.schema().labels] == [
        ("binary", (">50K", ">50K."), False),
        ("binary", ("Yes",), True),
        ("binary", ("1",), False),
        ("binary", (), False),
        ("soft", (), False),
        ("numeric", (), False),
    ]


@pytest.mark.parametrize(
    ("by", "split"), [("row", "tail"), ("clicked", "random"), ("userId", "random")]
)
def test_sorted_rows_are_split_at_random(by, split):
    shop().sort(by).select("userId", "clicked").write_csv("a.csv")
    assert init("a.csv")[0].data.split == split


def test_files_without_a_header(tmp_path):
    shop().select("city", "clicked").write_csv("a.csv", include_header=False)
    config, data = init("a.csv", label="column_2")
    assert config.data.columns == ("column_1", "column_2")
    assert data.train.num_rows + data.eval.num_rows == SIZE
    config, _ = init("a.csv", '--set=data.columns=["city", "clicked"]', output="b.toml")
    assert config.data.feature_names == ("city",)
    samples.write(tmp_path / "criteo", samples.criteo_rows(50))
    assert init("criteo", label="label", output="c.toml")[0].data.columns == samples.CRITEO_COLUMNS


def test_the_sample_is_bounded_and_spread(monkeypatch):
    frame = pl.DataFrame({"clicked": np.arange(2**13) % 2, "day": np.arange(2**13) >> 10})
    frame.write_parquet("days", partition_by="day")
    monkeypatch.setattr(sample, "CHUNK_BYTES", 1024)
    monkeypatch.setattr(sample, "MAX_ROWS", 1000)
    schema = dataclasses.replace(samples.CRITEO.schema(), label="clicked", dense=(), sparse=())
    found = sample.read("days", schema, ["clicked"])
    assert (found.num_rows, found.is_whole) == (1024, False)
    assert found.columns["day"].unique().to_pylist() == list(range(8))
    config, _ = init("days")
    assert (config.train.epochs, config.schedule.decay_steps) == (1, 0)


def test_ids_with_weights():
    pairs = [f"{i % 7}:0.5|{i % 3}:2" for i in range(SIZE)]
    maps = [json.dumps({"x": 0.5, str(i % 5): 1}) for i in range(SIZE)]
    shop().select("clicked", a=pl.Series(pairs), b=pl.Series(maps)).write_csv("a.csv")
    assert [(f.weighted, f.vocabulary_size) for f in init("a.csv")[1].features] == [
        (True, 8),
        (True, 7),
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--label=clickd", "Did you mean 'clicked'"),
        ("--label=city", "3 different value(s)"),
        ("--label=shop", "1 different value(s)"),
        ("--label=clicked --label=Clicked", "twice"),
        ("--label=clicked --set=train.steps=1", "Edit the config"),
        ("--label=clicked --set=data.encoding=x", "data.encoding"),
        ("--label=clicked --output=a.csv", "end a.csv in .toml"),
        ("--label=clicked --output=mine.toml", "exists"),
    ],
)
def test_a_mistake_writes_nothing(flags, message, tmp_path, capsys):
    shop().select("city", "shop", "clicked").write_csv("a.csv")
    (tmp_path / "mine.toml").write_text("mine")
    assert run(["init", "--data=a.csv", "--output=a.toml", *flags.split()]) == 2
    assert message in capsys.readouterr().err
    assert len(list(tmp_path.iterdir())) == 2 and (tmp_path / "mine.toml").read_text() == "mine"
