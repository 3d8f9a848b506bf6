"""The dense models against their formulas in NumPy."""

import inspect
import pkgutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import recjax
from recjax.models import MODELS
from recjax.models.dlrm import pair_products
from recjax.models.layers import MLP, Tower
from tests.models import weights

RNG = np.random.default_rng(0)
DENSE = RNG.normal(size=(6, 3)).astype(np.float32)
VECTORS = {name: RNG.normal(size=(6, 4)).astype(np.float32) for name in "cab"}
DIMS = dict.fromkeys("abc", 4)
SIDE_BY_SIDE = np.hstack([VECTORS[name] for name in DIMS])


def build(kind, **options):
    return weights.build(kind, 3, DIMS, top=[5, 1], **options)


def built_in(kind, num_dense=3, dims=DIMS, **options):
    return weights.build(pkgutil.resolve_name(MODELS[kind]), num_dense, dims, **options)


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
    model = built_in("dlrm", 0, bottom=[9], top=[1], num_labels=2)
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


def tower(module, x):
    for index, layer in enumerate(module.layers):
        x = linear(layer, x)
        if module.norms:
            norm = module.norms[index]
            x = (x - norm.mean[...]) / np.sqrt(norm.var[...] + 1e-5) * norm.scale[...]
            x = x + norm.bias[...]
        x = np.maximum(x, 0)
    return linear(module.output, x) if module.output else x


def fields_of(model):
    scaled = DENSE[:, :, None] * model.fields.vectors[...]
    return np.concatenate([scaled, SIDE_BY_SIDE.reshape(6, 3, 4)], axis=1)


@pytest.mark.parametrize("num_labels", [1, 2])
def test_deepfm(num_labels):
    model = built_in("deepfm", wide=["w"], hidden=[5], batch_norm=True, num_labels=num_labels)
    fields, wide = fields_of(model), DENSE[:, :num_labels]
    pairs = sum(fields[:, i] * fields[:, j] for i in range(6) for j in range(i))
    expected = pairs @ (model.pair_weights[...] if num_labels > 1 else np.ones((4, 1)))
    expected += wide + DENSE @ model.first_order.weights[...]
    expected += tower(model.deep, fields.reshape(6, -1))
    logits = jax.jit(lambda: model(DENSE, VECTORS | {"w": wide}))()
    np.testing.assert_allclose(logits, expected.squeeze(), atol=1e-5)


def test_xdeepfm():
    model = built_in("xdeepfm", wide=["w"], hidden=[5], cin=[2])
    fields, wide = fields_of(model), DENSE[:, :1]
    products = np.einsum("bpd,bfd->bdpf", fields, fields).reshape(6, 4, -1)
    cin = linear(model.cin_output, linear(model.cin.layers[0], products).sum(axis=1))
    first_order = wide + DENSE @ model.first_order.weights[...]
    check(
        model, first_order + cin + tower(model.deep, fields.reshape(6, -1)), VECTORS | {"w": wide}
    )


def test_autoint_with_an_mlp():
    model = built_in("autoint", attention_layers=1, attention_dim=4, num_heads=1, hidden=[5])
    x, layer = fields_of(model), model.layers[0]
    scores = np.exp(linear(layer.query, x) @ linear(layer.key, x).swapaxes(1, 2))
    attended = np.maximum(
        scores / scores.sum(axis=2, keepdims=True) @ linear(layer.value, x) + x, 0
    )
    check(
        model, linear(model.output, attended.reshape(6, -1)) + tower(model.deep, x.reshape(6, -1))
    )


@pytest.mark.parametrize("context_dim", [0, 1])
def test_finalmlp(context_dim):
    sizes = {"hidden1": [5], "hidden2": [2], "gate_hidden": [3], "context_dim": context_dim}
    model = built_in("finalmlp", context1=["c"], **sizes)
    x = np.hstack([DENSE, SIDE_BY_SIDE])[:, : 15 - context_dim]
    contexts = VECTORS["c"][:, 3:] if context_dim else VECTORS["c"], np.ones((1, 1))
    x1, x2 = (
        tower(stream, x * 2 / (1 + np.exp(-tower(gate.tower, context))))
        for stream, gate, context in zip(model.streams, model.gates, contexts, strict=True)
    )
    fusion = model.fusion
    products = (x1 @ fusion.bilinear[...][0, :, :, 0] * x2).sum(axis=1, keepdims=True)
    check(model, linear(fusion.first, x1) + linear(fusion.second, x2) + products)


def test_parallel_dcn():
    model = built_in("dcn_v2_parallel", cross_layers=2, hidden=[5])
    x = x0 = np.hstack([DENSE, SIDE_BY_SIDE])
    for cross in model.crosses:
        x = x0 * linear(cross.linear, x) + x
    check(model, linear(model.output, np.hstack([x, tower(model.deep, x0)])))


def test_shared_bottom():
    model = built_in("shared_bottom", hidden=[5], tower_hidden=[2], num_labels=2)
    x = tower(model.bottom, np.hstack([DENSE, SIDE_BY_SIDE]))
    expected = np.hstack([tower(each, x) for each in model.towers])
    np.testing.assert_allclose(jax.jit(lambda: model(DENSE, VECTORS))(), expected, atol=1e-5)


def test_a_tower_drops_units_and_uses_the_batchs_statistics_only_in_training():
    module = weights.build(Tower, 3, [64], dropout=0.5, batch_norm=True)
    run, norm, x = nnx.jit(Tower.__call__), module.norms[0], linear(module.layers[0], DENSE)
    kept = (x - x.mean(axis=0)) / np.sqrt(x.var(axis=0) + 1e-5) * norm.scale[...] + norm.bias[...]
    expected = tower(module, DENSE)
    np.testing.assert_allclose(run(module, DENSE), expected, atol=1e-5)
    module.train()
    result = np.asarray(run(module, DENSE))
    np.testing.assert_allclose(result[result > 0], 2 * kept[result > 0], atol=1e-5)
    assert 0.35 < (result > 0).sum() / (kept > 0).sum() < 0.65
    assert ((np.asarray(run(module, DENSE)) > 0) != (result > 0)).any()


@pytest.mark.parametrize("kind", [k for k, name in MODELS.items() if "sequential" not in name])
@pytest.mark.parametrize(
    ("num_dense", "labels", "dtype"), [(3, (), "bfloat16"), (0, (2,), "float32")]
)
def test_every_model_takes_any_dense_columns_labels_and_dtype(kind, num_dense, labels, dtype):
    options = {"bottom": [4], "top": [1], "cross_layers": 1, "cross_rank": 2, "wide": ["w"]}
    options |= {"batch_norm": True, "hidden": [4], "dtype": dtype, "num_labels": max(labels or [1])}
    known = inspect.signature(pkgutil.resolve_name(MODELS[kind]).__init__).parameters
    model = built_in(kind, num_dense, **{k: v for k, v in options.items() if k in known})
    logits = jax.eval_shape(model, DENSE[:, :num_dense], VECTORS | {"w": DENSE[:, :1]})
    assert (logits.shape, logits.dtype) == ((6, *labels), np.float32)
    assert all(leaf.size for leaf in jax.tree.leaves(model))
    with pytest.raises(recjax.InputError, match="no activations of 'b'"):
        model(DENSE[:, :num_dense], {"a": VECTORS["a"]})


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("deepfm", {"dims": {"a": 4, "b": 2}}, "feature 'b' has 2 and feature 'a' 4"),
        ("deepfm", {"dims": {}}, "at least one sparse feature"),
        ("deepfm", {"hidden": [0]}, "1 or more inputs and outputs"),
        ("xdeepfm", {"cin": [3, 2], "cin_split": True}, "even size"),
        ("autoint", {"num_heads": 5}, "must divide attention_dim"),
        ("autoint", {"dropout": 0.1}, "need hidden"),
        ("finalmlp", {"context1": ["aa"]}, "'aa' is no feature"),
        ("finalmlp", {"context2": ["a"], "context_dim": 5}, "from 0 to the width of 'a', 4"),
        ("finalmlp", {"num_heads": 3}, "must divide both streams"),
        ("dcn_v2_parallel", {"cross_rank": 0}, "cross_rank must be 1 or more"),
        ("ple", {"num_levels": 0}, "num_levels must be 1 or more"),
    ],
)
def test_mistaken_settings_are_named(kind, options, message):
    with pytest.raises(recjax.InputError, match=message):
        built_in(kind, **options)
