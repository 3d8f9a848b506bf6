"""`save_checkpoint` and `restore_checkpoint`, as a user's own loop calls them."""

import errno
import os
import shutil
import tempfile
import types

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import recjax
from recjax.checkpoints import folder
from recjax.storage import Path
from tests.checkpoints.loops import Loop, dense_parts, intercepted


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A loop on four devices that is saved after 8 steps, and then takes 4 more."""
    path, loop = tmp_path_factory.mktemp("saved"), Loop(4)
    assert loop.embed.dynamic_tables == {"large", "hash"}
    loop.train(range(8))
    assert loop.save(path) == 8
    values, losses = loop.values(), loop.train(range(8, 12))
    return types.SimpleNamespace(**locals(), later_values=loop.values())


@pytest.fixture(scope="module")
def tables():
    """One static table, and its optimizer."""
    table = recjax.TableSpec("t", 5, 2, optimizer=recjax.Adagrad(0.1))
    features = [recjax.FeatureSpec("t", table)]
    embed = recjax.EmbeddingCollection(features, devices=jax.devices()[:2], kernel="xla")
    return embed, recjax.RowOptimizer(embed)


@pytest.mark.parametrize("objects", ["new", "trained"])
def test_resumed_equals_uninterrupted_bit_for_bit(saved, objects):
    loop = saved.loop if objects == "trained" else Loop(4, seed=1)
    assert loop.restore(saved.path) == 8
    assert loop.values() == saved.values
    assert loop.train(range(8, 12)) == saved.losses
    assert loop.values() == saved.later_values


@pytest.mark.parametrize(("num_devices", "cache_fraction"), [(3, 0.5), (2, 1.0)])
def test_another_mesh_gets_the_same_values(saved, num_devices, cache_fraction):
    loop = Loop(num_devices, cache_fraction=cache_fraction, seed=1, abstract=num_devices == 3)
    assert loop.restore(saved.path / "8") == 8
    assert loop.values() == saved.values


def test_another_model_is_refused_and_left_alone(saved):
    loop = Loop(4, seed=1)
    before, (model, optimizer) = loop.values(), loop.dense
    with pytest.raises(recjax.InputError, match=r"array '0.dropout.* in .*8, but absent here"):
        recjax.restore_checkpoint(saved.path, loop.embed, loop.row_optimizer, ((), optimizer))
    assert loop.values() == before
    model.out.bias.set_value(jnp.zeros(1))
    with pytest.raises(recjax.InputError, match=r"is bfloat16\[1\] in .* but float32\[1\] here"):
        loop.restore(saved.path)
    with pytest.raises(recjax.InputError, match=r"'small' is 7 rows of width 4 .* width 2 here"):
        Loop(dim=2, abstract=True).restore(saved.path)


def test_mistakes_are_named(saved, tables, tmp_path):
    with pytest.raises(recjax.InputError, match="holds no checkpoint"):
        recjax.restore_checkpoint(tmp_path, *tables, ())
    with pytest.raises(recjax.InputError, match="already has a checkpoint of step 8, so step 0"):
        recjax.save_checkpoint(saved.path, *tables, ())
    with pytest.raises(recjax.InputError, match=r"dense.epoch is of type int.*nnx.Variable"):
        recjax.save_checkpoint(tmp_path, *tables, {"epoch": 3})
    with pytest.raises(recjax.InputError, match="got RowOptimizer and EmbeddingCollection"):
        recjax.save_checkpoint(tmp_path, *reversed(tables), ())
    with pytest.raises(recjax.InputError, match="holds another EmbeddingCollection"):
        recjax.save_checkpoint(tmp_path, *tables, saved.loop.embed)
    shutil.copytree(saved.path, tmp_path / "run" / "checkpoints")
    with pytest.raises(recjax.InputError, match="so it has no config"):
        recjax.export(tmp_path / "run", tmp_path / "export")


def test_a_model_may_hold_the_tables_and_any_variables(tables, tmp_path):
    by_row = jax.NamedSharding(tables[0].mesh, jax.P(tables[0].mesh.axis_names))

    def objects(number):
        model = nnx.Dict(
            embed=tables[0],
            sharded=nnx.Param(jax.device_put(np.arange(4.0) * number, by_row)),
            empty=nnx.Param(jnp.zeros((0, number))),
            lowest=nnx.Variable({"loss": jnp.float32(np.inf if number == 1 else 0)}),
        )
        rngs = nnx.Rngs(jax.random.key(number, impl="rbg"))
        return {"a/b": model, "rngs": rngs, "rows read": nnx.Variable(2**40 * number)}

    recjax.save_checkpoint(tmp_path, *tables, then := objects(1))
    recjax.restore_checkpoint(tmp_path, *tables, now := objects(2))
    model = now["a/b"]
    assert model["sharded"][...].tolist() == [0, 1, 2, 3]
    assert model["sharded"][...].sharding == by_row
    assert model["lowest"].get_value()["loss"] == np.inf
    assert now["rngs"]() == then["rngs"]() and now["rows read"].get_value() == 2**40
    with ocp.PyTreeCheckpointer() as checkpointer:
        assert not [name for name in checkpointer.restore(tmp_path / "0") if "embed" in name]


def test_tables_alone_are_a_checkpoint(tables, tmp_path):
    rows = tables[0].read_rows("t")
    recjax.save_checkpoint(tmp_path, *tables, None)
    tables[0].write_rows("t", rows + 1)
    recjax.restore_checkpoint(tmp_path, *tables, None)
    np.testing.assert_array_equal(tables[0].read_rows("t"), rows)


@pytest.mark.parametrize("name", ["run[1]", "a*b?", "100%25 #1", "[*?%# ]"])
@pytest.mark.parametrize("is_also_temporary", [False, True])
def test_no_character_of_a_path_is_special(tables, tmp_path, monkeypatch, name, is_also_temporary):
    (path := tmp_path / name).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(path if is_also_temporary else tmp_path))
    then, now = nnx.Param(jnp.float32(1)), nnx.Param(jnp.float32(2))
    recjax.save_checkpoint(path, *tables, {"x": then})
    recjax.restore_checkpoint(path, *tables, {"x": now})
    assert now[...] == 1
    with ocp.PyTreeCheckpointer() as checkpointer:
        assert checkpointer.restore(path / "0") == {"x": 1}
    assert os.listdir(path) == ["0"]


@pytest.mark.parametrize(
    ("number", "kind"), [(errno.ENOSPC, recjax.InputError), (errno.EIO, recjax.TransientError)]
)
def test_a_failed_save_names_its_cause_and_can_be_repeated(tables, tmp_path, number, kind, caplog):
    """Each operation on the checkpoint's own folder fails in turn."""

    def fail(index, operation, arguments):
        if arguments and str(arguments[0]).startswith(str(path)):
            seen.append(operation)
            if len(seen) == point:
                raise OSError(number, os.strerror(number))

    for point in range(1, 100):
        path, seen = tmp_path / str(point), []
        try:
            with intercepted(fail):
                recjax.save_checkpoint(path, *tables, None)
            break
        except kind as error:
            assert f"Cannot save step 0 in {path}" in str(error)
            assert os.strerror(number) in str(error)
        assert folder.steps_in(Path(path)) == []
        recjax.save_checkpoint(path, *tables, None)
        assert recjax.restore_checkpoint(path, *tables, None) == 0 and os.listdir(path) == ["0"]
    assert 8 < point < 99 and "Traceback" not in caplog.text


@pytest.mark.parametrize("file", ["checkpoint.json", "_METADATA", "part-0.json", "0.bin"])
@pytest.mark.parametrize(
    ("number", "kind"), [(errno.EACCES, PermissionError), (errno.EIO, recjax.TransientError)]
)
def test_an_outage_or_a_refusal_is_not_called_damage(saved, file, number, kind):
    def fail(index, operation, arguments):
        if operation.__name__ in ("read", "reader") and arguments[0].endswith(file):
            raise OSError(number, os.strerror(number))

    with intercepted(fail), pytest.raises(kind, match=f"^Cannot read {saved.path}") as caught:
        saved.loop.restore(saved.path)
    assert "damaged" not in str(caught.value)


@pytest.mark.parametrize("file", ["_METADATA", "host-0.json", "part-0.json", "part-0.bin"])
def test_a_step_that_is_pruned_under_its_reader(saved, tmp_path, file):
    def replace_step(index, operation, arguments):
        if arguments and str(arguments[0]).startswith(str(old)) and arguments[0].endswith(file):
            old.rename(tmp_path / "9")

    old = shutil.copytree(saved.path / "8", tmp_path / "8")
    with intercepted(replace_step):
        saved.loop.restore(tmp_path)
    assert saved.loop.values() == saved.values and not old.exists()

    (tmp_path / "9").rename(old)
    with intercepted(replace_step), pytest.raises(recjax.InputError, match="8 was pruned while"):
        saved.loop.restore(old)


def test_in_a_bucket_the_commit_file_makes_a_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "is_bucket", lambda path: True)
    for step in 1, 2, 3, 10, 11:
        (tmp_path / str(step)).mkdir()
        (tmp_path / str(step) / ("data" if step == 11 else "commit_success.txt")).touch()
    (tmp_path / "notes").mkdir()
    path = Path(tmp_path)
    assert folder.steps_in(path) == [1, 2, 3, 10]
    with pytest.raises(recjax.InputError, match="11 holds other files"):
        folder.discard(path / "11")
    folder.prune(path, keep=1, best_step=2)
    folder.remove_partial(path)
    assert {each.name for each in tmp_path.iterdir()} == {"2", "10", "notes"}


def test_orbax_still_saves_static_tables_as_they_lie(tmp_path):
    """The way that release 1 showed, which needs the same plan on restoring."""

    def create(seed):
        table = recjax.TableSpec("t", 5, 2, optimizer=recjax.Adagrad(0.1, initial_accumulator=seed))
        embed = recjax.EmbeddingCollection(
            [recjax.FeatureSpec("t", table)], seed=seed, devices=jax.devices()[:1], kernel="xla"
        )
        model, optimizer = dense_parts(seed)
        return embed, model.out, recjax.RowOptimizer(embed), optimizer

    then, now = create(1), create(2)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", nnx.state(then))
        checkpointer.wait_until_finished()
        nnx.update(now, checkpointer.restore(tmp_path / "saved", nnx.state(now)))
    jax.tree.map(np.testing.assert_array_equal, nnx.state(now), nnx.state(then))
    np.testing.assert_array_equal(now[0].read_rows("t"), then[0].read_rows("t"))
