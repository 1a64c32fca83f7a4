"""The length of an object that may have none."""

from typing import Any


def length_of(sized: Any) -> int | None:
    """Return ``len(sized)``, or None if that raises any exception."""
    try:
        return len(sized)
    except Exception:
        return None


def length_or_zero(dataset: Any) -> int:
    """Return ``len(dataset)``, or 0 if the dataset defines no length. Any other error in ``__len__`` is raised."""
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return 0
