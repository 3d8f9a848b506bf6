"""A checkpoint of every released format opens, and trains on as its own release did."""

import dataclasses
import json
import shutil

import pytest

from recjax.checkpoints import manifest, restoring, saving
from recjax.storage import Path
from recjax.training.loop import train
from recjax.training.resume.trained_run import load_run
from tests.training.checkpoints.make_fixture import sample


@dataclasses.dataclass(frozen=True)
class NextManifest(manifest.Manifest):
    added: str = "written"


@pytest.mark.parametrize("version", range(1, manifest.FORMAT.version + 1))
def test_a_sample_resumes_also_after_a_field_is_added(tmp_path, monkeypatch, version):
    workdir = shutil.copytree(sample(version), tmp_path / "run[1] *?%41#")
    run = load_run(workdir)
    assert run.state.step == 4
    assert run.state.embed.dynamic_tables == {"offloaded", "hash"}

    upgrades = [*manifest.FORMAT.upgrades, lambda content: content | {"added": "upgraded"}]
    monkeypatch.setattr(manifest, "FORMAT", dataclasses.replace(manifest.FORMAT, upgrades=upgrades))
    for module in restoring, saving:
        monkeypatch.setattr(module, "Manifest", NextManifest)
    result = train(run.blueprint.config, "synthetic", workdir)
    expected = json.loads((workdir / "result_at_step_6.json").read_text())
    assert result["steps"] == 6
    assert {key: result[key] for key in expected} == pytest.approx(expected, abs=1e-5)

    old, new = (restoring.Checkpoint(Path(workdir) / "checkpoints" / step) for step in "46")
    assert (old.manifest.added, new.manifest.added) == ("upgraded", "written")
    assert new.dense.keys() == old.dense.keys()


def test_what_release_1_left_unmerged_under_a_path_with_brackets_opens(tmp_path):
    path = shutil.copytree(sample(1) / "checkpoints" / "4", tmp_path / "4")
    shutil.rmtree(path / "d")
    (path / "manifest.ocdbt").unlink()
    checkpoint = restoring.Checkpoint(Path(path))
    assert checkpoint.dense.keys() == checkpoint.manifest.dense_crc32.keys()
