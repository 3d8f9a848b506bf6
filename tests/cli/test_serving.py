import shutil

import numpy as np
import polars as pl
import pytest

import recjax
from recjax.cli.main import run
from recjax.config.loading import config_from_dict
from recjax.serving.folder import Export
from tests import processes
from tests.serving.make_stored_export import SETTINGS, Scores, made_up_rows
from tests.serving.redis_server import PASSWORD, RedisServer
from tests.serving.samples import assert_close


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder with `data`, `run`, `model` and the held-out `rows.csv`, and those rows' scores."""
    folder, trainer = tmp_path_factory.mktemp("serving"), Scores()
    config = config_from_dict(SETTINGS | {"model": {"kind": "wide_deep", "top": [4, 1]}})
    rows = made_up_rows(200)
    rows.tail(50).drop("label").write_csv(folder / "rows.csv")
    recjax.preprocess(config.data, rows, folder / "data")
    recjax.train(config, folder / "data", folder / "run", observers=[trainer])
    assert run(["export", f"--workdir={folder / 'run'}", f"--output={folder / 'model'}"]) == 0
    return folder, trainer.probabilities


@pytest.fixture
def expected(trained, monkeypatch):
    monkeypatch.chdir(trained[0])
    return trained[1]


def predict(output, *flags):
    assert run(["predict", f"--output={output}", *flags]) == 0
    assert output.read_text().startswith("probability\n")
    return np.loadtxt(output, np.float32, skiprows=1)


def test_predict_gives_the_trainers_scores_in_order(expected, tmp_path, capsys):
    for source in ("rows.csv", "data"):
        assert_close(predict(tmp_path / "out.csv", "--model=model", f"--input={source}"), expected)
        assert "Wrote 50 probabilities" in (printed := capsys.readouterr().out)
        assert "cache hit rate" in printed


def test_kept_columns_are_no_formulas_and_unseen_values_are_counted(expected, tmp_path, capsys):
    notes = ["=1+1", " @x", "-1.50", "-A1", "007", 'a,"b"\nc', None, "\t=1", "+1", "é"]
    rows = pl.read_csv("rows.csv", infer_schema=False)[:10].with_columns(
        pl.Series("=note", notes),
        probability=pl.lit("old"),
        city=pl.Series(["Bern"] * 7 + ["Oslo"] * 3),
        user=pl.lit("new"),
        tags=pl.lit("red|odd"),
        strengths=pl.lit("1|2"),
    )
    (folder := tmp_path / "rows").mkdir()
    pl.concat([rows] * 420).write_csv(folder / "a.csv")
    rows.write_parquet(folder / "b.parquet")
    flags = f"--input={folder}", f"--output={tmp_path / 'out.csv'}", "--keep==note"
    assert run(["predict", "--model=model", *flags, "--keep=probability"]) == 0
    found = pl.read_csv(tmp_path / "out.csv", infer_schema=False)
    assert found.columns == ["'=note", "probability_input", "probability"]
    safe = ["'=1+1", "' @x", "-1.50", "'-A1", "007", 'a,"b"\nc', None, "'\t=1", "+1", "é"]
    assert found["'=note"].to_list() == safe * 421
    scores = found["probability"].cast(pl.Float32).to_numpy().reshape(-1, 10)
    assert_close(scores, np.tile(recjax.Predictor("model").predict(rows), (421, 1)))
    assert capsys.readouterr().out.splitlines()[1:] == [
        "9,683 of 16,840 values were unseen in training, or too rare:",
        "  user: 4,210 of 4,210",
        "  tags: 4,210 of 8,420",
        "  city: 1,263 of 4,210",
    ]


def test_export_fills_a_store_and_prints_no_password(expected, tmp_path, capsys):
    model = f"--model={tmp_path / 'half'}"
    with RedisServer() as server:
        store = f"--store={server.url}"
        server.kill()
        flags = ["--workdir=run", f"--output={tmp_path / 'half'}", "--dtype=float16", "--step=10"]
        assert run(["export", *flags, store]) == 75
        server.start()
        assert run(["predict", model, "--input=rows.csv", "--output=out.csv", store]) == 2
        assert run(["export", model, store.replace(PASSWORD, "wrong")]) == 2
        assert run(["export", model, store.removesuffix("/0") + "/99"]) == 2
        assert (
            run(["predict", model, "--input=rows.csv", "--output=o.csv", "--store=rocksdb:no"]) == 2
        )
        assert run(["export", model, store]) == 0
        scores = predict(tmp_path / "out.csv", model, "--input=rows.csv", store)
    assert 0 < abs(scores - expected).max() < 1e-3
    printed = "".join(capsys.readouterr())
    assert "The export is complete" in printed
    assert "holds no model's rows" in printed
    assert PASSWORD not in printed


def test_a_bad_row_leaves_the_output_as_it_was(expected, tmp_path, capsys):
    rows = pl.read_csv("rows.csv", infer_schema=False)
    rows[40, "price"] = "cheap"
    rows.write_csv(tmp_path / "bad.csv")
    (output := tmp_path / "out.csv").write_text("earlier")
    flags = "--model=model", f"--input={tmp_path / 'bad.csv'}", f"--output={output}"
    assert run(["predict", *flags]) == 2
    assert "line 42, column price" in capsys.readouterr().err
    assert output.read_text() == "earlier"
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("export --workdir=run --output=model", "not an empty folder"),
        ("export --workdir=data --output=new", "no checkpoint"),
        ("export --workdir=run --output=new --step=3", "no checkpoint of step 3"),
        ("export --workdir=run --output=new --store=rocks:x", "A store is"),
        ("export --model=model --store=rocksdb:x --dtype=int8", "--dtype"),
        ("predict --model=run --input=rows.csv --output=new", "Run `recjax export`"),
        ("predict --model=model --input=nothing.csv --output=new", "nothing.csv"),
        ("predict --model=model --input=rows.csv --output=./rows.csv", "would replace"),
        ("predict --model=model --input=row*.csv --output=rows.csv", "would replace"),
        ("predict --model=model --input=. --output=rows.csv", "would replace"),
        ("predict --model=model --input=rows.csv --output=run", "not a regular file"),
        ("predict --model=model --input=rows.csv --output=new.xlsx", "plain CSV"),
        ("predict --model=model --input=rows.csv --output=new --keep=usr", "name in --keep"),
        ("predict --model=model --input=data --output=new --keep=user", "is preprocessed"),
    ],
)
def test_a_mistake_gives_status_2_and_changes_nothing(expected, trained, capsys, command, message):
    before = sorted(trained[0].iterdir()), (trained[0] / "rows.csv").read_bytes()
    assert run(command.split()) == 2
    assert message in capsys.readouterr().err
    assert (sorted(trained[0].iterdir()), (trained[0] / "rows.csv").read_bytes()) == before


def test_a_synthetic_run_serves_ids(tmp_path):
    data = {"dense": [{"count": 1}], "categorical": [{"count": 1, "vocabulary_size": 5}]}
    config = config_from_dict({"data": data, "train": {"steps": 0}}, ["data.synthetic.eval_rows=0"])
    recjax.train(config, "synthetic", tmp_path / "run")
    recjax.export(tmp_path / "run", tmp_path / "model")
    predictor = recjax.Predictor(tmp_path / "model")
    by_name = predictor.predict({"C1": [4, 0], "I1": [0.5, 1]})
    assert_close(by_name, predictor.predict_arrays([[0.5], [1]], {"C1": [4, 0]}))
    with pytest.raises(recjax.InputError, match="row 2, column C1: 5 is not an id from 0 to 4"):
        predictor.predict({"C1": [4, 5], "I1": [0.5, 1]})


@pytest.mark.slow
def test_two_hosts_write_what_one_does(expected, tmp_path):
    run_copy = shutil.copytree("run", tmp_path / "run")
    flags = f"--workdir={run_copy}", f"--output={tmp_path / 'model'}"
    with processes.hosts("export", *flags, devices=1) as hosts:
        for host in hosts:
            processes.finish(host)
    assert Export.open(tmp_path / "model").contents == Export.open("model").contents
