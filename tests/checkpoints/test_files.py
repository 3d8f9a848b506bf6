"""Odd paths, failing storage, damaged files, and steps that are pruned."""

import errno
import json
import os
import pathlib
import shutil
import tempfile

import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import recjax
from recjax.checkpoints import folder, orbax_files
from recjax.checkpoints.manifest import Manifest
from recjax.checkpoints.saving import Snapshot
from recjax.storage import Path
from tests.checkpoints.loops import intercepted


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


def test_steps_that_are_always_pruned_first_are_a_failure_that_may_pass(saved, tmp_path):
    def replace_step(index, operation, arguments):
        if arguments and str(arguments[0]).endswith("host-0.json"):
            (old,) = tmp_path.iterdir()
            old.rename(tmp_path / str(int(old.name) + 1))

    shutil.copytree(saved.path / "8", tmp_path / "8")
    with intercepted(replace_step), pytest.raises(recjax.TransientError, match="pruned faster"):
        saved.loop.restore(tmp_path)


def test_in_a_bucket_the_commit_file_makes_a_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "is_bucket", lambda path: True)
    whole = "checkpoint.json", "commit_success.txt"
    for step, names in {1: whole, 2: whole, 3: whole, 10: whole, 11: ["x"], 12: whole[:1]}.items():
        (tmp_path / str(step)).mkdir()
        for name in names:
            (tmp_path / str(step) / name).touch()
    (tmp_path / "notes").mkdir()
    path = Path(tmp_path)
    assert folder.steps_in(path) == [1, 2, 3, 10]
    with pytest.raises(recjax.InputError, match="11 holds other files"):
        folder.prepare(path / "11")
    folder.prune(path, keep=1, best_step=2)
    assert {each.name for each in tmp_path.iterdir()} == {"2", "10", "11", "notes"}


def test_a_commit_whose_reply_is_lost_counts(tables, tmp_path):
    def rename_and_fail(index, operation, arguments):
        if operation.__name__ == "rename":
            operation(*arguments)
            raise OSError(errno.EIO, "No reply")

    with intercepted(rename_and_fail):
        assert recjax.save_checkpoint(tmp_path, *tables, None) == 0
    assert recjax.restore_checkpoint(tmp_path, *tables, None) == 0


def test_older_steps_and_leftovers_are_removed_and_other_files_stay(saved, tmp_path):
    for name in "2", "3", "5.orbax-checkpoint-tmp":
        shutil.copytree(saved.path / "8", tmp_path / name)
    (tmp_path / "1").mkdir()
    (tmp_path / "1" / "notes.txt").touch()
    saved.loop.restore(saved.path)
    objects = saved.loop.embed, saved.loop.row_optimizer, saved.loop.dense
    with pytest.raises(recjax.InputError, match="keep is 0"):
        recjax.save_checkpoint(tmp_path, *objects, keep=0)
    recjax.save_checkpoint(tmp_path, *objects, keep=2)
    assert sorted(os.listdir(tmp_path)) == ["1", "3", "8"]


def test_settings_with_integer_keys_can_be_read_back(tables, tmp_path):
    Snapshot(*tables, None, run={"widths": {2: 8, 10: 4}}).write(Path(tmp_path))
    assert Manifest.read(Path(tmp_path / "0")).run == {"widths": {"2": 8, "10": 4}}


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def cut(path):
    path.write_bytes(path.read_bytes()[:-3])


@pytest.mark.parametrize(
    ("pattern", "harm"),
    [
        ("tables/*-0-0.bin", flip),
        ("tables/*-0-0.bin", cut),
        ("tables/*-1-0.bin", pathlib.Path.unlink),
        ("tables/host-0.json", flip),
        ("dynamic/part-0.bin", flip),
        ("dynamic/part-0.bin", pathlib.Path.unlink),
        ("checkpoint.json", flip),
        ("checkpoint.json", pathlib.Path.unlink),
        ("d/*", cut),
        ("**/manifest.ocdbt", pathlib.Path.unlink),
        ("_METADATA", cut),
    ],
)
def test_damage_is_named_with_the_way_back(saved, tmp_path, pattern, harm):
    _, latest = (shutil.copytree(saved.path / "8", tmp_path / name) for name in "89")
    for path in list(latest.glob(pattern)):
        harm(path)
    with pytest.raises(recjax.InputError) as caught:
        saved.loop.restore(tmp_path)
    assert f"Copy {latest} again, or move it away to go back to step 8." in str(caught.value)
    assert sorted(os.listdir(tmp_path)) == ["8", "9"]
    saved.loop.restore(tmp_path / "8")
    assert saved.loop.values() == saved.values


def test_dense_values_that_orbax_reads_without_complaint_are_checked_too(saved):
    path = Path(saved.path / "8")
    checksums = Manifest.read(path).dense_crc32
    with pytest.raises(recjax.InputError, match="its values have changed"):
        orbax_files.read(path, checksums | {"0.out.bias": 0}, others=["tables"])


def test_a_later_format_is_not_called_damage(saved, tmp_path):
    path = shutil.copytree(saved.path / "8", tmp_path / "8") / "checkpoint.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    with pytest.raises(recjax.InputError, match=r"has format version 99.*a later one\.$"):
        saved.loop.restore(tmp_path)
