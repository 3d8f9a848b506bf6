import pytest

from recjax.cli.progress import summary
from recjax.config.loading import load_config
from recjax.training.state import Blueprint


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("sharding.strategy=replicated", [("6 table(s)", "7,360 x 8")]),
        ("sharding.strategy=column", [("6 table(s)", "7,360 x 8")]),
        ("embeddings.kind=hash", [("6 hash table(s)", "7,360 x 8")]),
        ("embeddings.cache_fraction=0.1", [("2 table(s)", "60 x 8"), ("4 table(s)", "7,300 x 8")]),
    ],
)
def test_the_summary_counts_tables_not_their_pieces_or_caches(setting, expected):
    config = load_config("demo", ["sharding.strategy=uniform", setting])
    parts, shapes, *_ = summary(Blueprint.stated(config).create_state(abstract=True)).columns
    rows = list(zip(parts.cells, shapes.cells, strict=True))
    assert rows == [*expected, ("bottom", "4-32-8"), ("top", "29-64-1")]
