"""The timeline as a Chrome trace, which Perfetto opens: a process for each loader, and a thread for each worker."""

from collections.abc import Iterator, Sequence
from typing import Any

from unstall._doctor import text
from unstall._doctor.diagnosis import Diagnosis
from unstall._doctor.measures import Measures
from unstall._doctor.recording.steps import DELIVERED, ENDED, STARTED

_TraceEvent = dict[str, Any]

_CALL_NAMES = {STARTED: "iter()", DELIVERED: "wait", ENDED: "end of epoch"}
_MAIN_THREAD = 0  # the workers' threads follow


def chrome_trace(diagnoses: Sequence[Diagnosis]) -> dict[str, Any]:
    """The trace of all the loaders, ready for ``json.dumps``. Its time begins at the first call of any."""
    first_calls = [diagnosis.measures.stats.steps.began for diagnosis in diagnoses]
    origin = min((began for began in first_calls if began is not None), default=0.0)
    events = []
    for pid, diagnosis in enumerate(diagnoses, 1):
        events += [{**event, "pid": pid} for event in _loader_events(diagnosis.measures, origin)]
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _loader_events(measures: Measures, origin: float) -> Iterator[_TraceEvent]:
    yield _label("process_name", _MAIN_THREAD, f"{text.title(measures)}, rank {measures.setup.rank}")
    yield _label("thread_name", _MAIN_THREAD, "main process")
    yield from _call_events(measures, origin)
    yield from _task_events(measures, origin)
    yield from _memory_events(measures, origin)


def _call_events(measures: Measures, origin: float) -> Iterator[_TraceEvent]:
    """A span for each call, and for each training step between two calls."""
    step_began = None
    for kind, asked, returned, _ in measures.stats.steps.calls:
        if step_began is not None and kind != STARTED and asked > step_began:
            yield _span("step", _MAIN_THREAD, step_began - origin, asked - origin)
        yield _span(_CALL_NAMES[kind], _MAIN_THREAD, asked - origin, returned - origin)
        step_began = returned if kind == DELIVERED else None


def _task_events(measures: Measures, origin: float) -> Iterator[_TraceEvent]:
    """A span for each task, on its worker's thread."""
    has_collation_tasks = measures.setup.kind == "unstall" and measures.workers > 0
    busy_until: dict[int, float] = {}
    for task in sorted(measures.stats.tasks.latest, key=lambda task: task.end):
        thread = _thread_of(task.worker)
        if task.worker in busy_until:
            # Spans on one thread must not cross, and a collation may have run in the middle of another task.
            start = max(task.start, busy_until[task.worker])
        else:
            start = task.start
            yield _label("thread_name", thread, f"worker {task.worker}" if measures.workers else "loading")
        busy_until[task.worker] = task.end
        name = "load"
        if has_collation_tasks and not task.samples:
            name = "collate"
        yield _span(name, thread, start - origin, task.end - origin, samples=task.samples)


def _memory_events(measures: Measures, origin: float) -> Iterator[_TraceEvent]:
    """A counter for each worker's private memory."""
    for worker, readings in measures.stats.tasks.memory.items():
        for reading in readings:
            yield {
                "name": f"private memory of worker {worker}",
                "ph": "C",
                "tid": _thread_of(worker),
                "ts": _timestamp(reading.when - origin),
                "args": {"MB": round(reading.private_bytes / 1e6, 1)},
            }


def _span(name: str, thread: int, start: float, end: float, **details: int) -> _TraceEvent:
    """`start` and `end` are in seconds since the trace began."""
    microseconds = _timestamp(end) - _timestamp(start)
    return {"name": name, "ph": "X", "tid": thread, "ts": _timestamp(start), "dur": microseconds, "args": details}


def _label(kind: str, thread: int, name: str) -> _TraceEvent:
    return {"name": kind, "ph": "M", "tid": thread, "args": {"name": name}}


def _thread_of(worker: int) -> int:
    return worker + 1


def _timestamp(seconds: float) -> int:
    return max(0, round(seconds * 1e6))
