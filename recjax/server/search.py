"""Requests for a retrieval model's best items."""

from typing import Any, NamedTuple

import numpy as np

from recjax.server.limits import Refusal, option
from recjax.serving.version import Version

OUTPUTS = ("items", "scores")
MAX_ITEMS = 2**20
"""The most that a request's rows, times its `top_k` and its longest `exclude`, may come to."""


class Search(NamedTuple):
    """The arguments of `Predictor.top_k`."""

    k: int
    exclude: list[list[str | int]] | None
    nprobe: int | None

    def run(self, version: Version, queries: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return dict(zip(OUTPUTS, version.items.top_k(queries["vector"], *self), strict=True))


def can_search(version: Version) -> bool:
    transform, signatures = version.encoder.transform, version.export.contents.signatures
    has_towers = {"query", "item"} <= {each.name for each in signatures}
    return bool(has_towers and transform and transform.catalogue)


def read_search(parameters: dict[str, Any], version: Version, num_rows: int) -> Search | None:
    """Returns the search that a request's parameters ask for, if any."""
    k, nprobe = option(parameters, "top_k", int), option(parameters, "nprobe", int)
    exclude = option(parameters, "exclude", list)
    if k is None:
        if exclude is not None or nprobe is not None:
            raise Refusal(400, "'exclude' and 'nprobe' go with 'top_k'.")
        return None
    if not can_search(version):
        raise Refusal(400, "'top_k' needs a retrieval model, and this one has no catalogue.")
    for name, value in (("top_k", k), ("nprobe", nprobe)):
        if value is not None and not 0 < value <= MAX_ITEMS:
            raise Refusal(400, f"{name!r} must be from 1 to {MAX_ITEMS:,}.")
    for items in exclude or ():
        if type(items) is not list or not {str, int}.issuperset(map(type, items)):
            raise Refusal(400, "'exclude' must have an array of items' ids for each row.")
    if num_rows * (k + max(map(len, exclude or ()), default=0)) > MAX_ITEMS:
        raise Refusal(413, f"The request finds or excludes over {MAX_ITEMS:,} items. Split it.")
    return Search(k, exclude, nprobe)
