"""The dense models against their formulas in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import recjax
from recjax.models.dlrm import pair_products
from recjax.models.layers import MLP

RNG = np.random.default_rng(0)
DENSE = RNG.normal(size=(6, 3)).astype(np.float32)
VECTORS = {name: RNG.normal(size=(6, 4)).astype(np.float32) for name in "cab"}
DIMS = dict.fromkeys("abc", 4)
SIDE_BY_SIDE = np.hstack([VECTORS[name] for name in DIMS])


def build(kind, **options):
    return jax.jit(lambda: kind(3, DIMS, top=[5, 1], **options, rngs=nnx.Rngs(0)))()


def linear(layer, x):
    return x @ np.asarray(layer.kernel[...]) + (
        np.asarray(layer.bias[...]) if layer.use_bias else 0
    )


def mlp(module, x):
    for layer in module.layers[:-1]:
        x = np.maximum(linear(layer, x), 0)
    return linear(module.layers[-1], x)


def check(model, expected, vectors=VECTORS, atol=1e-5):
    logits = jax.jit(lambda model: model(DENSE, vectors))(model)
    assert logits.dtype == np.float32
    np.testing.assert_allclose(logits, expected[:, 0], atol=atol)


@pytest.mark.parametrize("itself", [False, True])
def test_dlrm_dot_lists_pairs_in_the_originals_order(itself):
    model = build(recjax.DLRM, bottom=[7, 4], self_interaction=itself)
    vectors = [np.maximum(mlp(model.bottom, DENSE), 0), *(VECTORS[name] for name in DIMS)]
    pairs = [(vectors[i] * vectors[j]).sum(axis=1) for i in range(4) for j in range(i + itself)]
    check(model, mlp(model.top, np.column_stack([vectors[0], *pairs])))


@pytest.mark.parametrize(("dtype", "atol"), [("float32", 1e-5), ("bfloat16", 2**-5)])
def test_dlrm_cat(dtype, atol):
    model = build(recjax.DLRM, bottom=[2], interaction="cat", dtype=dtype)
    x = np.hstack([np.maximum(mlp(model.bottom, DENSE), 0), SIDE_BY_SIDE])
    check(model, mlp(model.top, x), atol=atol)
    assert {leaf.dtype for leaf in jax.tree.leaves(model)} == {np.dtype(np.float32)}


def test_dcn():
    model = build(recjax.DLRMDCNv2, bottom=[2], cross_layers=2, cross_rank=3)
    x = x0 = np.hstack([np.maximum(mlp(model.bottom, DENSE), 0), SIDE_BY_SIDE])
    for cross in model.crosses:
        x = x0 * linear(cross.up, linear(cross.down, x)) + x
    check(model, mlp(model.top, x))


def test_wide_and_deep():
    model, wide = build(recjax.WideDeep, wide=["v", "w"]), {"v": DENSE[:, :1], "w": DENSE[:, 1:2]}
    deep = mlp(model.top, np.hstack([DENSE, SIDE_BY_SIDE]))
    check(model, deep + wide["v"] + wide["w"], VECTORS | wide)


@pytest.mark.parametrize("diagonal", [False, True])
def test_pair_products_have_the_plain_formulas_gradient(diagonal):
    vectors, (i, j) = SIDE_BY_SIDE.reshape(6, 4, 3), np.tril_indices(4, diagonal - 1)

    def gradient(products):
        return jax.jit(jax.grad(lambda x: jnp.sin(products(x)).sum()))(vectors)

    expected = gradient(lambda x: (x[:, i] * x[:, j]).sum(axis=2))
    np.testing.assert_allclose(gradient(lambda x: pair_products(x, diagonal)), expected, atol=1e-5)


def test_dropout_needs_a_key_keeps_the_mean_and_ignores_padding():
    module = jax.jit(lambda: MLP((3, 64, 1), dropout=0.5, rngs=nnx.Rngs(0)))()
    run, key, x = jax.jit(MLP.__call__), jax.random.key(1), np.tile(DENSE[:1], (4000, 1))
    dropped = np.asarray(run(module, x, key))
    np.testing.assert_allclose(run(module, x), mlp(module, x), atol=1e-5)
    assert dropped.std() > 0.01
    assert abs(dropped.mean() - mlp(module, x[:1]).item()) < 4 * dropped.std() / len(x) ** 0.5
    np.testing.assert_allclose(run(module, x[:5], key), dropped[:5], atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bottom": [5]}, "feature 'a' has 4 and the last bottom layer 5"),
        ({"top": [2]}, "must end in a width of 1"),
        ({"interaction": "sum"}, "'dot' or 'cat'"),
        ({"dropout": 1}, "dropout must be"),
    ],
)
def test_mistakes_are_named(options, message):
    options = {"bottom": [4], "top": [1]} | options
    with pytest.raises(recjax.InputError, match=message):
        nnx.eval_shape(lambda: recjax.DLRM(3, DIMS, **options, rngs=nnx.Rngs(0)))


@pytest.mark.parametrize("dtype", [np.int32, np.float16])
def test_wide_and_deep_does_not_round_embeddings_to_the_dtype_of_the_dense_features(dtype):
    model, dense = build(recjax.WideDeep, wide=[]), (3 * DENSE).astype(np.int32)
    expected = mlp(model.top, np.hstack([dense, SIDE_BY_SIDE]))
    np.testing.assert_allclose(model(dense.astype(dtype), VECTORS), expected[:, 0], atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (recjax.DLRM, {"bottom": [4]}),
        (recjax.DLRMDCNv2, {"bottom": [2], "cross_layers": 1, "cross_rank": 1}),
        (recjax.WideDeep, {"wide": []}),
    ],
)
def test_inputs_that_do_not_suit_the_model_are_named(kind, options):
    model = build(kind, **options)
    for dense, vectors, message in [
        (DENSE[:, :2], VECTORS, r"must be \[batch, 3\]"),
        (DENSE, (VECTORS, None), "activations, route = embed"),
        (DENSE, {"a": VECTORS["a"]}, "no activations of 'b'"),
        (DENSE, VECTORS | {"b": DENSE}, r"'b' have shape \(6, 3\), but the model needs \(6, 4\)"),
        (DENSE, VECTORS | {"b": VECTORS["b"].T}, r"'b' have shape \(4, 6\)"),
    ]:
        with pytest.raises(recjax.InputError, match=message):
            model(dense, vectors)


def test_dlrm_without_dense_features_has_only_the_embeddings_products():
    model = recjax.DLRM(0, DIMS, bottom=[9], top=[1], num_labels=2, rngs=nnx.Rngs(0))
    pairs = [(VECTORS[i] * VECTORS[j]).sum(axis=1) for i, j in ("ba", "ca", "cb")]
    expected = mlp(model.top, np.column_stack(pairs))
    np.testing.assert_allclose(model(DENSE[:, :0], VECTORS), expected, atol=1e-5)
    assert expected.shape == (6, 2)


def test_wide_features_have_a_weight_for_each_label_or_one_for_all():
    model = build(recjax.WideDeep, wide=["v", "w"], num_labels=2)
    wide = {"v": DENSE[:, :1], "w": DENSE[:, 1:]}
    expected = mlp(model.top, np.hstack([DENSE, SIDE_BY_SIDE])) + wide["v"] + wide["w"]
    np.testing.assert_allclose(model(DENSE, VECTORS | wide), expected, atol=1e-5)
    with pytest.raises(recjax.InputError, match="a width of 2, one weight for each label"):
        model(DENSE, VECTORS | wide | {"v": DENSE})
