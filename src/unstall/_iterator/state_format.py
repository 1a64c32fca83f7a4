"""The saved state. It is three plain values, so that any checkpoint format can hold it.

``torch.distributed.checkpoint`` may take each value from another rank. So all that can differ between ranks is in
one of them, ``content``: a checksum, a space, and JSON text. Version 1 had the checksum under a key of its own.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import xxhash

from unstall._rng.generators import States
from unstall._sampling.history import Past
from unstall._sampling.position import Bookmarks, Position
from unstall._transport.messages import Bookmark
from unstall._util import typed_json as _text

_FORMAT = "unstall.DataLoader"
_VERSION = 2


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
    saver: tuple[int, int] | None = None  # since version 2: the rank, and the initial seed of its sampler's generator


def seal(saved: Saved) -> dict[str, Any]:
    text = _text.write(_fields(saved))
    return {"format": _FORMAT, "version": _VERSION, "content": f"{_checksum(text)} {text}"}


def unseal(state: Any) -> Saved:
    """Keys that a trainer has added are ignored."""
    if not isinstance(state, Mapping) or not _equals(state.get("format"), _FORMAT):
        found = (
            f"it has the keys {list(state)[:8]}" if isinstance(state, Mapping) else f"it is a {type(state).__name__}"
        )
        raise ValueError(f"This is not the state of an unstall.DataLoader, or it is damaged: {found}.")
    version = state.get("version")
    if type(version) is int and version > _VERSION:
        raise ValueError(
            f"This state has version {version}, from a newer unstall. This one reads up to version {_VERSION}: upgrade."
        )
    try:
        return _records(_text.read(_verified_text(state)))
    except (ValueError, TypeError, LookupError):
        raise ValueError(
            "This DataLoader state is damaged: a part is missing, or has changed since it was saved."
        ) from None


def _verified_text(state: Mapping[str, Any]) -> str:
    content = state["content"]
    if type(content) is not str:
        raise TypeError
    if _equals(state["version"], _VERSION):
        checksum, _, text = content.partition(" ")
    elif _equals(state["version"], 1):
        text = content
        # torch.distributed.checkpoint reads only the keys that today's state has, and so leaves this one out.
        checksum = state.get("checksum", _checksum(text))
    else:
        raise ValueError
    if not _equals(checksum, _checksum(text)):
        raise ValueError
    return text


def _records(fields: dict[str, Any]) -> Saved:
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
