"""The page's charts, as SVG with no script. Time runs from left to right, and no text in them is the user's.

They need stats with at least one call.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from unstall._doctor.formatting import duration, size
from unstall._doctor.measures import EPSILON
from unstall._doctor.recording.stats import Stats
from unstall._doctor.recording.steps import DELIVERED, STARTED

# All sizes are in pixels.
_PLOT_WIDTH = 860
_LEFT_MARGIN = 74
_RIGHT_MARGIN = 14
_TOP_MARGIN = 8
_BOTTOM_MARGIN = 22

_WAIT_HEIGHT = 110
_MEMORY_HEIGHT = 70
_MAX_LOADING_HEIGHT = 240
_MAX_ROW_HEIGHT = 16
_LABEL_HEIGHT = 11  # where rows are thinner, only some get a label
_MIN_WIDTH = 0.7  # anything shorter is drawn this wide, or merged with its neighbour

_MAX_BOUNDARIES = 215  # more would paint the chart over
_COLOURS = ("#2f7ed8", "#e08a00", "#2a9d6a", "#a05bd0", "#d6537a", "#3aa6b9")


class _TimeAxis(NamedTuple):
    """The time that one chart covers."""

    start: float
    end: float
    origin: float  # the loader's first call, from which the ticks count

    def x(self, when: float) -> float:
        """Where a time is drawn. One outside the chart is drawn at its edge."""
        share = (when - self.start) / max(self.end - self.start, EPSILON)
        return _LEFT_MARGIN + _PLOT_WIDTH * min(1.0, max(0.0, share))

    def width(self, start: float, end: float) -> float:
        return max(_MIN_WIDTH, self.x(end) - self.x(start))

    def ticks(self) -> list[float]:
        """Up to about ten round numbers of seconds since the origin."""
        spacing = _round_up((self.end - self.start) / 10)
        first = math.ceil((self.start - self.origin) / spacing)
        last = int((self.end - self.origin) / spacing)
        return [number * spacing for number in range(first, last + 1)]


class _AxisLabel(NamedTuple):
    """A label on the left of a chart."""

    y: float
    text: str


class _WaitBar(NamedTuple):
    """One call in the chart of waits. The seconds come first, so that bars compare by height."""

    seconds: float = 0.0
    asked: float = 0.0
    kind: int = STARTED
    step: int = 0


def wait_chart(stats: Stats) -> str:
    """A bar for each call on the timeline, as wide and as high as it lasted."""
    axis = _timeline_axis(stats)
    bars = _tallest_bars(stats, axis)
    top = _round_up(max(bar.seconds for bar in bars))
    shapes = [_bar_shape(bar, axis, top) for bar in bars]
    labels = _scale_labels(_WAIT_HEIGHT, top, duration)
    return _svg("The wait at each step", stats, axis, _WAIT_HEIGHT, shapes, labels, grid=True)


def loading_chart(stats: Stats, row_label: str) -> str:
    """A row for each worker, which shows its tasks. It is empty if the timeline has none.

    `row_label` may have ``{}`` for the worker's number.
    """
    axis = _timeline_axis(stats)
    spans: defaultdict[int, list[tuple[float, float]]] = defaultdict(list)
    for task in stats.tasks.latest:
        if task.end > axis.start and task.start < axis.end:
            spans[task.worker].append((task.start, task.end))
    if not spans:
        return ""

    row_height = min(_MAX_ROW_HEIGHT, _MAX_LOADING_HEIGHT / len(spans))
    rows_per_label = math.ceil(_LABEL_HEIGHT / row_height)
    shapes = []
    labels = []
    for row, worker in enumerate(sorted(spans)):
        y = _TOP_MARGIN + row * row_height
        path = "".join(
            f"M{left:.1f} {y + 0.12 * row_height:.1f}h{width:.1f}v{0.76 * row_height:.1f}h{-width:.1f}z"
            for left, width in _merge_spans(sorted(spans[worker]), axis)
        )
        shapes.append(f'<path fill="{_colour_of(worker)}" d="{path}"/>')
        if row % rows_per_label == 0:
            labels.append(_AxisLabel(y + row_height / 2, row_label.format(worker)))
    return _svg("When each worker was loading", stats, axis, row_height * len(spans), shapes, labels, grid=False)


def memory_chart(stats: Stats) -> str:
    """A line for each worker's private memory. It is empty if there is no reading."""
    timeline = _timeline_axis(stats)
    axis = timeline._replace(start=timeline.origin)  # memory is kept for the whole run
    lines = {}
    for worker, all_readings in stats.tasks.memory.items():
        readings = [reading for reading in all_readings if reading.when >= axis.origin]
        if readings:
            lines[worker] = readings
    if not lines:
        return ""

    top = _round_up(max(reading.private_bytes for readings in lines.values() for reading in readings))
    shapes = []
    for worker, readings in lines.items():
        points = [f"{axis.x(when):.1f},{_y(_MEMORY_HEIGHT, private / top):.1f}" for when, private in readings]
        line = " ".join([points[0], *points])  # the first twice, so that a single reading shows as a dot
        shapes.append(
            f'<polyline class="memory" stroke="{_colour_of(worker)}" '
            f'points="{line}"><title>worker {worker}</title></polyline>'
        )
    labels = _scale_labels(_MEMORY_HEIGHT, top, size)
    return _svg("The private memory of each worker", stats, axis, _MEMORY_HEIGHT, shapes, labels, grid=True)


def boundary_stride(stats: Stats) -> int:
    """The charts draw a line at the start of one epoch in so many."""
    return max(1, math.ceil(len(_epoch_starts(stats)) / _MAX_BOUNDARIES))


def _epoch_starts(stats: Stats) -> list[float]:
    return [asked for kind, asked, _, _ in stats.steps.calls if kind == STARTED]


def _timeline_axis(stats: Stats) -> _TimeAxis:
    """The axis that covers the latest calls."""
    _, first_asked, _, _ = stats.steps.calls[0]
    _, _, last_returned, _ = stats.steps.calls[-1]
    return _TimeAxis(start=first_asked, end=last_returned, origin=stats.steps.began or 0.0)


def _tallest_bars(stats: Stats, axis: _TimeAxis) -> list[_WaitBar]:
    """The longest of the calls that begin at each pixel."""
    calls = stats.steps.calls
    steps_shown = sum(1 for kind, _, _, _ in calls if kind == DELIVERED)
    step = stats.steps.batches - steps_shown
    by_pixel: defaultdict[int, _WaitBar] = defaultdict(_WaitBar)
    for kind, asked, returned, _ in calls:
        if kind == DELIVERED:
            step += 1
        pixel = round(axis.x(asked))
        by_pixel[pixel] = max(by_pixel[pixel], _WaitBar(returned - asked, asked, kind, step))
    return list(by_pixel.values())


def _bar_shape(bar: _WaitBar, axis: _TimeAxis, top: float) -> str:
    style = "edge"
    if bar.kind == DELIVERED:
        style = "wait"
        name = f"step {bar.step}"
    elif bar.kind == STARTED:
        name = "iter()"
    else:
        name = "the end of the epoch"
    width = axis.width(bar.asked, bar.asked + bar.seconds)
    height = max(0.5, bar.seconds / top * _WAIT_HEIGHT)
    y = _TOP_MARGIN + _WAIT_HEIGHT - height
    return (
        f'<rect class="{style}" x="{axis.x(bar.asked):.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}">'
        f"<title>{name}: {duration(bar.seconds)}</title></rect>"
    )


def _merge_spans(spans: Iterable[tuple[float, float]], axis: _TimeAxis) -> Iterator[tuple[float, float]]:
    """Turns sorted starts and ends into the left edge and the width of each shape, merging those that touch."""
    left = None
    right = 0.0
    for start, end in spans:
        x = axis.x(start)
        width = axis.width(start, end)
        if width > 4 * _MIN_WIDTH:  # a task that is wide enough keeps a gap before the next
            width -= _MIN_WIDTH
        if left is None:
            left = x
        elif x > right + _MIN_WIDTH / 2:
            yield left, right - left
            left = x
        right = max(right, x + width)
    if left is not None:
        yield left, right - left


def _svg(
    name: str, stats: Stats, axis: _TimeAxis, height: float, shapes: list[str], labels: list[_AxisLabel], *, grid: bool
) -> str:
    """Makes a chart of `shapes`, with the labels of both axes and a dashed line at the start of epochs."""
    bottom = _TOP_MARGIN + height
    parts = []
    for label in labels:
        parts.append(f'<text x="{_LEFT_MARGIN - 8}" y="{label.y + 4:.1f}" text-anchor="end">{label.text}</text>')
        if grid:
            parts.append(f'<path class="grid" d="M{_LEFT_MARGIN} {label.y:.1f}h{_PLOT_WIDTH}"/>')
    for seconds in axis.ticks():
        x = axis.x(axis.origin + seconds)
        parts.append(f'<text x="{x:.1f}" y="{bottom + 16:.1f}" text-anchor="middle">{seconds:.10g} s</text>')
    parts += shapes

    starts = _epoch_starts(stats)[:: boundary_stride(stats)]
    boundaries = "".join(f"M{axis.x(when):.1f} {_TOP_MARGIN}V{bottom:.1f}" for when in starts)
    parts.append(f'<path class="boundary" d="{boundaries}"/>')

    box = f"0 0 {_LEFT_MARGIN + _PLOT_WIDTH + _RIGHT_MARGIN} {bottom + _BOTTOM_MARGIN:.0f}"
    body = "".join(parts)
    return f'<svg viewBox="{box}" role="img" aria-label="{name}">{body}</svg>'


def _y(height: float, share: float) -> float:
    """Where a value is drawn that is this `share` of the top of the scale."""
    return _TOP_MARGIN + height * (1 - share)


def _scale_labels(height: float, top: float, format_value: Callable[[float], str]) -> list[_AxisLabel]:
    return [_AxisLabel(_y(height, share), format_value(top * share)) for share in (0, 0.5, 1)]


def _colour_of(worker: int) -> str:
    return _COLOURS[worker % len(_COLOURS)]


def _round_up(value: float) -> float:
    """Rounds up to 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(max(value, 1e-6)))
    for factor in (1, 2, 5):
        if factor * power >= value:
            return factor * power
    return 10 * power
