"""Each operation on storage of four commands fails in turn: before it lands, after, and by a kill.

The command must succeed or name the cause, and repeating it must give the clean result. A kill is
the folder as it stood at that moment. By default a seeded sample of the points is run; with
RECJAX_FAULT_POINTS=all, every one is.
"""

import json
import os
import random
import re

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from recjax.storage import Path, backends, background, is_bucket, lease
from tests.storage import faults
from tests.storage.tiny import CONFIG, ODD, ROWS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

# What depends on the clock, or on when the process began.
TIMING = rb'"(checksum|\w*second\w*|timed_samples|logged_samples|hit_rate)": [^,}\n]+,?\s*'
SAMPLE_SIZES = {"preprocess": 20, "train": 2, "export": 2, "predict": 3}  # Of each kind of fault.


def arguments(command, root, output):
    config = f"--config={root}/config.toml"
    return [command] + {
        "preprocess": [config, f"--data={root}/rows.csv", f"--output={output}"],
        "train": [config, f"--data={root}/preprocess", f"--workdir={output}"],
        "export": [f"--workdir={root}/train", f"--output={output}"],
        "predict": [f"--model={root}/export", f"--input={root}/rows.csv", f"--output={output}"],
    }[command]


@pytest.fixture(scope="module", params=["disk", "bucket"])
def inputs(request, tmp_path_factory):
    """A folder with each command's input, and the emulator if that holds it."""
    bucket = request.getfixturevalue("served") if request.param == "bucket" else None
    root = Path(bucket.url if bucket else tmp_path_factory.mktemp("faults")) / ODD
    (root / "rows.csv").write_text(ROWS)
    (root / "config.toml").write_text(CONFIG)
    for command in "preprocess", "train", "export":
        status, errors = faults.run(arguments(command, root, root / command))
        assert status == 0, errors
    return root, bucket


@pytest.fixture(scope="module", autouse=True)
def quick_runs(tmp_path_factory):
    """Runs share their compiled programs, nobody waits, and any earlier writer counts as dead."""
    settings = {
        "jax_compilation_cache_dir": str(tmp_path_factory.mktemp("programs") / ODD),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    before = {name: getattr(jax.config, name) for name in settings}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lease, "_BEAT_S", 0.01)
        patch.setattr(lease.Lease, "_keep", lambda _: None)
        patch.setattr(background, "_PAUSE_S", 0.01)
        patch.setattr(backends.psutil, "pid_exists", lambda _: False)
        for values in settings, before:
            for name, value in values.items():
                jax.config.update(name, value)
            compilation_cache.reset_cache()
            if values is settings:
                yield


def is_point(operation, fault, command, bucket):
    if bucket and not is_bucket(operation.path):  # The runs on a disk have the temporary files.
        return False
    # Opening or filling a file fails as its commit does. Training is too slow to try all three.
    if operation.name in ("writer", "write") and (command == "train" or fault == "after"):
        return False
    return fault == "before" or operation.changes_files


def result_in(files):
    """Returns the files without what a clock or a random name decides."""
    result = {}
    for name, data in files.items():
        if name.endswith(("result.json", "metrics.jsonl", "checkpoint.json")):
            data = re.sub(TIMING, b"", data)
        elif re.search(r"tfevents|report\.html|ocdbt|/d/|/_[A-Z]", name):
            data = data and b"..."  # checkpoint.json has the checksums of Orbax's arrays.
        if data is not None:
            result[faults.steady(name)] = data
    return result


@pytest.mark.parametrize("command", SAMPLE_SIZES)
def test_a_fault_is_named_and_a_repeat_gives_the_clean_result(command, inputs, capsys):
    root, bucket = inputs
    folder = faults.Folder(root / "output", bucket)
    argv = arguments(command, root, folder.path / "new")
    start = {"new": b"earlier scores"} if command == "predict" else {}
    folder.restore(start)
    operations = faults.record(argv, folder)
    clean, repeated, counts = result_in(folder.read()), set(), {}

    def check_repeat(files, point):
        if command == "predict":
            assert files["new"] in (start["new"], clean["new"]), point
        state = frozenset((faults.steady(n), d and d.count(b"step")) for n, d in files.items())
        if state in repeated or result_in(files) == clean:
            return
        repeated.add(state)
        folder.restore(files)
        status, errors = faults.run(argv)
        assert status == 0, (point, errors)
        assert result_in(folder.read()) == clean, point

    for fault in "before", "after", "kill":
        points = sorted(each for each in operations if is_point(each, fault, command, bucket))
        if os.environ.get("RECJAX_FAULT_POINTS") != "all":
            points = random.Random(fault).sample(points, min(len(points), SAMPLE_SIZES[command]))
        counts[fault] = 0
        for point in points:
            if fault == "kill":
                check_repeat(operations[point], (fault, point))
                counts[fault] += 1
                continue
            folder.restore(start)
            status, errors, expected = faults.run_with_fault(argv, point, fault == "after")
            counts[fault] += bool(expected)  # A background writer may merge two writes.
            files = folder.read()
            if status:
                message = errors[errors.index("recjax: ") :]
                assert [expected[0] in message, status] == [True, expected[1]], (point, message)
            else:
                assert clean.items() <= result_in(files).items(), (fault, point)
            check_repeat(files, (fault, point))
    assert counts["before"] + counts["after"] and counts["kill"]
    with capsys.disabled():
        print(f"\n{command}: {json.dumps(counts)}, {len(repeated)} states repeated")
