"""The saved state. It is four plain values, so that any checkpoint format can hold it; one is JSON text."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import xxhash

from unstall._plan.laps import Past
from unstall._plan.position import Bookmarks, Position
from unstall._state import text as _text
from unstall._state.bookmarks import Bookmark
from unstall._state.generators import States

_FORMAT = "unstall.DataLoader"
_VERSION = 1


class Shape(NamedTuple):
    """What a pass must have in common with the one that it continues."""

    iterable: bool
    dataset_length: int | None
    batches: int | None
    batch_size: int | None
    world_size: int
    sampler: str
    generators: tuple[str, ...]


class Saved(NamedTuple):
    shape: Shape
    past: Past
    generators: States  # the loader's own, as they were at the time
    epochs: tuple[int, ...]
    position: Position | None  # None between passes
    bookmarks: Bookmarks | None
    wrap: int  # with steps_per_epoch, the latest wrap that has begun
    steps: int  # and the steps taken in an unfinished epoch


def seal(saved: Saved) -> dict[str, Any]:
    content = _text.write(_fields(saved))
    return {"format": _FORMAT, "version": _VERSION, "content": content, "checksum": _checksum(content)}


def unseal(state: Any) -> Saved:
    """Keys that a trainer has added are ignored."""
    if not isinstance(state, Mapping) or not _equals(state.get("format"), _FORMAT):
        found = (
            f"it has the keys {list(state)[:8]}" if isinstance(state, Mapping) else f"it is a {type(state).__name__}"
        )
        raise ValueError(f"This is not the state of an unstall.DataLoader, or it is damaged: {found}.")
    version, content = state.get("version"), state.get("content")
    if type(version) is int and version > _VERSION:
        raise ValueError(
            f"This state has version {version}, from a newer unstall. This one reads up to version {_VERSION}: upgrade."
        )
    if not (_equals(version, _VERSION) and type(content) is str and _equals(state.get("checksum"), _checksum(content))):
        raise ValueError("This DataLoader state is damaged: a part is missing, or has changed since it was saved.")
    fields = _text.read(content)
    if (bookmarks := fields["bookmarks"]) is not None:
        bookmarks["marks"] = tuple(mark and Bookmark(**mark) for mark in bookmarks["marks"])
    records = {"shape": Shape, "past": Past, "position": Position, "bookmarks": Bookmarks}
    return Saved(**fields | {name: fields[name] and record(**fields[name]) for name, record in records.items()})


def _equals(value: Any, expected: object) -> bool:
    return type(value) is type(expected) and value == expected


def _checksum(content: str) -> str:
    return xxhash.xxh3_64_hexdigest(content.encode(errors="replace"))


def _fields(value: Any) -> Any:
    """Records are saved by the names of their fields, so that a later version can add some."""
    if hasattr(value, "_asdict"):
        return {name: _fields(part) for name, part in value._asdict().items()}
    return tuple(map(_fields, value)) if type(value) is tuple else value
