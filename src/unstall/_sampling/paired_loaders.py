"""Warns when two loaders that would draw alike under torch may not do so here.

Users zip a loader of images with one of masks, and give their stored generators one seed. Under torch that is enough,
since stored generators ignore the loader's base seed. Here their seeds follow it.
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


class _LatestPass(NamedTuple):
    """How a loader's latest pass began. It is kept until the next one begins, or the loader is dropped."""

    cursor: "weakref.ref[SamplerCursor]"
    pass_seed: int
    keys: list[Any]  # of its first batches


# Each loader has one `StoredSeeds`, which stands for it here.
_latest_passes: "weakref.WeakKeyDictionary[StoredSeeds, _LatestPass]" = weakref.WeakKeyDictionary()
_warned: "weakref.WeakSet[StoredSeeds]" = weakref.WeakSet()

_PartnerTest = Callable[[StoredSeeds, _LatestPass], bool]


def note_start(cursor: SamplerCursor, pass_seed: int) -> None:
    """Record a pass that begins. Warn, once for each loader, if another seems to be its pair but has other seeds."""
    stored = cursor.stored_seeds
    if not stored.own_seeds:
        return
    keys = [request.keys for request in itertools.islice(cursor.window, _COMPARED_BATCHES)]
    _latest_passes[stored] = _LatestPass(weakref.ref(cursor), pass_seed, keys)
    if not keys or stored in _warned:
        return

    def reads_alike_with_other_seeds(_: StoredSeeds, other_pass: _LatestPass) -> bool:
        other_cursor = other_pass.cursor()
        if other_cursor is None or other_cursor.finished:
            return False
        return other_pass.pass_seed != pass_seed and all(map(same_keys, keys, other_pass.keys))

    if _has_partner(stored, reads_alike_with_other_seeds):
        _warned.add(stored)
        warnings.warn(
            "Two loaders read the same indices, and their datasets hold generators with the same seed. "
            f"{_IF_PAIRED}pass mode='torch' to both: each now gets draws of its own. "
            "If they need not, give the generators different seeds.",
            stacklevel=2,
        )


def note_untying(stored: StoredSeeds) -> None:
    """Warn if untying has changed the seeds of a loader that was in step with another.

    The other loader cannot know which of the untied generators is still its pair.
    """

    def was_in_step(other_stored: StoredSeeds, other_pass: _LatestPass) -> bool:
        has_same_pass_seed = other_pass.pass_seed == _latest_passes[stored].pass_seed
        return has_same_pass_seed and other_stored.own_seeds != stored.own_seeds

    if stored in _latest_passes and _has_partner(stored, was_in_step):
        warnings.warn(
            "Several generators of this dataset have one seed, which a generator of another loader has too. "
            f"{_IF_PAIRED}they may now fall out of step. "
            "Give the generators that are not paired other seeds, or pass mode='torch' to both loaders.",
            stacklevel=2,
        )


def _has_partner(stored: StoredSeeds, fits: _PartnerTest) -> bool:
    """Return whether another live loader fits, and has a generator with one of this loader's own seeds."""
    if not _search_for_partner(stored, fits):
        return False
    gc.collect()  # the other loader may have been dropped, and be held only by a reference cycle
    return _search_for_partner(stored, fits)


def _search_for_partner(stored: StoredSeeds, fits: _PartnerTest) -> bool:
    own_seeds = set(stored.own_seeds)
    for other_stored, other_pass in list(_latest_passes.items()):
        if other_stored is stored or own_seeds.isdisjoint(other_stored.own_seeds):
            continue
        if fits(other_stored, other_pass):
            return True
    return False
