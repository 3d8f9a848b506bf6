import threading

import pytest

from recjax.errors import InputError
from recjax.storage import Path, commit_folder, lease
from recjax.storage.folders import UNFINISHED
from tests.storage.test_paths import names_in

PARTS = "manifest", "rows"
pytestmark = pytest.mark.usefixtures("hurry")


def fill(folder, text):
    with commit_folder(folder, PARTS):
        (folder / "rows" / text).write_text(text)
        (folder / "manifest").write_text(text)


def assert_holds(folder, text):
    assert names_in(folder) == list(PARTS) and names_in(folder / "rows") == [text]
    assert (folder / "manifest").read_text() == text


def test_a_finished_folder_is_never_written_over(root):
    fill(root, "first")
    with pytest.raises(InputError, match="is not an empty folder"):
        fill(root, "second")
    assert_holds(root, "first")
    with pytest.raises(InputError, match="is not an empty folder"):
        fill(root / "manifest", "second")


def test_a_writer_that_fails_leaves_nothing(root):
    with pytest.raises(SystemExit), commit_folder(root, PARTS):
        (root / "rows/a").write_text("a")
        raise SystemExit(143)
    assert not root.exists()


def test_a_killed_writer_is_replaced_unless_other_files_have_come(root):
    with lease.Lease(root / UNFINISHED) as killed:
        (root / "rows/half").write_text("half")
        killed.abandon()
    (root / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="is not an empty folder"):
        fill(root, "again")
    (root / "notes.txt").remove()
    fill(root, "again")
    assert_holds(root, "again")


def test_of_writers_that_start_together_one_finishes(root, monkeypatch):
    monkeypatch.setattr(lease, "_BEAT_S", 5)
    start, winners, losers = threading.Barrier(4), [], []

    def compete(text):
        start.wait()
        try:
            fill(root, text)
            winners.append(text)
        except InputError:
            losers.append(text)

    threads = [threading.Thread(target=compete, args=(text,)) for text in "abcd"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(winners) == 1 and len(losers) == 3
    assert_holds(root, winners[0])


@pytest.mark.parametrize("error", [None, OSError])
def test_a_writer_that_was_taken_for_dead_spares_the_next_one_s_folder(root, error, monkeypatch):
    monkeypatch.setattr(lease, "_BEAT_S", 2)
    with pytest.raises(error or InputError), commit_folder(root, PARTS):
        with monkeypatch.context() as patch:
            patch.setattr(lease.Lease, "_is_alive", lambda *_: False)
            patch.setattr(lease.Lease, "_keep", lambda _: None)
            fill(root, "next")
        if error:
            raise error
    assert_holds(root, "next")


def test_a_claim_that_lands_and_is_answered_503_holds(bucket):
    answers = iter([("after", 503)])
    bucket.fail = lambda request: next(answers, None) if request.method == "POST" else None
    fill(Path(bucket.url) / "a", "first")
    assert_holds(Path(bucket.url) / "a", "first")
