"""The figures of a run by step, including those from before it was resumed."""

import math
from collections.abc import Mapping

import numpy as np


class History:
    """What `metrics.jsonl` holds, less what is not a finite number."""

    def __init__(self) -> None:
        self._figures: dict[tuple[str, str], dict[int, float]] = {}

    def add(self, split: str, step: int, values: Mapping[str, object]) -> None:
        for name, value in values.items():
            if isinstance(value, int | float) and math.isfinite(value):
                self._figures.setdefault((split, name), {})[step] = value

    def series(self, split: str, name: str) -> np.ndarray:
        """Returns `float64[points, 2]` of steps and values, in order."""
        points = sorted(self._figures.get((split, name), {}).items())
        return np.array(points, np.float64).reshape(-1, 2)

    def steps(self, split: str, name: str) -> list[int]:
        return sorted(self._figures.get((split, name), {}))

    def at(self, split: str, name: str, step: int | None) -> float | None:
        return None if step is None else self._figures.get((split, name), {}).get(step)
