"""The format of a saved state. It is a few plain values, so that any checkpoint format can hold it.

``torch.distributed.checkpoint`` may take each value from another rank. So all that can differ between ranks is in
one of them, ``content``: a checksum, a space, and JSON text. Version 1 had the checksum under a key of its own.

Where each rank needs its own state, the same text stands under a fourth key too, such as ``rank_3``. A checkpoint that
merges the ranks' keys then holds all their states, and each rank reads its own in place of ``content``.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import xxhash

from unstall._rng.generators import States
from unstall._sampling.history import SavedHistory
from unstall._sampling.position import Position, SamplerSnapshot, WorkerStates
from unstall._transport.worker_state import CopyState, ReplayCheck, StreamSnapshot, WorkerState
from unstall._util import typed_json

_Record = TypeVar("_Record")

_FORMAT = "unstall.DataLoader"
_VERSION = 3
_RANK_KEY = re.compile(r"rank_\d+")
_MAX_KEYS_SHOWN = 8  # of a foreign state, in the message that refuses it


class LoaderShape(NamedTuple):
    """What a loader must have in common with the one that saved a state, to go on in the middle of its pass.

    The message that refuses a state shows the names of these fields.
    """

    iterable: bool
    dataset_length: int | None
    batches: int | None  # in a pass
    batch_size: int | None
    world_size: int
    sampler: str  # the name of its class, if that is a known one
    generators: tuple[str, ...]  # the names of those that a known sampler draws from


class SavedState(NamedTuple):
    """All that a state dict holds, decoded."""

    shape: LoaderShape
    history: SavedHistory
    generators: States  # those of the loader and its sampler, when the state was saved. The global ones are the user's
    epochs: tuple[int, ...]  # what ``set_epoch`` had last set
    position: Position | None  # None between passes
    worker_states: WorkerStates | None
    pass_number: int  # with steps_per_epoch, the latest pass that has begun
    steps: int  # with steps_per_epoch, the steps taken in an unfinished epoch
    saved_by: tuple[int, int] | None = None  # since version 2: the rank, and the initial seed of its shuffle
    # Since version 3. A state is the text of what an object's own ``state_dict`` gave.
    sampler_state: str | None = None
    dataset_state: str | None = None  # of the main process's map-style dataset
    copy_states: tuple[CopyState, ...] = ()  # and of the workers' copies of it
    copies_of: tuple[int, int] = (0, 0)  # the rank that had those workers, and their number
    problems: tuple[str, ...] = ()  # why a state is missing, in sentences for the user
    replicas: int | None = None  # of a ``DistributedSampler``
    main_generators: str | None = None  # those that the main process's stream stores, from which workers start
    shuffle_seeds: int | None = None  # a digest of those of a ``datasets`` stream, which cannot be restored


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
        "saved_by": "saver",
        "sampler_state": "sampler_state",
        "dataset_state": "dataset_state",
        "copy_states": "copy_states",
        "copies_of": "copies_of",
        "problems": "problems",
        "replicas": "replicas",
        "main_generators": "main_generators",
        "shuffle_seeds": "shuffle_seeds",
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
        "shuffles": "shuffles",
        "repeats": "repeats",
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
        "sampler_state": "sampler_state",
        "sampler_snapshot": "sampler_snapshot",
        "dealt": "dealt",
        "is_repeat": "is_repeat",
        "others_go_on": "others_go_on",
    },
    WorkerStates: {"rank": "rank", "workers": "workers", "base_seed": "base_seed", "turn": "turn", "states": "marks"},
    WorkerState: {
        "generators": "generators",
        "stream": "stream",
        "problem": "trouble",
        "stage": "stage",
        "batches": "batches",
        "errors": "errors",
        "attributes": "attributes",
        "snapshot": "snapshot",
        "checks": "checks",
        "collates": "collates",
        "has_own_state": "has_own_state",
        "loss": "loss",
    },
    StreamSnapshot: {
        "batches": "batches",
        "dataset": "dataset",
        "iterator": "iterator",
        "generators": "generators",
        "next_digest": "next_digest",
    },
    ReplayCheck: {
        "batch": "batch",
        "digest": "digest",
        "before": "before",
        "after": "after",
        "attributes": "attributes",
    },
    SamplerSnapshot: {"read": "read", "sampler": "sampler", "iterator": "iterator", "reader": "reader"},
    CopyState: {"worker": "worker", "state": "state", "is_stale": "is_stale"},
}
# The keys whose value is another record, or None.
_NESTED_RECORDS: dict[str, type[Any]] = {
    "shape": LoaderShape,
    "past": SavedHistory,
    "position": Position,
    "bookmarks": WorkerStates,
    "snapshot": StreamSnapshot,
    "sampler_snapshot": SamplerSnapshot,
}
# The keys whose value is a tuple of records. A worker that has no state has None.
_TUPLES_OF_RECORDS: dict[str, type[Any]] = {"marks": WorkerState, "checks": ReplayCheck, "copy_states": CopyState}


def encode_state(saved: SavedState, rank: int | None = None) -> dict[str, Any]:
    """Build the dict that ``state_dict()`` returns. With a `rank`, it has that rank's key too."""
    text = typed_json.write(_to_keys(saved))
    state: dict[str, Any] = {"format": _FORMAT, "version": _VERSION, "content": f"{_checksum(text)} {text}"}
    return state if rank is None else with_rank_key(state, rank)


def with_rank_key(state: dict[str, Any], rank: int) -> dict[str, Any]:
    return state | {rank_key(rank): state["content"]}


def rank_key(rank: int) -> str:
    return f"rank_{rank}"


def rank_keys_in(state: Mapping[Any, Any]) -> list[str]:
    """Return the keys that hold one rank's state each. Any other mapping than a loader's state has none."""
    if not _equals(state.get("format"), _FORMAT):
        return []
    return [key for key in state if isinstance(key, str) and _RANK_KEY.fullmatch(key)]


def decode_state(state: Any, rank: int = 0) -> SavedState:
    """Read a state dict of this version or an earlier one. Keys that a trainer has added to it are ignored.

    Raises:
        ValueError: The state is foreign, damaged, or from a newer unstall.
    """
    if not isinstance(state, Mapping) or not _equals(state.get("format"), _FORMAT):
        raise ValueError(f"This is not the state of an unstall.DataLoader, or it is damaged: {_describe(state)}.")
    version = state.get("version")
    if type(version) is int and version > _VERSION:
        raise ValueError(
            f"This state has version {version}, from a newer unstall. This one reads up to version {_VERSION}: upgrade."
        )
    try:
        return _from_keys(SavedState, typed_json.read(_verified_text(state, rank)))
    except (ValueError, TypeError, LookupError):
        raise ValueError(
            "This DataLoader state is damaged: a part is missing, or has changed since it was saved."
        ) from None


def _describe(foreign_state: Any) -> str:
    if isinstance(foreign_state, Mapping):
        return f"it has the keys {list(foreign_state)[:_MAX_KEYS_SHOWN]}"
    return f"it is a {type(foreign_state).__name__}"


def _verified_text(state: Mapping[str, Any], rank: int) -> str:
    """Return a state's JSON text if it matches its checksum. The caller supplies the message for any error."""
    content = state.get(rank_key(rank), state["content"])
    if type(content) is not str:
        raise TypeError
    if _equals(state["version"], _VERSION) or _equals(state["version"], 2):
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
    """Like ``==``, but safe for whatever a foreign state holds, such as an array."""
    return type(value) is type(expected) and value == expected


def _checksum(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode(errors="replace"))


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
        if key in _TUPLES_OF_RECORDS:
            value = tuple(_from_keys_or_none(_TUPLES_OF_RECORDS[key], item) for item in value)
        elif key in _NESTED_RECORDS:
            value = _from_keys_or_none(_NESTED_RECORDS[key], value)
        fields[field_of[key]] = value
    return record(**fields)


def _from_keys_or_none(record: type[_Record], saved: Mapping[str, Any] | None) -> _Record | None:
    return None if saved is None else _from_keys(record, saved)
