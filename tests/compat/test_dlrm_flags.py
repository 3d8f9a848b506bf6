import tomllib

import jax.numpy as jnp
import numpy as np
import pytest

import recjax
from recjax.cli.main import run
from recjax.compat.dlrm.flags import idle_flags, parse_flags
from recjax.compat.dlrm.kaggle import Kaggle
from recjax.compat.dlrm.settings import Epoch, to_settings
from recjax.config.loading import config_from_dict
from recjax.config.schedule import Schedule
from tests.compat import peers
from tests.data import samples


def config_of(command, kaggle=None):
    return config_from_dict(to_settings(parse_flags(command.split()), kaggle))


def test_the_random_tutorial_prints_the_config_of_that_run(capsys):
    assert run(["dlrm", *peers.RANDOM_COMMAND.split(), "--print-config"]) == 0
    printed = capsys.readouterr()
    config = config_from_dict(tomllib.loads(printed.out))
    shipped = recjax.load_config("dlrm_random")
    assert config == config_of(peers.RANDOM_COMMAND) and not printed.err
    assert (config.model, config.data.features()) == (shipped.model, shipped.data.features())
    assert {feature.bag_size for feature in config.data.features()} == {100}
    assert (config.train.batch_size, config.train.steps, config.seed) == (2048, 1000, 727)
    assert (config.loss.kind, config.sharding.model_parallel) == ("mse", 8)


def test_the_kaggle_tutorial_has_the_original_split_and_steps():
    shipped = recjax.load_config("dlrm_kaggle")
    counts = tuple(feature.vocabulary_size for feature in shipped.data.features())
    kaggle = Kaggle(None, counts, (6_548_660,) * 4 + (6_548_659,) * 3)
    config = config_of(peers.KAGGLE_COMMAND, kaggle)
    assert (config.model, config.optimizer) == (shipped.model, shipped.optimizer)
    assert config.data.features() == shipped.data.features()
    assert (kaggle.train_rows, config.eval.max_rows) == (39_291_958, 3_274_330)
    assert config.train.steps == 306_968  # The fork drops the short last batch.
    assert config_of(peers.KAGGLE_COMMAND.replace("--use-tpu", ""), kaggle).train.steps == 306_969


def test_each_model_parallel_group_takes_a_batch_of_its_own():
    flags = "--use-tpu --tpu-model-parallel-group-len=2 --mini-batch-size=16 --data-size=200"
    assert Epoch.of(parse_flags(flags.split()), None) == Epoch(num_rows=192, batch_size=64)


def test_loss_optimizer_and_interaction_flags_reach_the_config():
    config = config_of(
        "--loss-function=wbce --loss-weights=1.0-3.5 --loss-threshold=0.01 --optimizer=rwsadagrad "
        "--arch-interaction-itself --round-targets=False"
    )
    assert (config.loss.kind, config.loss.class_weights) == ("bce", (1, 3.5))
    assert (config.optimizer.kind, config.optimizer.eps) == ("rowwise_adagrad", 1e-10)
    assert config.loss.clip_probability == 0.01 and config.model.self_interaction
    assert config.data.synthetic.labels == "uniform" and not config.data.synthetic.full_bags


@pytest.mark.parametrize(
    ("warmup", "start", "length"),
    [(0, 0, 0), (5, 5, 0), (5, 9, 0), (5, 5, 6), (4, 9, 6), (0, 0, 6)],
)
def test_rates_are_dlrms(warmup, start, length):
    expected = []
    for t in range(1, 21):
        if t < warmup:
            expected.append(0.1 * t / warmup)
        elif start <= t < start + length:
            expected.append(max(1e-7, 0.1 * ((start + length - t) / length) ** 2))
        else:
            expected.append(expected[-1] if length else 0.1)
    config = config_of(
        f"--learning-rate=0.1 --lr-num-warmup-steps={warmup} --lr-decay-start-step={start} "
        f"--lr-num-decay-steps={length}"
    )
    rates = Schedule(config.optimizer.learning_rate, config.schedule)(jnp.arange(20))
    np.testing.assert_allclose(rates, expected, rtol=1e-6)


@pytest.mark.parametrize(
    "flag",
    """--qr-flag --qr-threshold=9 --qr-operation=add --qr-collisions=2 --md-flag --md-threshold=9
    --md-temperature=1 --md-round-dims --activation-function=tanh --data-set=terabyte
    --data-generation=synthetic --data-randomize=day --data-sub-sample-rate=0.5
    --data-trace-file=x --data-trace-enable-padding --sync-dense-params=False --save-onnx
    --print-precision=3 --debug-mode --enable-profiling --plot-compute-graph --mlperf-bin-loader
    --mlperf-bin-shuffle --weighted-pooling=fixed --rand-data-dist=gaussian --rand-data-min=1
    --rand-data-max=2 --rand-data-mu=0 --rand-data-sigma=2 --quantize-mlp-with-bit=8
    --quantize-emb-with-bit=4 --local_rank=0 --dist-backend=nccl --tensor-board-filename=x
    --mlperf-grad-accum-iter=2 --tpu-data-parallel --pred-threshold=0.4""".split(),  # noqa: SIM905
)
def test_what_is_not_implemented_is_refused_by_name(flag):
    with pytest.raises(recjax.InputError, match=flag.partition("=")[0]) as error:
        parse_flags([flag])
    assert "has no flag" not in str(error.value)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--mini_batch_size=4", "Did you mean '--mini-batch-size'"),
        ("--mini-batch-size=0", "--mini-batch-size: must be at least 1"),
        ("--learning-rate=nan", "--learning-rate"),
        ("--arch-mlp-bot=4,2", "--arch-mlp-bot"),
        ("--arch-mlp-bot=4-3", "must end in --arch-sparse-feature-size=2"),
        ("--arch-mlp-top=4-2", "must end in 1"),
        ("--use-tpu --tpu-model-parallel-group-len=3", "must divide --tpu-cores=8"),
        ("--lr-num-warmup-steps=5", "--lr-decay-start-step=0 must be at least"),
        ("--data-generation=dataset", "needs --raw-data-file"),
        ("--data-generation=dataset --processed-data-file=absent.npz", "no file absent.npz"),
        ("--drop-last --mini-batch-size=4", "do not fill one batch"),
    ],
)
def test_mistakes_get_one_message(flags, message, capsys):
    assert run(["dlrm", *flags.split(), "--print-config"]) == 2
    assert message in capsys.readouterr().err


def test_a_raw_file_is_never_taken_for_the_one_before(tmp_path, monkeypatch, capsys):
    def train_rows(name, *flags):
        data = "--data-generation=dataset", f"--raw-data-file=~/{name}"
        assert run(["dlrm", *data, *flags, "--print-config"]) == 0
        return tomllib.loads(capsys.readouterr().out)["train"]["steps"]

    monkeypatch.setenv("HOME", str(tmp_path))
    processed = tmp_path / "kaggleAdDisplayChallenge_processed.npz"
    samples.write(tmp_path / "train.txt", samples.criteo_rows(21))
    samples.write(tmp_path / "small.txt", samples.criteo_rows(7))
    assert train_rows("train.txt") == 18
    made = processed.stat().st_ino
    assert (train_rows("small.txt"), train_rows("train.txt")) == (6, 18)
    assert processed.stat().st_ino == made
    samples.write(tmp_path / "train.txt", samples.criteo_rows(14))
    assert train_rows("train.txt", f"--processed-data-file={processed}") == 18
    assert train_rows("train.txt") == 12


def test_absent_weights_are_refused_before_anything_is_written(tmp_path, capsys):
    assert run(["dlrm", "--load-model=absent.pt", f"--save-model={tmp_path}/run"]) == 2
    assert "names no file" in capsys.readouterr().err and not any(tmp_path.iterdir())


def test_flags_that_cannot_change_the_run_are_named():
    flags = parse_flags(["--raw-data-file=x", "--tpu-cores=1", "--loss-weights=1-2"])
    named = {sentence.split()[0] for sentence in idle_flags(flags)}
    assert named == {"--raw-data-file", "--tpu-cores", "--loss-weights"}
