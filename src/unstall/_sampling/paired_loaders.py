"""Warns when two loaders that would draw alike under torch may not do so here.

Users zip a loader of images with one of masks, and give their stored generators one seed.
"""

import gc
import itertools
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from unstall._sampling.cursor import SamplerCursor
from unstall._sampling.reader import same_keys
from unstall._sampling.stored_seeds import StoredSeeds

_COMPARED_BATCHES = 2
_IF_PAIRED = "If the two loaders must draw alike, as for images and their masks, "


class _Start(NamedTuple):
    """How a loader's latest lap began."""

    cursor: "weakref.ref[SamplerCursor]"
    pass_seed: int
    keys: list[Any]  # of its first batches


_starts: "weakref.WeakKeyDictionary[StoredSeeds, _Start]" = weakref.WeakKeyDictionary()
_warned: "weakref.WeakSet[StoredSeeds]" = weakref.WeakSet()


def note_start(cursor: SamplerCursor, pass_seed: int) -> None:
    """Call it as a lap begins. Our seeds follow each loader's base seed, which torch's stored generators ignore."""
    stored = cursor.stored_seeds
    if not stored.own_seeds:
        return
    keys = [request.keys for request in itertools.islice(cursor.window, _COMPARED_BATCHES)]
    _starts[stored] = _Start(weakref.ref(cursor), pass_seed, keys)

    def reads_alike(_: StoredSeeds, start: _Start) -> bool:
        other = start.cursor()
        is_under_way = other is not None and not other.finished
        return is_under_way and start.pass_seed != pass_seed and all(map(same_keys, keys, start.keys))

    if keys and stored not in _warned and _has_partner(stored, reads_alike):
        _warned.add(stored)
        warnings.warn(
            "Two loaders read the same indices, and their datasets hold generators with the same seed. "
            f"{_IF_PAIRED}pass mode='torch' to both: each now gets draws of its own. "
            "If they need not, give the generators different seeds.",
            stacklevel=2,
        )


def note_untying(stored: StoredSeeds) -> None:
    """Call it when untying has changed the seeds. Another loader cannot know which generator is still its pair."""

    def was_in_step(other: StoredSeeds, start: _Start) -> bool:
        return start.pass_seed == _starts[stored].pass_seed and other.own_seeds != stored.own_seeds

    if stored in _starts and _has_partner(stored, was_in_step):
        warnings.warn(
            "Several generators of this dataset have one seed, which a generator of another loader has too. "
            f"{_IF_PAIRED}they may now fall out of step. "
            "Give the generators that are not paired other seeds, or pass mode='torch' to both loaders.",
            stacklevel=2,
        )


def _has_partner(stored: StoredSeeds, fits: Callable[[StoredSeeds, _Start], bool]) -> bool:
    """Whether another loader fits, and has a generator with one of this loader's own seeds."""

    def search() -> bool:
        seeds = set(stored.own_seeds)
        others = [(other, start) for other, start in list(_starts.items()) if other is not stored]
        return any(fits(other, start) for other, start in others if not seeds.isdisjoint(other.own_seeds))

    if not search():
        return False
    gc.collect()  # the other loader may have been dropped, and be held only by a reference cycle
    return search()
