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
