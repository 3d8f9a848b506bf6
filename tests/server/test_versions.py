import dataclasses
import shutil
import weakref

import pytest

import recjax
from recjax.server.versions import Versions
from recjax.storage import Path
from recjax.storage.folders import UNFINISHED
from tests.serving import shop as shops
from tests.serving.samples import assert_close


def watch(folder, store="memory"):
    versions = Versions(Path(folder), lambda model: recjax.Predictor(model, store=store), poll_s=0)
    versions.start()
    return versions


def served(versions):
    versions.refresh()
    return versions.current.export.path.name


def test_the_newest_finished_version_is_served_until_it_is_withdrawn(shop_export, tmp_path, caplog):
    for name in ("v9", "v10", "v11", "_v12"):
        shutil.copytree(shop_export, tmp_path / name)
    (tmp_path / "v11" / UNFINISHED).touch()
    (tmp_path / "v13").mkdir()
    (tmp_path / "v14.txt").touch()
    versions = watch(tmp_path)
    assert served(versions) == "v10"
    (tmp_path / "v11" / UNFINISHED).unlink()
    old = weakref.ref(versions.current.cache)
    assert served(versions) == "v11" and old() is None
    shutil.rmtree(tmp_path / "v11")
    assert served(versions) == "v10"
    (tmp_path / "v10").rename(tmp_path / "_v10")
    assert served(versions) == "v9"
    shutil.rmtree(tmp_path)
    assert served(versions) == served(versions) == "v9"
    assert caplog.text.count("Still serving") == 1
    assert (versions.num_published, versions.num_refused) == (4, 0)


def test_a_damaged_version_or_one_with_other_inputs_is_logged(shop_export, tmp_path, caplog):
    folder = tmp_path / "versions"
    for name in ("1", "2"):
        shutil.copytree(shop_export, folder / name)
    (folder / "2/tables/0/vectors.npy").write_bytes(b"half a copy")
    versions = watch(folder)
    assert served(versions) == "1"
    config = dataclasses.replace(shops.CONFIG, categorical=shops.CONFIG.categorical[:2])
    shops.make_shop(shops.fit(tmp_path / "fit", config)).export(folder / "3")
    assert served(versions) == served(versions) == "1"
    assert caplog.text.count("is damaged") == caplog.text.count("lacks the column seen") == 1
    shutil.copy(shop_export / "tables/0/vectors.npy", folder / "2/tables/0")
    assert served(versions) == "2"


def test_a_delta_is_served_once_the_store_has_it(shop, shop_export, tmp_path, redis_server):
    recjax.fill_store(shutil.copytree(shop_export, tmp_path / "1"), redis_server.url)
    versions = watch(tmp_path, redis_server.url)
    later, rows = shops.make_shop(shop.transform, seed=1), shops.make_rows(2)
    later.export(tmp_path / "2", since=tmp_path / "1")
    assert served(versions) == "1"
    recjax.fill_store(tmp_path / "2", redis_server.url)
    assert served(versions) == "2"
    assert_close(versions._predictor.predict(rows), later.scores(rows))
    shutil.rmtree(tmp_path / "2")
    assert served(versions) == "1"
    assert_close(versions._predictor.predict(rows), shop.scores(rows))


def test_a_start_without_a_version_is_an_error(shop_export, tmp_path):
    with pytest.raises(recjax.InputError, match="neither a finished export nor a folder"):
        watch(tmp_path)
    shutil.copytree(shop_export, tmp_path / "1")
    (tmp_path / "1/export.json").write_text("{")
    with pytest.raises(recjax.InputError, match="missing or damaged"):
        watch(tmp_path)
