"""The finding that each worker holds its own copy of the dataset."""

from collections.abc import Collection

from unstall._doctor.findings.base import Finding
from unstall._doctor.formatting import counted, size
from unstall._doctor.measures import Measures
from unstall._doctor.recording.tasks import MemoryReading
from unstall._inspect.python_objects import PythonObjects

# What it takes to blame an attribute of the dataset.
_MIN_ATTRIBUTE_BYTES = 24e6  # a worker needs about this much for itself anyway
_MIN_PRIVATE_BYTES = 48e6
_MIN_COPIED_SHARE = 0.2  # of the attribute, since a short run touches only part of it

# What it takes with no attribute to blame.
_MIN_GROWTH_BYTES = 256e6  # more than an allocator keeps for large samples
_MIN_READINGS = 4


def memory_copy(measures: Measures) -> Finding | None:
    """Finds that the workers copy a large attribute of the dataset, or that their memory keeps growing."""
    tasks = measures.stats.tasks
    if not tasks.peak_memory:
        return None
    peaks = tasks.peak_memory.values()
    evidence = _describe_peaks(peaks)

    attribute = measures.setup.python_objects
    if attribute is not None and _is_copied(attribute, max(peaks)):
        rounded_count = float(f"{attribute.objects:.2g}")
        saving = min(max(peaks), attribute.bytes)
        return Finding(
            "memory-copy",
            f"{evidence} {attribute.name} is about {rounded_count:,.0f} Python objects "
            f"({size(attribute.bytes)}), and a worker gets its own copy of each one that it reads.",
            f"Call unstall.pack(dataset) before making the loader, or keep {attribute.name} in an unstall.PackedList "
            f"or a NumPy array. Expect to save up to {size(saving)} in each worker.",
        )

    growth = max(map(_lasting_growth, tasks.memory.values()))
    if growth < _MIN_GROWTH_BYTES:
        return None
    return Finding(
        "memory-copy",
        f"{evidence} It grew by {size(growth)} as the run went on, and no attribute of the dataset accounts for that.",
        "If the dataset keeps what it has loaded, use unstall.cache(dataset), which all workers share. "
        "If it reads a large list from elsewhere, keep that in an unstall.PackedList.",
    )


def _describe_peaks(peaks: Collection[int]) -> str:
    lowest = size(min(peaks))
    highest = size(max(peaks))
    each = highest if lowest == highest else f"{lowest} to {highest}"
    return f"Private memory is {each} in each of {counted(len(peaks), 'worker')}, {size(sum(peaks))} in all."


def _is_copied(attribute: PythonObjects, private_bytes: int) -> bool:
    if attribute.bytes < _MIN_ATTRIBUTE_BYTES:
        return False
    return private_bytes >= max(_MIN_PRIVATE_BYTES, _MIN_COPIED_SHARE * attribute.bytes)


def _lasting_growth(readings: list[MemoryReading]) -> int:
    """The bytes by which a worker has grown for good, which leaves out the batch that happened to be in hand."""
    sizes = [reading.private_bytes for reading in readings]
    if len(sizes) < _MIN_READINGS:
        return 0
    quarter = max(2, len(sizes) // 4)
    return min(sizes[-quarter:]) - max(sizes[:quarter])
