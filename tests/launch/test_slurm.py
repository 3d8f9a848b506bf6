"""launch/slurm.sh, with scripts standing for srun and scontrol."""

import shutil
import subprocess

import pytest

_BASH = shutil.which("bash")


@pytest.mark.parametrize(
    ("status", "restarts", "requeues"),
    [
        (1, 0, False),
        (0, 0, False),
        (143, 0, True),
        (3, 19, True),
        (143, 20, False),
        (2, 0, False),
        (75, 0, True),
    ],
)
def test_only_an_interrupted_run_is_queued_again(
    tmp_path, pytestconfig, status, restarts, requeues
):
    for name, text in ("srun", f"printf '%s\\n' \"$@\"; exit {status}"), ("scontrol", 'echo "$*"'):
        (tmp_path / name).write_text(f"#!{_BASH}\n{text}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": str(tmp_path), "SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": str(restarts)}
    flag = "--data=my data/$(day) *"
    command = [_BASH, pytestconfig.rootpath / "launch" / "slurm.sh", flag]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == status
    assert result.stdout.splitlines()[1:] == ["recjax", "train", flag] + ["requeue 7"] * requeues
