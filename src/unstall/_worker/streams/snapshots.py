"""Takes a stream's own state in the middle of a pass, and opens a stream at such a state."""

from collections.abc import Iterator
from typing import Any

from unstall._doctor.recording.digests import loose_digest_of
from unstall._rng.seeds import mix
from unstall._transport.worker_state import StreamSnapshot
from unstall._util.own_state import has_state, load_state, save_state, state_or_none
from unstall._worker.streams.batches import open_stream


def has_any_state(dataset: Any, iterator: Iterator[Any]) -> bool:
    return has_state(dataset) or has_state(iterator)


def take_snapshot(dataset: Any, iterator: Iterator[Any], batches: int, max_bytes: int | None = None) -> StreamSnapshot:
    """Return the states of the dataset and of its iterator, as far as they have any. It raises what they raise."""
    iterator_state = None
    if iterator is not dataset and has_state(iterator):
        iterator_state = save_state(iterator, max_bytes)
    return StreamSnapshot(batches, save_state(dataset, max_bytes) if has_state(dataset) else None, iterator_state)


def digest_snapshot(snapshot: StreamSnapshot) -> int:
    return mix(snapshot.dataset, snapshot.iterator)


def digest_items(items: list[Any]) -> int:
    """Digest the first and the last item of a batch."""
    last = loose_digest_of(items[-1]) if len(items) > 1 else None
    return mix(len(items), loose_digest_of(items[0]), last)


def open_at(dataset: Any, snapshot: StreamSnapshot) -> Iterator[Any]:
    """Return an iterator that goes on from a snapshot.

    Most datasets need their state before ``iter()``. One that opens its file there cannot take it until afterwards,
    and one that is its own iterator may rewind there.
    """
    needs_state_again = False
    if snapshot.dataset is not None:
        try:
            load_state(dataset, snapshot.dataset)
        except Exception:
            needs_state_again = True
    iterator = open_stream(dataset)
    if snapshot.dataset is not None:
        has_rewound = iterator is dataset and state_or_none(dataset) != snapshot.dataset
        if needs_state_again or has_rewound:
            load_state(dataset, snapshot.dataset)
    if snapshot.iterator is not None:
        load_state(iterator, snapshot.iterator)
    return iterator
