"""Each worker holds its own copy of the dataset."""

from unstall._doctor.findings.base import Finding
from unstall._doctor.measures import Measures
from unstall._doctor.words import counted, size

_LEAST_HOLDING = 24e6  # bytes: a worker needs about this much for itself anyway
_LEAST_PRIVATE = 48e6
_LEAST_COPIED = 0.2  # of the attribute, since a short run touches only part of it
_LEAST_GROWTH = 256e6  # with no attribute to blame: more than an allocator keeps for large samples
_LEAST_READINGS = 4


def memory_copy(measures: Measures) -> Finding | None:
    tasks, holding = measures.stats.tasks, measures.setup.holding
    if not tasks.peak_memory:
        return None
    peaks = tasks.peak_memory.values()
    most = max(peaks)
    each = size(most) if size(min(peaks)) == size(most) else f"{size(min(peaks))} to {size(most)}"
    evidence = f"Private memory is {each} in each of {counted(len(peaks), 'worker')}, {size(sum(peaks))} in all."
    is_heavy = holding is not None and holding.bytes >= _LEAST_HOLDING
    if holding is not None and is_heavy and most >= max(_LEAST_PRIVATE, _LEAST_COPIED * holding.bytes):
        return Finding(
            "memory-copy",
            f"{evidence} {holding.name} is about {float(f'{holding.objects:.2g}'):,.0f} Python objects "
            f"({size(holding.bytes)}), and a worker gets its own copy of each one that it reads.",
            f"Call unstall.pack(dataset) before making the loader, or keep {holding.name} in an unstall.PackedList "
            f"or a NumPy array. Expect to save up to {size(min(most, holding.bytes))} in each worker.",
        )
    growth = max(map(_growth, tasks.memory.values()))
    if growth < _LEAST_GROWTH:
        return None
    return Finding(
        "memory-copy",
        f"{evidence} It grew by {size(growth)} as the run went on, and no attribute of the dataset accounts for that.",
        "If the dataset keeps what it has loaded, use unstall.cache(dataset), which all workers share. "
        "If it reads a large list from elsewhere, keep that in an unstall.PackedList.",
    )


def _growth(readings: list[tuple[float, int]]) -> int:
    """What has stayed, and is not the size of the batch that happened to be in hand."""
    sizes = [count for _, count in readings]
    if len(sizes) < _LEAST_READINGS:
        return 0
    part = max(2, len(sizes) // 4)
    return min(sizes[-part:]) - max(sizes[:part])
