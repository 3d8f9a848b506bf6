import errno
import os
import random
import subprocess
import sys

import pytest

from recjax.errors import InputError, TransientError
from recjax.storage import Path, backends, commit_file, expand, paths
from tests.processes import free_port

NAMES = ["a b", "[x]", "*", "?", "50%", "%2F", "#1", "a?generation=1", "{}", "größe", "a+b", "~"]


def names_in(folder):
    return [each.name for each in folder.iterdir()]


def test_every_name_is_taken_as_it_is(root):
    for name in NAMES:
        (root / name / name).write_text(name)
    assert names_in(root) == sorted(NAMES)
    for name in NAMES:
        file = root / name / name
        assert file.parent.is_dir() and not file.is_dir() and file.parent.iterdir() == [file]
        with file.open() as stream:
            assert stream.read() == file.read_bytes() == name.encode()
        assert file.stat().size == len(name.encode())
    (root / "*").remove()
    assert names_in(root) == sorted(set(NAMES) - {"*"})
    root.remove()
    assert not root.exists() and root.iterdir() == []


def test_a_name_is_not_a_prefix(root):
    for name in "1/a", "10/a", "1.txt":
        (root / name).write_bytes(b"")
    assert not (root / "1.t").exists() and (root / "1.txt").iterdir() == []
    (root / "1").remove()
    (root / "absent").remove()
    assert names_in(root) == ["1.txt", "10"]


@pytest.mark.parametrize("data", [b"", b"\r", b"\n--\r\n", bytes(range(256))])
def test_bytes_return_as_they_were(root, data):
    (root / "a").write_bytes(data)
    assert (root / "a").read_bytes() == data


def test_a_large_file_appears_whole_and_is_read_from_anywhere(root, monkeypatch):
    monkeypatch.setattr(backends._Upload, "_SMALL_BYTES", 2**18)
    data, file = random.Random(0).randbytes(6 * 2**20 + 5), root / "large"
    file.write_bytes(b"old")
    with commit_file(file) as stream:
        for start in range(0, len(data), 10**6):
            stream.write(data[start : start + 10**6])
        assert stream.tell() == len(data) and file.read_bytes() == b"old"
    with file.open() as stream:
        assert stream.readline(3) == data[:3]
        stream.seek(-4, os.SEEK_END)
        assert stream.read(9) == data[-4:]
        stream.seek(5)
        assert stream.read() == data[5:]


@pytest.mark.parametrize("size", [3, 6 * 2**20])
def test_a_write_that_is_given_up_leaves_the_old_file(root, size, monkeypatch):
    monkeypatch.setattr(backends._Upload, "_SMALL_BYTES", 2**18)
    (root / "a").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), commit_file(root / "a") as stream:
        stream.write(bytes(size))
        raise KeyboardInterrupt
    assert (root / "a").read_bytes() == b"old" and names_in(root) == ["a"]


def test_only_the_first_creates_a_file(root):
    (root / "a").create_new(b"first")
    with pytest.raises(FileExistsError):
        (root / "a").create_new(b"second")
    assert (root / "a").read_bytes() == b"first"


def test_errors_name_the_path(root):
    (root / "a/b").write_bytes(b"")
    for read in Path.read_bytes, Path.open, Path.stat:
        with pytest.raises(FileNotFoundError) as error:
            read(root / "absent")
        assert str(error.value) == f"Cannot read {root}/absent: No such file or directory"
    with pytest.raises(IsADirectoryError, match="/a: Is a directory"):
        (root / "a").open()


def test_globs_work_below_odd_folders(root):
    for name in "day[1]/a.tsv", "day[1]/b.tsv", "day[1]/.c.tsv", "day1/d.tsv", "day2/e.csv":
        (root / name).write_bytes(b"")
    assert [each.name for each in expand(root / "day[1]/*.tsv")] == ["a.tsv", "b.tsv"]
    assert [each.name for each in expand(root / "day[12]/*")] == ["d.tsv", "e.csv"]
    assert expand(root / "night*/*") == []


def test_the_next_writer_removes_what_a_killed_one_left(tmp_path):
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as ended:
        pass
    kept = [f".a.{os.getpid()}-0123abcd.partial", f".a.b.{ended.pid}-0123abcd.partial"]
    for name in *kept, f".a.{ended.pid}-0123abcd.partial":
        (tmp_path / name).touch()
    Path(tmp_path / "a").write_bytes(b"")
    assert set(os.listdir(tmp_path)) == {"a", *kept}


def test_writing_follows_a_link_and_takes_the_longest_name(tmp_path):
    target = tmp_path / ("é" * 127)
    (tmp_path / "link").symlink_to(target)
    Path(tmp_path / "link").write_text("new")
    assert (tmp_path / "link").is_symlink() and target.read_text() == "new"


@pytest.mark.parametrize(
    ("number", "kind"), [(errno.ENOSPC, OSError), (errno.ESTALE, TransientError)]
)
def test_a_full_disk_stays_and_an_outage_may_pass(number, kind, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(paths, "_perform", fail)
    with pytest.raises(kind, match=f"Cannot write {tmp_path}/a: {os.strerror(number)}"):
        Path(tmp_path / "a").write_bytes(b"")


@pytest.mark.parametrize("text", ["https://example.invalid/a", "gs://", "gcs:///"])
def test_other_addresses_are_refused(text):
    with pytest.raises(InputError, match="Give a path on this machine, or one on gs://"):
        Path(text)


def test_placeholders_are_folders_and_never_children(bucket):
    for name in "raw/", "raw/a.tsv", "raw/empty/":
        bucket.put(name, b"")
    raw = Path(bucket.url) / "raw"
    assert names_in(raw.parent) == ["raw"] and names_in(raw) == ["a.tsv", "empty"]
    assert raw.is_dir() and (raw / "empty").is_dir() and (raw / "empty").iterdir() == []
    raw.remove()
    assert bucket.contents() == {}


def test_a_listing_shows_what_others_have_added(bucket):
    raw = Path(bucket.url) / "raw"
    bucket.put("raw/a", b"")
    assert names_in(raw) == ["a"] and not (raw / "b").exists()
    bucket.put("raw/b", b"")
    assert names_in(raw) == ["a", "b"] and (raw / "b").exists()


OPERATIONS = [Path.exists, Path.iterdir, Path.open, Path.read_bytes, Path.remove]
OPERATIONS += [lambda path: path.write_bytes(b"new"), lambda path: path.create_new(b"new")]


@pytest.mark.parametrize(
    ("status", "kind"),
    [*((each, TransientError) for each in (429, 502, 503)), (401, OSError), (403, OSError)],
)
def test_an_outage_may_pass_and_a_refusal_does_not(status, kind, bucket, caplog):
    bucket.fail = lambda request: ("before", status)
    for operation in OPERATIONS:
        with pytest.raises(kind, match=f"Cannot .* {bucket.url}/a: ."):
            operation(Path(bucket.url) / "a")
    assert not any(record.exc_info for record in caplog.records)


def test_a_server_that_is_gone_may_return(bucket, monkeypatch):
    settings = {"token": "anon", "endpoint_url": f"http://127.0.0.1:{free_port()}"}
    monkeypatch.setattr("fsspec.config.conf", {"gs": settings})
    for operation in OPERATIONS:
        with pytest.raises(TransientError, match="That may pass"):
            operation(Path(bucket.url) / "a")


def test_a_missing_bucket_is_named(bucket):
    with pytest.raises(FileNotFoundError, match="gs://absent/a: No such bucket"):
        Path("gs://absent/a").write_bytes(b"")


def test_requests_that_land_and_are_answered_503_do_no_harm(bucket):
    def once(request):
        is_first = request[:2] not in [each[:2] for each in bucket.requests]
        return ("after", 503) if is_first and request.method != "GET" else None

    bucket.fail, folder = once, Path(bucket.url) / "folder"
    for name in "a", "b/c", "d":
        (folder / name).write_text(name)
    assert (folder / "b/c").read_text() == "b/c"
    folder.remove()
    assert bucket.contents() == {}


def test_a_reader_never_mixes_two_versions_of_an_object(bucket):
    bucket.put("a", bytes(2**22 + 1))
    with (Path(bucket.url) / "a").open() as stream:
        stream.read(1)
        bucket.put("a", b"1" * (2**22 + 1))
        with pytest.raises(OSError, match=f"Cannot read {bucket.url}/a"):
            stream.read()


def test_reading_to_the_end_takes_few_requests(bucket):
    bucket.put("a", bytes(2**20))
    with (Path(bucket.url) / "a").open() as stream:
        assert len(stream.read()) == 2**20
    # Beside those for the object, gcsfs may or may not have got a listing under way.
    assert sum(request.name == "a" for request in bucket.requests) <= 3


def test_an_object_that_the_server_would_unpack_is_refused(bucket):
    bucket.put("a.tsv", b"packed", contentEncoding="gzip")
    with pytest.raises(OSError, match="Content-Encoding: gzip"):
        (Path(bucket.url) / "a.tsv").open()
