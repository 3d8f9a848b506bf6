"""The tutorial's notebook runs on MovieLens 100k, in the files that GroupLens publishes."""

import os
import pathlib
import sys

import nbclient
import nbformat
import polars as pl
import pytest

NOTEBOOK = pathlib.Path(__file__).parents[2] / "docs" / "tutorial.ipynb"
GENRES = (  # noqa: SIM905
    "unknown Action Adventure Animation Children's Comedy Crime Documentary Drama Fantasy "
    "Film-Noir Horror Musical Mystery Romance Sci-Fi Thriller War Western"
).split()


def write_as_grouplens_does(source, folder):
    """The copy lacks the films' days of release and addresses, which the tutorial does not read."""
    year = pl.col("release_year").str.extract(r"^(\d{4})$")
    items = pl.read_parquet(source / "items.parquet").select(
        "item_id",
        pl.concat_str("movie_title", " (" + year + ")", ignore_nulls=True),
        ("01-Jan-" + year).alias("released"),
        *(pl.lit(None, pl.String).alias(name) for name in ("on_video", "url")),
        *(pl.col("genres").list.contains(name).cast(pl.Int8).alias(name) for name in GENRES),
    )
    folder.mkdir()
    for name, table, separator in [
        ("u.data", pl.read_parquet(source / "ratings.parquet"), "\t"),
        ("u.user", pl.read_parquet(source / "users.parquet"), "|"),
        ("u.item", items, "|"),
    ]:
        text = table.write_csv(separator=separator, include_header=False, quote_style="never")
        (folder / name).write_text(text, encoding="latin-1")


# What the page says of its results.
CHECKS = """
first, found, ranked, later = (
    json.loads(pathlib.Path(f"runs/{run}/result.json").read_text())
    for run in ("first", "retrieval", "ranking", "ranking_april")
)
assert first["rmse"] < ratings["rating"].std()
assert found["recall@100"] > 0.37 > 0.32 > found["popularity/recall@100"], found
assert ranked["liked/auc"] > 0.77, ranked
assert later["next_day"]["liked/auc"] < min(ranked["liked/auc"], later["liked/auc"]), later
assert len(set(best["item_id"]) - set(seen)) == 10, best
assert (best["loved"] < best["liked"]).all(), best
"""


@pytest.mark.slow
def test_the_tutorial_ends_in_ten_films(data_dir, tmp_path, monkeypatch):
    write_as_grouplens_does(data_dir / "ml100k", tmp_path / "ml-100k")  # So nothing is downloaded.
    monkeypatch.delenv("MPLBACKEND", raising=False)
    monkeypatch.setenv("PATH", str(pathlib.Path(sys.executable).parent), prepend=os.pathsep)
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(CHECKS))
    nbclient.NotebookClient(notebook, timeout=900, startup_timeout=600).execute(cwd=tmp_path)
    nbformat.write(notebook, tmp_path / NOTEBOOK.name)  # The page's pictures are taken from this.

    *_, films, _ = (cell.outputs for cell in notebook.cells if cell.cell_type == "code")
    assert "".join(output.text for output in films).count("% loved: ") == 10
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
