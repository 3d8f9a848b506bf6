"""Five steps of the real programs, taken again from their initial weights."""

import jax
import numpy as np
import polars as pl
import pytest

import recjax
from recjax.cli.main import run
from recjax.compat.inferred_config import infer_settings
from recjax.compat.state_dicts import StateDict, to_state_dict
from recjax.config.loading import config_from_dict
from recjax.training.state import Blueprint
from recjax.training.step import CompiledSteps
from tests.compat.peers import assert_equal_weights

pytestmark = pytest.mark.peers

FILES = ["dlrm_steps", "torchrec_dlrm", "torchrec_dcn"]


class Recording:
    def __init__(self, path):
        with np.load(path) as arrays:
            self.arrays = dict(arrays)
        self.initial = StateDict.of(self.under("init"))
        self.names = self.initial.feature_names()
        count = sum(name.startswith("step") and name.endswith("/loss") for name in self.arrays)
        self.steps = [self.under(f"step{index}") for index in range(count)]
        for step in self.steps if self.initial.peer == "dlrm" else ():
            ids = [step[f"ids/{t}"] for t in range(len(self.names))]
            ends = [np.append(step[f"offsets/{t}"], len(each)) for t, each in enumerate(ids)]
            step |= {"values": np.concatenate(ids), "lengths": np.diff(ends).ravel()}
        bag_size = int(max(step["lengths"].max() for step in self.steps))
        self.batches = [self._batch(step, bag_size) for step in self.steps]
        self.settings = infer_settings(self.initial, "dot") | {
            "optimizer": {"kind": "sgd", "learning_rate": float(self.arrays["hp/learning_rate"])},
            "train": {"batch_size": len(self.steps[0]["labels"])},
        }
        self.settings["data"]["dense"] = [{"count": self.steps[0]["dense"].shape[1]}]
        self.settings["data"]["categorical"][0]["bag_size"] = bag_size

    def under(self, prefix):
        found = (name for name in self.arrays if name.startswith(f"{prefix}/"))
        return {name.removeprefix(f"{prefix}/"): self.arrays[name] for name in found}

    def _batch(self, step, bag_size):
        ids = recjax.from_keyed_jagged(
            self.names, step["values"], step["lengths"], bag_sizes=bag_size
        )
        labels = step["labels"].astype(np.float32)
        return recjax.Batch(step["dense"], ids, labels, np.ones(len(labels), bool))


@pytest.mark.parametrize("num_devices", [1, 4])
@pytest.mark.parametrize("file", FILES)
def test_outputs_losses_and_final_weights_match(data_dir, file, num_devices):
    recording = Recording(data_dir / "peers" / f"{file}.npz")
    config = config_from_dict(recording.settings, ["sharding.strategy=uniform"])
    state = Blueprint.stated(config).create_state(jax.devices()[:num_devices])
    recjax.load_state_dict(state.embed, state.model, recording.under("init"))
    assert len(recording.steps) == 5
    steps = CompiledSteps(state, config)
    with steps.pipeline() as pipeline:
        batches = iter(recording.batches)
        for step, batch in zip(recording.steps, recording.batches, strict=True):
            logits = np.asarray(steps.eval(pipeline.put(batch))[0]["logits"], float)
            ours = logits if "logits" in step else 1 / (1 + np.exp(-logits))
            np.testing.assert_allclose(ours, step.get("logits", step.get("probs")), 0, 1e-5)
            np.testing.assert_allclose(pipeline.progress(batches)["loss"], step["loss"], 0, 1e-5)
    final = to_state_dict(state.embed, state.model, recording.initial.peer)
    assert_equal_weights(final, recording.under("final"), atol=1e-5)


@pytest.mark.slow
def test_import_and_train_on_a_file_end_in_the_peers_weights(data_dir, tmp_path):
    recording = Recording(data_dir / "peers" / "torchrec_dcn.npz")
    np.savez(tmp_path / "model.npz", **recording.under("init"))
    rows = jax.tree.map(lambda *parts: np.concatenate(parts), *recording.batches)
    columns = {"label": rows.labels} | {f"I{i + 1}": x for i, x in enumerate(rows.dense.T)}
    for name, bags in rows.ids.items():
        columns[name] = [ids[:n].tolist() for ids, n in zip(bags.ids, bags.lengths, strict=True)]
    pl.DataFrame(columns).write_parquet(data := tmp_path / "rows.parquet")
    config = config_from_dict(recording.settings, ["data.shuffle=false"])
    recjax.import_weights(tmp_path / "model.npz", workdir := tmp_path / "run", config=config)
    flags = [f"--config={workdir}/config.json", f"--workdir={workdir}", f"--data={data}"]
    assert run(["train", *flags]) == 0
    final = recjax.export_weights(workdir, layout="torchrec")
    assert_equal_weights(final, recording.under("final"), atol=1e-5)
