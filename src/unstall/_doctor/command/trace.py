"""The record as a Chrome trace, which Perfetto opens: a process for each loader, and a thread for each worker."""

from collections.abc import Iterator, Sequence
from typing import Any

from unstall._doctor import text
from unstall._doctor.case import Case
from unstall._doctor.recording.steps import DELIVERED, ENDED, STARTED

_CALLS = {STARTED: "iter()", DELIVERED: "wait", ENDED: "end of epoch"}
_TRAINER = 0  # the workers' threads follow


def chrome_trace(cases: Sequence[Case]) -> dict[str, Any]:
    origin = min((began for case in cases if (began := case.measures.stats.steps.began) is not None), default=0.0)
    events = [{**event, "pid": number} for number, case in enumerate(cases, 1) for event in _events(case, origin)]
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _events(case: Case, origin: float) -> Iterator[dict[str, Any]]:
    measures = case.measures
    steps, tasks = measures.stats.steps, measures.stats.tasks

    def at(when: float) -> int:
        return max(0, round((when - origin) * 1e6))

    def span(name: str, thread: int, start: float, end: float, **details: int) -> dict[str, Any]:
        return {"name": name, "ph": "X", "tid": thread, "ts": at(start), "dur": at(end) - at(start), "args": details}

    def label(kind: str, thread: int, name: str) -> dict[str, Any]:
        return {"name": kind, "ph": "M", "tid": thread, "args": {"name": name}}

    yield label("process_name", _TRAINER, f"{text.title(case)}, rank {measures.setup.rank}")
    yield label("thread_name", _TRAINER, "trainer")
    delivered = None
    for kind, asked, returned, _ in steps.calls:
        if delivered is not None and kind != STARTED and asked > delivered:
            yield span("step", _TRAINER, delivered, asked)
        yield span(_CALLS[kind], _TRAINER, asked, returned)
        delivered = returned if kind == DELIVERED else None

    free_from: dict[int, float] = {}
    for task in sorted(tasks.latest, key=lambda task: task.start + task.seconds):
        if task.worker not in free_from:
            yield label("thread_name", task.worker + 1, f"worker {task.worker}" if measures.workers else "loading")
        # Spans on one thread must not cross, and a collation may have run in the middle of another task.
        start, end = max(task.start, free_from.get(task.worker, task.start)), task.start + task.seconds
        free_from[task.worker] = end
        name = "collate" if measures.setup.kind == "unstall" and measures.workers and not task.samples else "load"
        yield span(name, task.worker + 1, start, end, samples=task.samples)
    for worker, readings in tasks.memory.items():
        for when, count in readings:
            name = f"private memory of worker {worker}"
            yield {"name": name, "ph": "C", "tid": worker + 1, "ts": at(when), "args": {"MB": round(count / 1e6, 1)}}
