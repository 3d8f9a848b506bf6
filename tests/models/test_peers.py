"""The layers against the recorded outputs and gradients of FuxiCTR, DeepCTR and torch-rechub."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from recjax.models.autoint import FieldAttention
from recjax.models.deepfm import pair_sums
from recjax.models.finalmlp import Fusion
from recjax.models.mmoe import MMoE
from recjax.models.ple import PLE
from recjax.models.xdeepfm import CIN
from tests.models.weights import build

pytestmark = pytest.mark.peers


@pytest.fixture
def recording(data_dir):
    return lambda name: dict(np.load(data_dir / "peers_models" / f"{name}.npz"))


def load(layer, kernel, bias=None):
    for variable, value in (layer.kernel, kernel), (layer.bias, bias):
        assert getattr(variable, "shape", None) == getattr(value, "shape", None)
        if value is not None:
            variable.set_value(value)


def check(function, peer):
    names = [name.removeprefix("d_") for name in peer if name.startswith("d_")]

    @jax.jit
    def run(*inputs):
        y, backward = jax.vjp(function, *inputs)
        return y, *backward(peer["dy"])

    results = run(*(peer[name] for name in names))
    for name, result in zip(["y", *(f"d_{name}" for name in names)], results, strict=True):
        np.testing.assert_allclose(result, peer[name], rtol=1e-4, atol=1e-5, err_msg=name)


def count(peer, pattern):
    return next(index for index in itertools.count() if pattern.format(index) not in peer)


def test_factorization_machine(recording):
    check(lambda x: pair_sums(x).sum(axis=1, keepdims=True), recording("fm"))


@pytest.mark.parametrize("name", ["cin", "cin_split_relu"])
def test_compressed_interaction_network(recording, name):
    peer = recording(name)
    kernels, split = [peer[f"w{k}"] for k in range(count(peer, "w{}"))], name != "cin"
    cin = build(CIN, peer["x"].shape[1], [*map(len, kernels)], relu=split, split=split)
    for k, (layer, kernel) in enumerate(zip(cin.layers, kernels, strict=True)):
        load(layer, kernel.reshape(len(kernel), -1).T, peer[f"b{k}"])
    assert cin.width == (peer["y"].shape[1] if split else len(peer["out_w"]))
    check(cin if split else lambda x: cin(x) @ peer["out_w"] + peer["out_b"][None], peer)


@pytest.mark.parametrize("name", ["autoint", "autoint_scaled_ln"])
def test_field_attention(recording, name):
    peer, both = recording(name), name != "autoint"
    options = {"num_heads": int(peer["heads"]), "scaled": both, "layer_norm": both}
    layer = build(FieldAttention, *peer["q_w"].shape, **options)
    for ours, theirs in ("query", "q"), ("key", "k"), ("value", "v"), ("residual", "res"):
        load(getattr(layer, ours), peer[f"{theirs}_w"])
    if both:
        layer.norm.scale.set_value(peer["ln_scale"])
        layer.norm.bias.set_value(peer["ln_bias"])
    check(layer, peer)


def test_fusion(recording):
    peer = recording("finalmlp_fusion")
    fusion = build(Fusion, len(peer["l1_w"]), *peer["l2_w"].shape, num_heads=len(peer["w12"]))
    load(fusion.first, peer["l1_w"], peer["l1_b"] + peer["l2_b"])
    load(fusion.second, peer["l2_w"])
    assert fusion.bilinear.shape == peer["w12"][..., None].shape
    fusion.bilinear.set_value(peer["w12"][..., None])
    check(fusion, peer)


def load_each(layers, peer, name):
    kernels, biases = peer[f"{name}_w"], peer[f"{name}_b"]
    kernels, biases = kernels.reshape(-1, *kernels.shape[-2:]), biases.reshape(-1, biases.shape[-1])
    for layer, kernel, bias in zip(layers, kernels, biases, strict=True):
        load(layer, kernel, bias)


def test_mmoe(recording):
    peer = recording("mmoe")
    (num_experts, num_in, width), labels = peer["expert_w"].shape, len(peer["y"])
    model = build(
        MMoE, num_in, {}, num_labels=labels, num_experts=num_experts, expert_hidden=[width]
    )
    load_each([expert.layers[0] for expert in model.experts], peer, "expert")
    load_each(model.gates, peer, "gate")
    check(lambda x: jnp.stack(model.mixtures(x)), peer)


def test_ple(recording):
    peer = recording("ple")
    num_labels, num_own, num_in, width = peer["l0_task_w"].shape
    model = build(
        PLE,
        num_in,
        {},
        num_labels=num_labels,
        num_levels=count(peer, "l{}_task_w"),
        num_own_experts=num_own,
        num_shared_experts=len(peer["l0_shared_w"]),
        expert_hidden=[width],
    )
    for k, level in enumerate(model.levels):
        *own, shared = ([expert.layers[0] for expert in experts] for experts in level.experts)
        load_each(itertools.chain(*own), peer, f"l{k}_task")
        load_each(shared, peer, f"l{k}_shared")
        load_each(level.gates, peer, f"l{k}_gate")
        if level.shared_gate:
            load_each([level.shared_gate], peer, f"l{k}_sharedgate")
    check(lambda x: jnp.stack(model.mixtures(x)), peer)
