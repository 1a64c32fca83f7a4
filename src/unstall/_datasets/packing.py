"""Swaps a dataset's long lists for ``PackedList``s, where that changes nothing."""

import functools
import logging
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from unstall._datasets.columns import write_column
from unstall._datasets.encoding import Encoder
from unstall._datasets.keeper import harmless_changes
from unstall._datasets.packed_list import PackedList, wrap
from unstall._datasets.trial import agree, try_out
from unstall._inspect import kinds
from unstall._inspect.edits import edited_attributes
from unstall._inspect.kinds import Kind
from unstall._inspect.long_lists import SHORTEST, Found, find_lists
from unstall._util.package import public

_log = logging.getLogger("unstall")

_Swap = tuple[Found, PackedList[Any]]


@public
def pack(dataset: Any) -> dict[str, PackedList[Any]]:
    """Replace the dataset's lists of 1,000 items or more, at any depth, with ``PackedList``s. Returns them by path.

    A list is left alone if the dataset seems to edit it or its items, if its items share parts or cannot be copied,
    or if a few samples, loaded in a forked process, come out otherwise. The ``unstall`` logger says why, at INFO.

    >>> from torch.utils.data import Subset
    >>> list(pack(Subset(range(5000), list(range(2000)))))
    ['indices']
    """
    if type(dataset) is list and len(dataset) >= SHORTEST:
        raise TypeError("pack cannot replace a list that is itself the dataset. Use unstall.PackedList(items).")
    swaps = [(found, packed) for found in find_lists(dataset) if (packed := _packed(found)) is not None]
    swaps = _proven(dataset, swaps)
    with harmless_changes():
        _apply(swaps)
    return {place.path(): packed for found, packed in swaps for place in found.places}


def _packed(found: Found) -> PackedList[Any] | None:
    if found.objection is not None:
        _leave(found, found.objection)
    elif _is_edited(found):
        _leave(found, "the dataset's code may edit it, or its items")
    else:
        try:
            return wrap(write_column(found.items, _FaithfulEncoder))
        except TypeError as error:
            _leave(found, str(error))
    return None


def _leave(found: Found, reason: str) -> None:
    _log.info("pack leaves %s alone: %s", found.places[0].path(), reason)


def _is_edited(found: Found) -> bool:
    """By a method of any object on the way to it, under the name of the attribute that is nearest to it."""
    for place in found.places:
        attributes = [step for step in place.lineage() if step.is_attribute]
        if any(attributes[0].key in edited_attributes(step.holder.__class__) for step in attributes):
            return True
    return False


def _proven(dataset: Any, swaps: list[_Swap]) -> list[_Swap]:
    """Those with which the dataset gives the samples that it gave."""

    def digests(some: list[_Swap]) -> list[bytes]:
        return try_out(dataset, functools.partial(_apply, some))

    before = digests([]) if swaps else []
    if not before or agree(before, digests(swaps)) or not agree(before, digests([])):  # the last: it proves nothing
        return swaps
    groups = defaultdict(list)  # a thousand shards of one class stand or fall together
    for found, packed in swaps:
        place = found.places[0]
        groups[type(place.holder), place.is_attribute and place.key].append((found, packed))
    kept: list[_Swap] = []
    for group in groups.values():
        if len(groups) > 1 and agree(before, digests(kept + group)):
            kept += group
        else:
            for found, _ in group:
                _leave(found, "with it packed, the dataset gave other samples")
    return kept


def _apply(swaps: list[_Swap]) -> None:
    for found, packed in swaps:
        for place in found.places:
            place.set(packed)


class _FaithfulEncoder(Encoder):
    """Refuses what a copy could not stand in for."""

    def reducer_override(self, value: Any) -> Any:
        kind = kinds.kind_of(type(value))
        if isinstance(value, torch.Tensor):
            is_alive = value.requires_grad or not value.is_cpu or (value.layout is torch.strided and value.is_shared())
        elif isinstance(value, np.ndarray):
            is_alive = kinds.sharing_of(value) is not None
        else:
            is_alive = kind in (Kind.LIVE, Kind.GENERATOR, Kind.OPAQUE) or type(value) is object
        if is_alive or kinds.is_undecoded_image(value) or kinds.is_shared_ctype(value):
            raise TypeError(f"a copy of its {type(value).__name__} would not be the same")
        return super().reducer_override(value)
