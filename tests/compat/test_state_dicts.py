import os
import sys
import tomllib

import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import recjax
from recjax.compat.importing import describe_weights
from recjax.compat.inferred_config import infer_settings
from recjax.compat.state_dicts import StateDict, to_state_dict
from recjax.compat.weight_files import read_state_dict
from recjax.config.loading import config_from_dict
from tests.compat import peers


@pytest.fixture(scope="module")
def parts():
    tables = [
        recjax.TableSpec(name, 5 + index, 4, optimizer=recjax.SGD(0.1))
        for index, name in enumerate(["user", "item", "city"])
    ]
    embed = recjax.EmbeddingCollection([recjax.FeatureSpec(t.name, t) for t in tables])
    dims = {table.name: 4 for table in tables}
    return embed, recjax.DLRM(2, dims, bottom=[4], top=[6, 1], rngs=nnx.Rngs(0))


def test_weights_go_in_and_out_and_from_one_triangle_to_the_other(parts):
    weights = peers.torchrec_weights()
    recjax.load_state_dict(*parts, {f"module.model.{name}": a for name, a in weights.items()})
    peers.assert_equal_weights(to_state_dict(*parts, "torchrec"), weights)
    # (1, 0), (2, 0), (2, 1), (3, 0), (3, 1), (3, 2) among (0, 1), (0, 2), (0, 3), (1, 2)...
    upper = weights["over_arch.model.0._mlp.0._linear.weight"]
    lower = to_state_dict(*parts, "dlrm")["top_l.0.weight"]
    np.testing.assert_array_equal(lower, upper[:, [0, 1, 2, 3, 4, 5, 7, 6, 8, 9]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"top_l.2.bias": None}, "needs top_l.2.bias"),
        ({"emb_l.2.weight": None}, "has 2 tables, and the model 3"),
        ({"emb_l.2.weight": np.zeros((8, 4))}, r"is \(8, 4\), but the model needs \(7, 4\)"),
        ({"top_l.2.bias": np.array([np.nan])}, "top_l.2.bias holds NaN"),
        ({"top_l.4.bias": np.zeros(1)}, "top_l.4.bias, for which the model has no place"),
        ({"emb_l.0.weight_q": np.zeros((2, 4))}, "--qr-flag"),
        ({"emb_l.0.weight": np.zeros((5, 4), np.int8)}, "unquantized"),
    ],
)
def test_weights_that_do_not_fit_change_nothing(parts, change, message):
    before = to_state_dict(*parts, "dlrm")
    weights = {name: a + 1 for name, a in peers.dlrm_weights().items()} | change
    with pytest.raises(recjax.InputError, match=message):
        recjax.load_state_dict(*parts, {name: a for name, a in weights.items() if a is not None})
    peers.assert_equal_weights(to_state_dict(*parts, "dlrm"), before)


@pytest.mark.parametrize(
    ("weights", "message"),
    [("model.pt", "not a str"), ({"epoch": 3, "model": {}}, "'model' holds another dict")],
)
def test_what_is_no_state_dict_is_named(parts, weights, message):
    with pytest.raises(recjax.InputError, match=message):
        recjax.load_state_dict(*parts, weights)


def test_a_checkpoints_tensors_load_as_they_are(parts):
    torch = pytest.importorskip("torch")
    weights = {name: a.astype("bfloat16").astype("f4") for name, a in peers.dlrm_weights().items()}
    tensors = {name: torch.tensor(a).bfloat16().requires_grad_() for name, a in weights.items()}
    recjax.load_state_dict(*parts, {"epoch": 1, "state_dict": tensors})
    peers.assert_equal_weights(to_state_dict(*parts, "dlrm"), weights)


def test_features_in_another_order_than_the_weights_are_refused(parts):
    with pytest.raises(recjax.InputError, match=r"order \['item', 'user', 'city'\]"):
        recjax.load_state_dict(*parts, peers.torchrec_weights(("t_item", "t_user", "t_city")))


def test_sorted_arrays_need_names_or_numbers_for_their_order(parts, tmp_path):
    weights, file = peers.torchrec_weights(), tmp_path / "model.safetensors"
    safetensors.numpy.save_file(weights, file)
    with pytest.raises(recjax.InputError, match="sorted by name"):
        describe_weights(file)
    recjax.load_state_dict(*parts, read_state_dict(file))
    peers.assert_equal_weights(to_state_dict(*parts, "torchrec"), weights)
    tables = tuple(f"t_cat_{index}" for index in range(12))
    assert StateDict.of(dict(sorted(peers.torchrec_weights(tables).items()))).tables == tables


@pytest.mark.parametrize(
    ("width", "expected"), [(10, ("dot", False)), (14, ("dot", True)), (16, ("cat", False))]
)
def test_the_first_top_layer_tells_the_interaction(width, expected):
    config = config_from_dict(tomllib.loads(describe_weights(peers.dlrm_weights(width))))
    assert (config.model.interaction, config.model.self_interaction) == expected
    assert [feature.vocabulary_size for feature in config.data.features()] == [5, 6, 7]
    assert (config.model.bottom, config.model.top, config.data.num_dense) == ((4,), (6, 1), 2)


def test_an_interaction_is_never_guessed():
    weights = peers.dlrm_weights(8, dim=2)  # DLRM's default shapes.
    with pytest.raises(recjax.InputError, match="suit both"):
        describe_weights(weights)
    assert 'interaction = "cat"' in describe_weights(weights, ["model.interaction=cat"])
    with pytest.raises(recjax.InputError, match="share a table"):
        describe_weights(peers.dlrm_weights(11))


def test_dlrm_takes_the_logarithm_only_of_criteos_counts():
    criteo = peers.dlrm_weights(355, num_tables=26, num_dense=13)
    for weights, expected in (criteo, True), (peers.dlrm_weights(), False):
        assert config_from_dict(infer_settings(StateDict.of(weights))).data.dense[0].log == expected


def test_bfloat16_is_read_without_pytorch(parts, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    weights = {name: a.astype("bfloat16") for name, a in peers.dlrm_weights().items()}
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    recjax.load_state_dict(*parts, read_state_dict(tmp_path / "model.safetensors"))
    expected = {name: array.astype(np.float32) for name, array in weights.items()}
    peers.assert_equal_weights(to_state_dict(*parts, "dlrm"), expected)
    (tmp_path / "model.pt").touch()
    with pytest.raises(recjax.InputError, match=r"recjax\[torch\]"):
        read_state_dict(tmp_path / "model.pt")


def test_damaged_and_foreign_files_are_named(tmp_path):
    np.savez(tmp_path / "whole.npz", **peers.dlrm_weights())
    np.savez(tmp_path / "pickled.npz", state=np.array({}))
    np.savez(tmp_path / "other.npz", kernel=np.ones(2))
    (tmp_path / "short.npz").write_bytes((tmp_path / "whole.npz").read_bytes()[:-50])
    (tmp_path / "empty.safetensors").touch()
    for name, message in {
        "pickled.npz": "more than plain arrays",
        "other.npz": "not the weights of DLRM",
        "short.npz": "is damaged",
        "empty.safetensors": "is damaged",
        "absent.pt": "is not a file",
    }.items():
        with pytest.raises(recjax.InputError, match=message):
            read_state_dict(tmp_path / name)


def test_pytorch_files_give_their_weights_and_run_no_code(tmp_path):
    torch = pytest.importorskip("torch")
    weights, file = peers.dlrm_weights(), tmp_path / "model.pt"
    tensors = {name: torch.nn.Parameter(torch.from_numpy(a)) for name, a in weights.items()}
    optimizer = torch.optim.Adagrad(tensors.values()).state_dict()
    scalars = {"epoch": 1, "train_loss": np.float32(0.5), "test_acc": np.float64(0.75)}
    for saved in (tensors, {"state_dict": tensors, "opt_state_dict": optimizer, **scalars}):
        for is_zip in (True, False):
            torch.save(saved, file, _use_new_zipfile_serialization=is_zip)
            peers.assert_equal_weights(read_state_dict(file).arrays, weights)

    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for saved in ({"state_dict": tensors, "extra": MakesAFolder()}, torch.nn.Linear(1, 1), [1]):
        torch.save(saved, file)
        with pytest.raises(recjax.InputError, match=r"state.dict"):
            read_state_dict(file)
    assert not (tmp_path / "made").exists()
    torch.save(tensors, file)
    for content in (b"", b"label,a\n1,2\n", file.read_bytes()[:-100]):
        file.write_bytes(content)
        with pytest.raises(recjax.InputError, match="is damaged"):
            read_state_dict(file)
