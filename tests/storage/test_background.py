import errno
import itertools
import threading

import pytest

from recjax.storage import BackgroundFile, Path, background, paths


def test_the_file_ends_as_the_content_does(root, hurry):
    file = BackgroundFile(root / "a")
    for part in b"a", b"b":
        file.append(part)
        file.flush()
    assert (root / "a").read_bytes() == b"ab"
    file.replace(b"c")
    file.append(b"d")
    file.close()
    assert (root / "a").read_bytes() == b"cd"


def test_a_torn_write_is_mended_when_there_is_room_again(tmp_path, hurry, monkeypatch, caplog):
    def tear(operation, *arguments):
        if operation.__name__ == "append":
            operation(arguments[0], arguments[1][:2])
        raise OSError(errno.ENOSPC, "No space left on device")

    file = BackgroundFile(Path(tmp_path / "a"))
    file.append(b"one\n")
    file.flush()
    with monkeypatch.context() as patch:
        patch.setattr(paths, "_perform", tear)
        patch.setattr(background, "PATIENCE_S", 0.2)
        file.append(b"two\n")
        while not caplog.text:
            file.flush()
    assert (tmp_path / "a").read_bytes() == b"one\ntw"
    file.close()
    assert (tmp_path / "a").read_bytes() == b"one\ntwo\n"
    assert caplog.text.count(f"Cannot write {tmp_path}/a: No space left") == 1


def test_storage_that_hangs_holds_up_one_flush_only(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(paths, "_perform", lambda *_: threading.Event().wait())
    monkeypatch.setattr(background, "PATIENCE_S", 0.01)
    file = BackgroundFile(Path(tmp_path / "a"))
    file.append(b"one")
    file.flush()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(background, "PATIENCE_S", 10**6)
        file.append(b"two")
        file.flush()
    file.close()
    assert "could not be brought up to date" in caplog.text


def test_an_object_is_written_at_most_once_a_second(bucket):
    file = BackgroundFile(Path(bucket.url) / "a")
    for _ in range(2):
        for _ in range(100):
            file.append(b"a")
        file.flush()
    file.close()
    times = [request.time for request in bucket.requests]
    assert min(later - earlier for earlier, later in itertools.pairwise(times)) > 1
    assert bucket.contents() == {"a": b"a" * 200}


def test_writes_that_land_and_are_answered_503_are_not_doubled(bucket, hurry, caplog):
    answers = itertools.repeat(("after", 503), 8)  # More than gcsfs tries by itself.
    bucket.fail = lambda request: next(answers, None)
    file = BackgroundFile(Path(bucket.url) / "a")
    for part in b"a", b"b":
        file.append(part)
        file.flush()
    file.close()
    assert bucket.contents() == {"a": b"ab"} and "catches up when it can" in caplog.text
