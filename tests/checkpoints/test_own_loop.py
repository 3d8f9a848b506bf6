"""`save_checkpoint` and `restore_checkpoint`, as a user's own loop calls them."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import recjax
from tests.checkpoints.loops import Loop, dense_parts


@pytest.mark.parametrize("objects", ["new", "trained"])
def test_resumed_equals_uninterrupted_bit_for_bit(saved, objects):
    loop = saved.loop if objects == "trained" else Loop(4, seed=1)
    assert loop.restore(saved.path) == 8
    assert loop.values() == saved.values
    assert loop.train(range(8, 12)) == saved.losses
    assert loop.values() == saved.later_values


@pytest.mark.parametrize(("num_devices", "cache_fraction"), [(2, 0.5), (3, 1.0)])
def test_another_mesh_gets_the_same_values_and_trains_on(saved, num_devices, cache_fraction):
    loop = Loop(num_devices, cache_fraction=cache_fraction, seed=1, abstract=num_devices == 2)
    assert loop.restore(saved.path / "8") == 8
    assert loop.values() == saved.values
    assert loop.train(range(8, 12)) == pytest.approx(saved.losses, abs=1e-5)


def test_another_model_is_refused_and_left_alone(saved):
    loop = Loop(4, seed=1)
    before, (model, optimizer) = loop.values(), loop.dense
    with pytest.raises(recjax.InputError, match=r"array '0.dropout.* in .*8, but absent here"):
        recjax.restore_checkpoint(saved.path, loop.embed, loop.row_optimizer, ((), optimizer))
    assert loop.values() == before
    model.out.bias.set_value(jnp.zeros(1, jnp.bfloat16))
    with pytest.raises(recjax.InputError, match=r"is float32\[1\] in .* but bfloat16\[1\] here"):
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
    with pytest.raises(recjax.InputError, match="'name' in dense holds a str"):
        recjax.save_checkpoint(tmp_path, *tables, {"name": nnx.Variable("mine")})
    with pytest.raises(recjax.InputError, match="cannot be copied"):
        recjax.save_checkpoint(tmp_path, nnx.clone(saved.loop.embed), saved.loop.row_optimizer, ())
    shutil.copytree(saved.path, tmp_path / "run" / "checkpoints")
    with pytest.raises(recjax.InputError, match="so it has no config"):
        recjax.export(tmp_path / "run", tmp_path / "export")


def test_a_model_may_hold_the_tables_and_any_variables(tables, tmp_path):
    by_row = jax.NamedSharding(tables[0].mesh, jax.P(tables[0].mesh.axis_names))

    def objects(number):
        tied = nnx.Linear(2, 2, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(number))
        model = nnx.Dict(
            embed=tables[0],
            encoder=tied,
            decoder=tied,
            calls=nnx.Variable(0),
            sharded=nnx.Param(jax.device_put(np.arange(4.0) * number, by_row)),
            empty=nnx.Param(jnp.zeros((0, number))),
            lowest=nnx.Variable({"loss": jnp.float32(np.inf if number == 1 else 0)}),
        )
        rngs = nnx.Rngs(jax.random.key(number, impl="rbg"))
        # Its state starts with an infinite loss.
        optimizer = nnx.Optimizer(tied, optax.contrib.reduce_on_plateau(), wrt=nnx.Param)
        rows_read = nnx.Variable(2**40 * number)
        return {"a/b": model, "rngs": rngs, "rows read": rows_read, "optimizer": optimizer}

    then = objects(1)
    nnx.jit(lambda calls: calls.set_value(calls.get_value() + 7))(then["a/b"]["calls"])
    recjax.save_checkpoint(tmp_path, *tables, then)
    recjax.restore_checkpoint(tmp_path, *tables, now := objects(2))
    model = now["a/b"]
    assert model["encoder"] is model["decoder"] and model["calls"].get_value() == 7
    np.testing.assert_array_equal(model["encoder"].kernel[...], then["a/b"]["decoder"].kernel[...])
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
