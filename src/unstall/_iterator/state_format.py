"""The saved state. It is three plain values, so that any checkpoint format can hold it.

``torch.distributed.checkpoint`` may take each value from another rank. So all that can differ between ranks is in
one of them, ``content``: a checksum, a space, and JSON text. Version 1 had the checksum under a key of its own.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import xxhash

from unstall._rng.generators import States
from unstall._sampling.history import SavedHistory
from unstall._sampling.position import Position, WorkerStates
from unstall._transport.messages import WorkerState
from unstall._util import typed_json as _text

_Record = TypeVar("_Record")

_FORMAT = "unstall.DataLoader"
_VERSION = 2


class LoaderShape(NamedTuple):
    """What a pass must have in common with the one that it continues."""

    iterable: bool
    dataset_length: int | None
    batches: int | None
    batch_size: int | None
    world_size: int
    sampler: str
    generators: tuple[str, ...]


class SavedState(NamedTuple):
    shape: LoaderShape
    history: SavedHistory
    generators: States  # the loader's own, as they were at the time
    epochs: tuple[int, ...]
    position: Position | None  # None between passes
    worker_states: WorkerStates | None
    pass_number: int  # with steps_per_epoch, the latest wrap that has begun
    steps: int  # and the steps taken in an unfinished epoch
    saver: tuple[int, int] | None = None  # since version 2: the rank, and the initial seed of its sampler's generator


# For each record: the key that each field is saved under. A field may be renamed, but its key must stay. The order of
# the keys is that of the fields. A key that an earlier version lacks gets the field's default.
_KEYS: dict[type[Any], dict[str, str]] = {
    SavedState: {
        "shape": "shape",
        "history": "past",
        "generators": "generators",
        "epochs": "epochs",
        "position": "position",
        "worker_states": "bookmarks",
        "pass_number": "wrap",
        "steps": "steps",
        "saver": "saver",
    },
    LoaderShape: {
        "iterable": "iterable",
        "dataset_length": "dataset_length",
        "batches": "batches",
        "batch_size": "batch_size",
        "world_size": "world_size",
        "sampler": "sampler",
        "generators": "generators",
    },
    SavedHistory: {
        "passes": "laps",
        "first_seed": "first_seed",
        "kept_seed": "kept_seed",
        "seen": "seen",
        "own_seeds": "own_seeds",
        "groups": "groups",
    },
    Position: {
        "number": "number",
        "delivered": "delivered",
        "base_seed": "base_seed",
        "drawn_seed": "drawn_seed",
        "pipe_seed": "pipe_seed",
        "epochs": "epochs",
        "states_at_iter": "at_iter",
        "states_at_first_read": "at_first",
        "shuffle_seed": "shuffle_seed",
        "read": "read",
        "ended": "ended",
        "waiting": "waiting",
        "order_digest": "proof",
    },
    WorkerStates: {"rank": "rank", "workers": "workers", "base_seed": "base_seed", "turn": "turn", "states": "marks"},
    WorkerState: {"generators": "generators", "stream": "stream", "problem": "trouble", "stage": "stage"},
}
# The keys whose value is another record, or None. "marks" has one for each worker.
_RECORDS: dict[str, type[Any]] = {
    "shape": LoaderShape,
    "past": SavedHistory,
    "position": Position,
    "bookmarks": WorkerStates,
}


def encode_state(saved: SavedState) -> dict[str, Any]:
    text = _text.write(_to_keys(saved))
    return {"format": _FORMAT, "version": _VERSION, "content": f"{_checksum(text)} {text}"}


def decode_state(state: Any) -> SavedState:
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
        return _from_keys(SavedState, _text.read(_verified_text(state)))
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


def _equals(value: Any, expected: object) -> bool:
    return type(value) is type(expected) and value == expected


def _checksum(content: str) -> str:
    return xxhash.xxh3_64_hexdigest(content.encode(errors="replace"))


def _to_keys(value: Any) -> Any:
    """Turn records into dicts, at any depth."""
    if type(value) in _KEYS:
        return {key: _to_keys(getattr(value, field)) for field, key in _KEYS[type(value)].items()}
    if type(value) is tuple:
        return tuple(map(_to_keys, value))
    return value


def _from_keys(record: type[_Record], saved: Mapping[str, Any]) -> _Record:
    """The reverse of `_to_keys`. Raises KeyError for an unknown key, and TypeError for a missing one."""
    field_of = {key: field for field, key in _KEYS[record].items()}
    fields = {}
    for key, value in dict(saved).items():
        if key == "marks":
            value = tuple(state and _from_keys(WorkerState, state) for state in value)
        elif key in _RECORDS and value is not None:
            value = _from_keys(_RECORDS[key], value)
        fields[field_of[key]] = value
    return record(**fields)
