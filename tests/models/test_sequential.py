"""The sequence models against the recordings of Meta's code and FuxiCTR, and in packed rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import recjax
from recjax.models.sequential import sequences
from recjax.models.sequential.din import Interest
from recjax.models.sequential.sequences import Dropout, Sequences
from recjax.tasks.retrieval import softmax
from tests.models.test_peers import check, count, load, recording  # noqa: F401
from tests.models.weights import build


def unit(x):
    return x * jax.lax.rsqrt(jnp.maximum((x * x).sum(-1, keepdims=True), 1e-12))


def sequences_of(peer):
    present = np.arange(peer["y"].shape[1]) < peer["lengths"][:, None]
    if "timestamps" not in peer:
        return Sequences.of(present)
    return Sequences.of(present, jnp.float32(np.diff(peer["timestamps"], append=0) * present))


def hstu_like(peer, num_blocks):
    options = {"num_heads": peer["heads"], "key_dim": peer["dqk"], "value_dim": peer["dv"]}
    options = {name: int(value) for name, value in options.items()}
    _, length, dim = peer["y"].shape
    return build(
        recjax.HSTU, 0, {"": dim}, length=length, times=True, num_blocks=num_blocks, **options
    )


def load_hstu(block, peer, prefix=""):
    load(block.uvqk, peer[f"{prefix}uvqk"])
    load(block.output, peer[f"{prefix}o_w"], peer[f"{prefix}o_b"])
    length = len(block.distance_bias)
    block.distance_bias.set_value(jnp.asarray(peer[f"{prefix}pos_bias"])[:length][::-1])
    block.time_bias.set_value(jnp.asarray(peer[f"{prefix}time_bias"]))


@pytest.mark.peers
def test_hstu_block(recording):  # noqa: F811
    peer = recording("hstu_block")
    (block,), rows = hstu_like(peer, 1).blocks, sequences_of(peer)
    names = [name.removeprefix("d_") for name in peer if name.startswith("d_")]

    def run(*values):
        given, own = peer | dict(zip(names, values, strict=True)), nnx.clone(block)
        load_hstu(own, given)
        return rows.masked(own(given["x"], rows, Dropout(0, None)))

    # In float64, since the kernel's gradient is a sum of terms a hundred times its size.
    block.output.dtype = None
    peer = {k: np.float64(x) if x.dtype == np.float32 else x for k, x in peer.items()}
    with jax.enable_x64(), jax.numpy_dtype_promotion("standard"):
        check(run, peer)


@pytest.mark.peers
@pytest.mark.parametrize("name", ["hstu_encoder", "sasrec_encoder"])
def test_encoder(recording, name):  # noqa: F811
    peer = recording(name)
    (length, dim), num_blocks = peer["pos_table"].shape, count(peer, "b{}_o_w")
    if name == "hstu_encoder":
        model = hstu_like(peer, num_blocks)
        for k, block in enumerate(model.blocks):
            load_hstu(block, peer, f"b{k}_")
    else:
        options = {"num_heads": int(peer["heads"]), "hidden": len(peer["b0_f1_b"])}
        model = build(recjax.SASRec, 0, {"": dim}, length=length, num_blocks=num_blocks, **options)
        for k, block in enumerate(model.blocks):
            parts = np.split(peer[f"b{k}_qkv_w"], 3, 1), np.split(peer[f"b{k}_qkv_b"], 3)
            for layer, *weights in zip((block.query, block.key, block.value), *parts, strict=True):
                load(layer, *weights)
            for layer, own in (block.output, "o"), (block.hidden, "f1"), (block.last, "f2"):
                load(layer, peer[f"b{k}_{own}_w"], peer[f"b{k}_{own}_b"])
    model.positions.set_value(jnp.asarray(peer["pos_table"]))
    check(lambda table: unit(model(table[peer["ids"]], sequences_of(peer))), peer)


@pytest.mark.peers
@pytest.mark.parametrize("name", ["din", "din_softmax"])
def test_interest(recording, name):  # noqa: F811
    peer = recording(name)
    hidden = [len(peer[f"l{k}_b"]) for k in range(count(peer, "l{}_b"))]
    interest = build(Interest, peer["target"].shape[1], hidden, name != "din")
    load(interest.output, peer["out_w"], peer["out_b"])
    for k, (layer, dice) in enumerate(zip(interest.layers, interest.dices, strict=True)):
        load(layer, peer[f"l{k}_w"], peer[f"l{k}_b"])
        dice.alpha.set_value(peer[f"l{k}_alpha"][None, None])
        dice.norm.mean.set_value(peer[f"l{k}_mean"])
        dice.norm.var.set_value(peer[f"l{k}_var"])
    check(lambda target, history: interest(target, history, peer["mask"] > 0), peer)


@pytest.mark.peers
@pytest.mark.parametrize("by", ["row", "position"])
def test_sampled_softmax(recording, by, monkeypatch):  # noqa: F811
    peer = recording("sampled_softmax")
    targets, drawn = np.int32(peer["pos_ids"])[:, None], np.int32(peer["neg_ids"])
    monkeypatch.setattr(softmax, "_LOGITS_PER_CHUNK", 3 * len(targets) ** 2)

    def loss(query, table):
        queries, table = query[:, None] / 0.05, unit(table)
        own = queries, (queries * table[targets]).sum(axis=2), targets
        if by == "row":
            losses = softmax.against_own(*own, table[drawn], drawn)
        else:
            numbers = np.arange(len(table) + -len(table) % len(query), dtype="i4").reshape(
                len(query), -1
            )
            numbers[numbers >= len(table)] = -1
            losses = softmax.against_all(*own, table[numbers], numbers, chosen=drawn[:, None])
        return (losses[:, 0] * peer["weights"]).sum() / peer["weights"].sum()

    check(loss, peer)


@pytest.mark.parametrize("kind", [recjax.SASRec, recjax.HSTU])
def test_a_packed_row_in_blocks_equals_its_sequences_alone(kind, monkeypatch):
    model = build(kind, 0, {"": 4}, length=7, **({"times": True} if kind is recjax.HSTU else {}))
    model = jax.tree.map(jnp.asarray, model)
    x = np.random.default_rng(0).normal(size=(1, 7, 4)).astype("f4")
    gaps, places = np.float32([[5, 900, -1, 70, 3, 10**6, 0]]), np.arange(7)[None]

    def encode(x, gaps, length):
        return jax.jit(lambda: model(x, Sequences.of(places < length, jnp.asarray(gaps))))()

    first, second = encode(x, gaps, 2), encode(np.roll(x, -3, 1), np.roll(gaps, -3, 1), 3)
    monkeypatch.setattr(sequences, "QUERIES_AT_ONCE", 3)
    packed = encode(x, gaps, 6)
    np.testing.assert_allclose(packed[:, :2], first[:, :2], 0, 1e-5)
    np.testing.assert_allclose(packed[:, 3:6], second[:, :3], 0, 1e-5)


@pytest.mark.parametrize("kind", [recjax.SASRec, recjax.HSTU])
def test_attention_takes_memory_in_step_with_the_length(kind):
    def temporary_bytes(length):
        model = jax.tree.map(jnp.asarray, build(kind, 0, {"": 8}, length=length, num_blocks=1))
        grad = jax.grad(lambda model, x: (model(x, Sequences.of(x[..., 0] > 0)) ** 2).sum())
        compiled = jax.jit(grad).lower(model, jnp.ones((1, length, 8))).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(4096) < 4.2 * temporary_bytes(1024)
