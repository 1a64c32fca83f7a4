"""The length of an object that may have none."""

from typing import Any


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except Exception:
        return None


def length_or_zero(dataset: Any) -> int:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return 0
