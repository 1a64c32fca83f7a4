"""The page's charts, as SVG with no script. They share one time axis, and hold no text of the user's."""

import math
from collections.abc import Iterable, Iterator

from unstall._doctor.recording.stats import Stats
from unstall._doctor.recording.steps import DELIVERED, STARTED
from unstall._doctor.words import duration, size

_LEFT, _PLOT, _RIGHT = 74, 860, 14
_TOP, _BOTTOM = 8, 22
_WAIT_HEIGHT, _MEMORY_HEIGHT = 110, 70
_LANES_HEIGHT, _TALLEST_LANE, _LEAST_LABELLED_LANE = 240, 16, 11
_THINNEST = 0.7  # anything shorter is drawn this wide, or merged with its neighbour
_MOST_BOUNDARIES = 215  # more would paint the chart over
_COLOURS = ("#2f7ed8", "#e08a00", "#2a9d6a", "#a05bd0", "#d6537a", "#3aa6b9")


class Charts:
    def __init__(self, stats: Stats) -> None:
        self._stats, self._calls = stats, stats.steps.calls
        self._start, self._end = self._calls[0][1], self._calls[-1][2]
        self._origin = stats.steps.began or 0.0

    def waits(self) -> str:
        """A bar for each call: as wide as it lasted and as high, and the tallest where several share a pixel."""
        bars: dict[float, tuple[float, float, int, int]] = {}
        step = self._stats.steps.batches - sum(call[0] == DELIVERED for call in self._calls)
        for kind, asked, returned, _ in self._calls:
            step += kind == DELIVERED
            pixel = round(self._x(asked))
            bars[pixel] = max(bars.get(pixel, (0.0, 0.0, 0, 0)), (returned - asked, asked, kind, step))
        top = _round_up(max(bar[0] for bar in bars.values()))
        shapes = []
        for wait, asked, kind, step in bars.values():
            height = max(0.5, wait / top * _WAIT_HEIGHT)
            name = {DELIVERED: f"step {step}", STARTED: "iter()"}.get(kind, "the end of the epoch")
            shapes.append(
                f'<rect class="{"wait" if kind == DELIVERED else "edge"}" x="{self._x(asked):.1f}" '
                f'y="{_TOP + _WAIT_HEIGHT - height:.1f}" width="{self._width(asked, asked + wait):.1f}" '
                f'height="{height:.1f}"><title>{name}: {duration(wait)}</title></rect>'
            )
        labels = [(_TOP + _WAIT_HEIGHT * (1 - share), duration(top * share)) for share in (0, 0.5, 1)]
        return self._chart("The wait at each step", _WAIT_HEIGHT, shapes, labels, grid=True)

    def lanes(self, name: str) -> str:
        """`name` labels a lane, with ``{}`` for the worker's number."""
        spans: dict[int, list[tuple[float, float]]] = {}
        for task in self._stats.tasks.latest:
            if task.start + task.seconds > self._start and task.start < self._end:
                spans.setdefault(task.worker, []).append((task.start, task.start + task.seconds))
        if not spans:
            return ""
        lane, shapes, labels = min(_TALLEST_LANE, _LANES_HEIGHT / len(spans)), [], []
        for row, worker in enumerate(sorted(spans)):
            y = _TOP + row * lane
            path = "".join(
                f"M{left:.1f} {y + 0.12 * lane:.1f}h{width:.1f}v{0.76 * lane:.1f}h{-width:.1f}z"
                for left, width in self._merged(sorted(spans[worker]))
            )
            shapes.append(f'<path fill="{_COLOURS[worker % len(_COLOURS)]}" d="{path}"/>')
            if row % math.ceil(_LEAST_LABELLED_LANE / lane) == 0:
                labels.append((y + lane / 2, name.format(worker)))
        return self._chart("When each worker was loading", lane * len(spans), shapes, labels, grid=False)

    def memory(self) -> str:
        lines = {
            worker: points
            for worker, readings in self._stats.tasks.memory.items()
            if (points := [reading for reading in readings if reading[0] >= self._origin])
        }
        if not lines:
            return ""
        top, shapes = _round_up(max(count for points in lines.values() for _, count in points)), []
        whole = Charts(self._stats)
        whole._start = self._origin  # memory is kept for the whole run
        for worker, points in lines.items():
            places = [f"{whole._x(when):.1f},{_TOP + _MEMORY_HEIGHT * (1 - count / top):.1f}" for when, count in points]
            shapes.append(
                f'<polyline class="memory" stroke="{_COLOURS[worker % len(_COLOURS)]}" '
                f'points="{" ".join([places[0], *places])}"><title>worker {worker}</title></polyline>'
            )
        labels = [(_TOP + _MEMORY_HEIGHT * (1 - share), size(top * share)) for share in (0, 0.5, 1)]
        return whole._chart("The private memory of each worker", _MEMORY_HEIGHT, shapes, labels, grid=True)

    def _x(self, when: float) -> float:
        return _LEFT + _PLOT * min(1.0, max(0.0, (when - self._start) / max(self._end - self._start, 1e-9)))

    def _width(self, start: float, end: float) -> float:
        return max(_THINNEST, self._x(end) - self._x(start))

    def _merged(self, spans: Iterable[tuple[float, float]]) -> Iterator[tuple[float, float]]:
        """The left edge and the width of each shape. Tasks that are wide enough keep a gap between them."""
        left = right = None
        for start, end in spans:
            x, width = self._x(start), self._width(start, end)
            width -= _THINNEST * (width > 4 * _THINNEST)
            if left is not None and right is not None and x > right + _THINNEST / 2:
                yield left, right - left
                left = None
            left, right = x if left is None else left, max(right or 0.0, x + width)
        if left is not None and right is not None:
            yield left, right - left

    def _chart(self, name: str, height: float, shapes: list[str], labels: list[tuple[float, str]], grid: bool) -> str:
        floor, parts = _TOP + height, []
        for y, label in labels:
            parts.append(f'<text x="{_LEFT - 8}" y="{y + 4:.1f}" text-anchor="end">{label}</text>')
            parts.append(f'<path class="grid" d="M{_LEFT} {y:.1f}h{_PLOT}"/>' * grid)
        tick = _round_up((self._end - self._start) / 10)
        for count in range(math.ceil((self._start - self._origin) / tick), int((self._end - self._origin) / tick) + 1):
            x, label = self._x(self._origin + count * tick), f"{count * tick:.10g} s"
            parts.append(f'<text x="{x:.1f}" y="{floor + 16:.1f}" text-anchor="middle">{label}</text>')
        starts = [asked for kind, asked, _, _ in self._calls if kind == STARTED]
        boundaries = "".join(f"M{self._x(when):.1f} {_TOP}V{floor:.1f}" for when in starts[:: self.boundary_stride()])
        box = f"0 0 {_LEFT + _PLOT + _RIGHT} {floor + _BOTTOM:.0f}"
        body = "".join([*parts, *shapes, f'<path class="boundary" d="{boundaries}"/>'])
        return f'<svg viewBox="{box}" role="img" aria-label="{name}">{body}</svg>'

    def boundary_stride(self) -> int:
        return max(1, math.ceil(sum(call[0] == STARTED for call in self._calls) / _MOST_BOUNDARIES))


def _round_up(value: float) -> float:
    """To 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(max(value, 1e-6)))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= value or factor == 10)
