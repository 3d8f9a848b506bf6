"""Saved state comes back exactly, under any placement, or not at all."""

import dataclasses
import shutil
import tempfile
import threading

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

from recjax.checkpoints import table_files
from recjax.checkpoints.dense import DenseState
from recjax.checkpoints.row_writer import RowWriter
from recjax.errors import InputError
from recjax.sharding.hardware import Hardware
from recjax.training.resume import restoring
from recjax.training.resume.description import Progress, dense_of
from recjax.training.resume.saver import Saver
from recjax.training.resume.trained_run import TrainedRun, load_run, save_run
from recjax.training.resume.warm_start import start_warm
from recjax.training.state import Blueprint
from recjax.training.workdir import Workdir
from tests.checkpoints.loops import intercepted
from tests.training.checkpoints.runs import assert_same_model, contents, tiny

# Rows that no shard count divides, a width that packing pads, and a state of one value a row.
MODEL = (
    "embeddings.dim=6",
    "model.bottom=[6]",
    "embeddings.tables.C2.optimizer={kind='rowwise_adagrad', learning_rate=0.01}",
)
BY_HAND = "sharding.placements={C1=[[3, 0], [1]], C2='row_wise', C3='replicated'}"


def blueprint(*overrides):
    return Blueprint.stated(tiny(*MODEL, *overrides))


def values_of(state):
    """Reads a state through the collection's own interface, in the form of `contents`."""
    arrays = DenseState(dense_of(state), state.embed, state.row_optimizer).snapshot()
    for table in "C1", "C2", "C3":
        arrays[table, None] = state.embed.read_rows(table)
        arrays[table, "accumulator"] = state.row_optimizer.read_state(
            state.embed, table, "accumulator"
        )
    return arrays


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A work folder with random values at step 0, in chunks of a few rows, and those values."""
    workdir, source = tmp_path_factory.mktemp("saved"), blueprint(BY_HAND)
    state, random = source.create_state(), np.random.default_rng(0)
    for variable in jax.tree.leaves(state, is_leaf=lambda x: hasattr(x, "get_value")):
        if (old := variable[...]).dtype == np.float32:
            variable.set_value(jax.device_put(random.random(old.shape, np.float32), old.sharding))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(table_files, "_VALUES_PER_CHUNK", 100)
        save_run(workdir, TrainedRun(source, state, None))
    return workdir, values_of(state), state


@pytest.fixture
def copied(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "run")


def test_the_files_hold_each_table_by_id_and_the_dense_model_for_orbax(saved):
    workdir, values, _ = saved
    assert_same_model(contents(workdir, 0), values)
    with ocp.PyTreeCheckpointer() as checkpointer:
        tree = checkpointer.restore(workdir / "checkpoints" / "0")
    np.testing.assert_array_equal(
        tree["model.top.layers.0.kernel"], values["model.top.layers.0.kernel"]
    )


@pytest.mark.parametrize(
    ("settings", "devices", "packed"),
    [
        (["sharding.strategy=uniform"], 3, True),
        (["sharding.strategy=column", "sharding.model_parallel=2"], 4, False),
        (["embeddings.cache_fraction=0.2"], 1, False),
    ],
    ids=["packed on three", "columns with replicas", "offloaded"],
)
def test_another_placement_gets_the_same_values(saved, tmp_path, settings, devices, packed):
    (workdir, values, _), target = saved, blueprint(*settings)
    path = Workdir(workdir).checkpoint()
    state = restoring.restore(path, target, devices=jax.devices()[:devices], packed=packed)
    assert_same_model(values_of(state), values)
    for table in state.embed.tables:
        replicas = {}
        for shard in table[...].addressable_shards:
            assert np.array_equal(replicas.setdefault(str(shard.index), shard.data), shard.data)
    if not state.embed.dynamic:
        save_run(tmp_path, TrainedRun(target, state, None))
        assert_same_model(contents(tmp_path, 0), values)


def test_a_host_reads_only_the_chunks_of_its_own_shards(saved):
    workdir, _, state = saved
    chunks = table_files.read_index(Workdir(workdir).checkpoint() / "tables", 1)
    writer = RowWriter(state.embed, state.row_optimizer)
    for by_position in writer._buffers.values():  # As if position 1 were this host's only one.
        for position in by_position.keys() - {1} if len(by_position) > 1 else ():
            del by_position[position]
    wanted = {(c.table, c.column, c.first_id % c.stride) for c in filter(writer.wants, chunks)}
    rank = next(state.embed.pieces("C2"))[1].positions.index(1)
    assert wanted == {("C1", 3, 0), ("C2", 0, rank), ("C3", 0, 0)}


def test_a_run_opens_on_devices_that_its_placements_do_not_suit(copied, monkeypatch, saved):
    devices = jax.devices()[:1]
    monkeypatch.setattr(jax, "devices", lambda: devices)
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    state = load_run(copied).state
    assert state.embed.mesh.size == 1
    np.testing.assert_array_equal(state.embed.read_rows("C1"), saved[1]["C1", None])


def test_a_run_opens_offloaded_on_a_device_that_is_too_small(tmp_path, monkeypatch):
    source = blueprint("data.categorical=[{count=2, vocabulary_size=[100000, 3]}]")
    state = source.create_state()
    save_run(tmp_path, TrainedRun(source, state, None))
    devices, of = jax.devices()[:1], Hardware.of
    monkeypatch.setattr(jax, "devices", lambda: devices)
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    monkeypatch.setattr(Hardware, "of", lambda m: dataclasses.replace(of(m), hbm_bytes=2**21))
    embed = load_run(tmp_path).state.embed
    assert embed.dynamic_tables == {"C1"}
    np.testing.assert_array_equal(embed.read_rows("C1"), state.embed.read_rows("C1"))


def test_a_run_opens_on_a_machine_without_its_offload_folder(tmp_path):
    disk = tmp_path / "disk"
    source = blueprint("embeddings.cache_fraction=0.2", f"embeddings.offload_dir={disk}")
    save_run(tmp_path / "run", TrainedRun(source, source.create_state(), None))
    disk.rmdir()
    disk.touch()
    pool = load_run(tmp_path / "run").state.embed.dynamic.pool_of["C1"]
    assert pool.host.folder == tempfile.gettempdir()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (
            "optimizer={kind='adam'}",
            "Table 'C1' was saved for the optimizer Adagrad in .* has Adam, .* import the weights",
        ),
        (
            "data.categorical=[{count=3, vocabulary_size=[2000, 97, 3], bag_size=[1, 2, 1]}]",
            "table 'C1' is 211 rows of width 6 in .* but 2,000 rows of width 6 here",
        ),
        (
            "model.top=[5, 1]",
            r"array 'model.top.layers.0.bias' is float32\[4\] in .* but float32\[5\] here",
        ),
    ],
)
def test_another_model_is_refused(saved, setting, message):
    with pytest.raises(InputError, match=message):
        restoring.restore(Workdir(saved[0]).checkpoint(), blueprint(BY_HAND, setting))


def test_another_dense_optimizer_is_named(saved):
    tables_as_before = "embeddings.optimizer={kind='adagrad', learning_rate=0.1}"
    other = blueprint(BY_HAND, tables_as_before, "optimizer={kind='sgd'}")
    with pytest.raises(InputError, match=r"dense model was saved for .* adagrad in .* has sgd,"):
        restoring.restore(Workdir(saved[0]).checkpoint(), other)


def test_a_step_that_is_not_there_is_named(saved, tmp_path):
    with pytest.raises(InputError, match=r"no checkpoint of step 3; it has \[0\]"):
        load_run(saved[0], step=3)
    with pytest.raises(InputError, match="no best checkpoint"):
        load_run(saved[0], step="best")
    with pytest.raises(InputError, match="holds no checkpoint"):
        load_run(tmp_path)
    with pytest.raises(InputError, match="already has a checkpoint of step 0"):
        save_run(saved[0], TrainedRun(blueprint(), saved[2], None))


@pytest.mark.parametrize("part", ["rows", "state", "dense"])
def test_a_value_that_is_not_finite_is_never_saved(saved, tmp_path, part, caplog):
    state = saved[2]
    variable = {
        "rows": state.embed.tables[0],
        "state": state.row_optimizer.states[0][0],
        "dense": state.model.top.layers[0].bias,
    }[part]
    good = variable[...]
    variable.set_value(jax.device_put(np.full(good.shape, np.inf, np.float32), good.sharding))
    try:
        with pytest.raises(InputError, match=r"Step 0 is not saved, because '.*' holds NaN"):
            save_run(tmp_path, TrainedRun(blueprint(BY_HAND), state, None))
    finally:
        variable.set_value(good)
    assert not list(tmp_path.glob("checkpoints/*"))
    assert "Traceback" not in caplog.text


def test_a_save_holds_the_values_of_its_own_step(saved, tmp_path, monkeypatch):
    """Its writer is held back until the devices' memory has been used again."""
    source = blueprint(BY_HAND)
    state = restoring.restore(Workdir(saved[0]).checkpoint(), source)
    with Saver(Workdir(tmp_path).checkpoints, source, None) as saver:
        lock = threading.Event()
        saver._writer.submit(lock.wait, 600)
        saver.save(state, Progress())
        state.embed.write_rows("C1", np.zeros((211, 6)))
        steps_meanwhile = Workdir(tmp_path).steps()
        lock.set()
    assert steps_meanwhile == []
    assert_same_model(contents(tmp_path, 0), saved[1])


def test_a_checkpoint_is_never_saved_over(saved):
    with (
        pytest.raises(InputError, match="already has a checkpoint of step 0"),
        Saver(Workdir(saved[0]).checkpoints, blueprint(BY_HAND), None) as saver,
    ):
        saver.save(saved[2], Progress())


def test_a_run_opens_while_training_prunes_its_latest_step(copied, saved):
    def replace_step(index, operation, arguments):
        if arguments and arguments[0] == str(old / "tables" / "0-0-0.bin") and old.exists():
            old.rename(old.with_name("4"))

    old = copied / "checkpoints" / "0"
    with intercepted(replace_step):
        state = load_run(copied).state
    assert not old.exists()
    assert_same_model(values_of(state), saved[1])


def test_dropout_and_batch_norm_are_restored_and_statistics_start_warm(tmp_path, monkeypatch):
    def dense_parts(self):
        rngs = nnx.Rngs(self.config.seed)
        model = nnx.Sequential(nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        return model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    monkeypatch.setattr(Blueprint, "dense_parts", dense_parts)
    monkeypatch.setattr(Blueprint, "_dense_bytes", lambda *_: 0)  # This model suits no task.
    source, rows = blueprint(), np.arange(64, dtype=np.float32).reshape(32, 2)
    then = source.create_state()
    then.model(rows)
    save_run(tmp_path, TrainedRun(source, then, None))
    restored = load_run(tmp_path).state.model
    warm, taken = start_warm(blueprint("seed=5", f"checkpoint.warm_start={tmp_path}"), None)

    mean = then.model.layers[0].mean[...]
    assert mean.all() and not taken.new
    for model in restored, warm.model:
        np.testing.assert_array_equal(model.layers[0].mean[...], mean)
    assert warm.model.layers[1].rngs.count[...] == 0
    np.testing.assert_array_equal(restored(rows), then.model(rows))
