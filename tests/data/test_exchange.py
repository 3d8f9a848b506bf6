"""Records reach their targets in order, with few reads."""

import numpy as np
import pytest

from recjax.data.preprocessing import exchange
from recjax.data.preprocessing.workers import Workers

RECORD = np.dtype([("number", "i4"), ("key", "u8")])
FILE_RECORDS = 40


def exchanged(keys, starts, folder):
    """Returns the numbers of each target's records."""
    records = np.empty(len(keys), RECORD)
    records["number"], records["key"] = np.arange(len(keys)), keys
    files = records.reshape(-1, FILE_RECORDS)
    groups = exchange.first_groups(starts, len(files))
    paths = [f"{folder}/first-{i}.rows" for i in range(len(files))]
    cuts = [exchange.deal(path, own, groups) for path, own in zip(paths, files, strict=True)]
    workers = Workers("1MiB", None, False)
    with workers.started():
        workers.task_bytes = FILE_RECORDS * RECORD.itemsize
        dealt = exchange.Dealt(paths, len(groups), np.array(cuts))
        regrouped = exchange.regroup(dealt, starts, RECORD, workers, str(folder))
    return [share.read(RECORD)["number"].tolist() for share in exchange.shares(regrouped)]


@pytest.mark.parametrize("spread", ["even", "sorted", "one key"])
@pytest.mark.parametrize(("num_files", "num_targets"), [(3, 50), (81, 1), (81, 4), (90, 101)])
def test_each_target_gets_its_records_in_order(spread, num_files, num_targets, tmp_path):
    random = np.random.default_rng(0)
    starts = np.append(
        np.uint64(0), np.sort(random.integers(2**64, size=num_targets - 1, dtype="u8"))
    )
    keys = random.integers(2**64, size=num_files * FILE_RECORDS, dtype="u8")
    keys = {"even": keys, "sorted": np.sort(keys), "one key": np.full_like(keys, starts[-1])}[
        spread
    ]
    targets = (keys[:, None] >= starts[None]).sum(axis=1) - 1
    expected = [np.flatnonzero(targets == target).tolist() for target in range(num_targets)]
    assert exchanged(keys, starts, tmp_path) == expected


def test_a_task_reads_few_files_and_no_more_than_its_budget(tmp_path, monkeypatch):
    def read(share, kind, read=exchange.Share.read):
        sizes.append((len(share.paths), len(records := read(share, kind))))
        return records

    sizes, count = [], 400
    monkeypatch.setattr(exchange.Share, "read", read)
    keys = np.random.default_rng(0).permutation(count * FILE_RECORDS)
    exchanged(keys, np.arange(count, dtype="u8") * FILE_RECORDS, tmp_path)
    num_files, num_records = np.array(sizes).T
    assert num_files.max() <= 1.5 * count**0.5 and num_records.max() <= FILE_RECORDS
    assert num_records.sum() == 2 * len(keys)
