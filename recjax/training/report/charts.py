"""Line charts as inline SVG. `style.css` colours them."""

import dataclasses
import html
import math
from collections.abc import Sequence

import numpy as np

_WIDTH, _HEIGHT = 360, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 342, 10, 210
_MAX_POINTS = 400
_MAX_DOTS = 40


@dataclasses.dataclass(frozen=True)
class Line:
    """`points` is `float64[points, 2]`, and `style` a CSS class; a `guide` is a dashed line."""

    name: str
    style: str
    points: np.ndarray
    dots: bool = False


@dataclasses.dataclass(frozen=True)
class Axis:
    """A scale from `low` to `high`, with labelled ticks."""

    title: str
    low: float
    high: float
    ticks: dict[float, str]
    is_log: bool = False

    @staticmethod
    def linear(title: str, low: float, high: float) -> "Axis":
        """Widens the range to round numbers."""
        if high - low < 1e-4 * max(abs(high), 1e-6):
            margin = 0.05 * abs(high) or 1
            low, high = max(low - margin, min(low, 0)), high + margin
        step = _round_step(high - low)
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        return Axis(title, first * step, last * step, _ticks(first, last, step))

    @staticmethod
    def steps(last: int, first: int = 0) -> "Axis":
        last = max(last, first + 1)
        step = max(_round_step(last - first), 1)
        return Axis("step", first, last, _ticks(math.ceil(first / step), int(last // step), step))

    @staticmethod
    def around(title: str, lines: Sequence[Line]) -> "Axis":
        """Spans the lines' values: by powers of ten if a few large ones would flatten the rest."""
        values = np.concatenate([line.points[:, 1] for line in lines])
        low, high = (values.min(), values.max()) if values.size else (0, 1)
        if low <= 0 or high < 20 * low:
            return Axis.linear(title, low, high)
        first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
        powers = range(first, last + 1, 1 + (last - first) // 7)
        ticks = {10.0**power: f"{10.0**power:g}" for power in powers}
        return Axis(f"{title} (log scale)", 10.0**first, 10.0**last, ticks, is_log=True)

    def place(self, value: float, start: float, stop: float) -> float:
        """Returns the coordinate of `value` on an axis that is drawn from `start` to `stop`."""
        scale = math.log if self.is_log else float
        share = (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))
        return round(start + share * (stop - start), 1)


def chart(
    title: str, note: str, x: Axis, y: Axis, lines: Sequence[Line], *, if_empty: str = ""
) -> str:
    """Returns a `<figure>`, which says `if_empty` when there are only guides to draw."""
    lines = [line for line in lines if len(line.points)]
    if all(line.style == "guide" for line in lines):
        return empty_chart(title, if_empty)
    marks = _axes(x, y) + "".join(_line(line, x, y) for line in lines)
    return _figure(
        title,
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{html.escape(title)}">'
        f"{marks}</svg>{legend([(line.style, line.name) for line in lines])}"
        f'<p class="note">{html.escape(note)}</p>',
    )


def empty_chart(title: str, reason: str) -> str:
    return _figure(title, f'<p class="empty">{html.escape(reason)}</p>')


def legend(entries: Sequence[tuple[str, str]]) -> str:
    """Returns a key of `(CSS class, name)`."""
    items = (f'<li class="{style}">{html.escape(name)}</li>' for style, name in entries)
    return f'<ul class="legend">{"".join(items)}</ul>'


def thin(points: np.ndarray) -> np.ndarray:
    """Returns as many points as a chart can show, each the mean of some neighbours."""
    if len(points) <= _MAX_POINTS:
        return points
    return np.stack([part.mean(axis=0) for part in np.array_split(points, _MAX_POINTS)])


def _figure(title: str, body: str) -> str:
    return f"<figure><figcaption>{html.escape(title)}</figcaption>{body}</figure>\n"


def _axes(x: Axis, y: Axis) -> str:
    parts = []
    for value, label in y.ticks.items():
        at = y.place(value, _BOTTOM, _TOP)
        parts.append(f'<path class="grid" d="M{_LEFT} {at}H{_RIGHT}"/>')
        parts.append(f'<text class="y" x="{_LEFT - 6}" y="{at}">{label}</text>')
    for value, label in x.ticks.items():
        at = x.place(value, _LEFT, _RIGHT)
        parts.append(f'<path class="grid" d="M{at} {_TOP}V{_BOTTOM + 4}"/>')
        parts.append(f'<text x="{at}" y="{_BOTTOM + 17}">{label}</text>')
    turn = f"translate(10 {(_TOP + _BOTTOM) // 2}) rotate(-90)"
    return (
        f'{"".join(parts)}<text transform="{turn}">{html.escape(y.title)}</text>'
        f'<text x="{(_LEFT + _RIGHT) // 2}" y="{_HEIGHT - 5}">{html.escape(x.title)}</text>'
    )


def _line(line: Line, x: Axis, y: Axis) -> str:
    places = [(x.place(a, _LEFT, _RIGHT), y.place(b, _BOTTOM, _TOP)) for a, b in line.points]
    marks = f'<polyline points="{" ".join(f"{a},{b}" for a, b in places)}"/>'
    if len(places) == 1 or (line.dots and len(places) <= _MAX_DOTS):
        for (left, top), (a, b) in zip(places, line.points, strict=True):
            hint = html.escape(f"{x.title} {_exact(a)}: {line.name} {_exact(b)}")
            marks += f'<circle cx="{left}" cy="{top}" r="2.8"><title>{hint}</title></circle>'
    return f'<g class="{line.style}">{marks}</g>'


def _exact(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def _round_step(span: float) -> float:
    """Returns 1, 2 or 5 times a power of ten, of which about five cover `span`."""
    power = 10.0 ** math.floor(math.log10(span / 6))
    return next(factor * power for factor in (1, 2, 5, 10) if 6.001 * factor * power >= span)


def _ticks(first: int, last: int, step: float) -> dict[float, str]:
    unit, suffix = (1e6, "M") if last * step >= 1e6 else (1e3, "k") if step >= 1e3 else (1, "")
    digits = max(0, -math.floor(math.log10(step / unit) + 1e-9))
    return {
        index * step: f"{index * step / unit:,.{digits}f}{suffix}" if index else "0"
        for index in range(first, last + 1)
    }
