"""``pack``: replaces a dataset's long lists with ``PackedList``s, where that changes nothing."""

import functools
import logging
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch

from unstall._datasets.columns import write_column
from unstall._datasets.encoding import Encoder
from unstall._datasets.keeper import harmless_changes
from unstall._datasets.packed_list import PackedList, packed_list_from
from unstall._datasets.trial import digests_agree, trial_digests
from unstall._inspect import kinds
from unstall._inspect.edits import edited_attributes
from unstall._inspect.kinds import Kind
from unstall._inspect.long_lists import MIN_LENGTH, LongList, find_long_lists
from unstall._util.package import public

_LOG = logging.getLogger("unstall")


class _ListSwap(NamedTuple):
    """One of the dataset's lists, and the copy that may replace it."""

    original: LongList
    packed: PackedList[Any]


@public
def pack(dataset: Any) -> dict[str, PackedList[Any]]:
    """Replace the dataset's lists of 1,000 items or more, at any depth, with ``PackedList``s. Returns them by path.

    A list is left alone if the dataset seems to edit it or its items, if its items share parts or cannot be copied,
    or if a few samples, loaded in a forked process, come out otherwise. The ``unstall`` logger says why, at INFO.

    >>> from torch.utils.data import Subset
    >>> list(pack(Subset(range(5000), list(range(2000)))))
    ['indices']
    """
    if type(dataset) is list and len(dataset) >= MIN_LENGTH:
        raise TypeError("pack cannot replace a list that is itself the dataset. Use unstall.PackedList(items).")
    swaps = _swaps_that_keep_samples(dataset, _candidate_swaps(dataset))
    with harmless_changes():
        _apply(swaps)
    return {reference.path(): swap.packed for swap in swaps for reference in swap.original.references}


def _candidate_swaps(dataset: Any) -> list[_ListSwap]:
    """Pack each long list that seems safe to replace. The dataset is left as it is."""
    swaps = []
    for long_list in find_long_lists(dataset):
        if long_list.reason_to_keep is not None:
            _log_left_alone(long_list, long_list.reason_to_keep)
            continue
        if _may_be_edited(long_list):
            _log_left_alone(long_list, "the dataset's code may edit it, or its items")
            continue
        try:
            packed = packed_list_from(write_column(long_list.items, _FaithfulEncoder))
        except TypeError as error:
            _log_left_alone(long_list, str(error))
        else:
            swaps.append(_ListSwap(long_list, packed))
    return swaps


def _log_left_alone(long_list: LongList, reason: str) -> None:
    _LOG.info("pack leaves %s alone: %s", long_list.references[0].path(), reason)


def _may_be_edited(long_list: LongList) -> bool:
    """Whether a method of any object on the way to the list may edit the attribute that is nearest to the list."""
    for reference in long_list.references:
        attributes = [step for step in reference.chain() if step.is_attribute]
        if not attributes:
            continue
        nearest_name = attributes[0].key
        if any(nearest_name in edited_attributes(step.holder.__class__) for step in attributes):
            return True
    return False


def _swaps_that_keep_samples(dataset: Any, swaps: list[_ListSwap]) -> list[_ListSwap]:
    """The swaps with which the dataset gives the samples that it gave before. All of them, if no trial can tell."""
    if not swaps:
        return swaps
    expected = trial_digests(dataset, prepare=lambda: None)
    if not expected:
        return swaps

    def keeps_samples(tried: list[_ListSwap]) -> bool:
        return digests_agree(expected, trial_digests(dataset, prepare=functools.partial(_apply, tried)))

    if keeps_samples(swaps):
        return swaps
    if not keeps_samples([]):  # the samples differ from one trial to the next anyway, so a trial proves nothing
        return swaps

    groups = _group_by_attribute(swaps)
    accepted: list[_ListSwap] = []
    for group in groups:
        if len(groups) > 1 and keeps_samples(accepted + group):  # a single group has just failed
            accepted += group
        else:
            for swap in group:
                _log_left_alone(swap.original, "with it packed, the dataset gave other samples")
    return accepted


def _group_by_attribute(swaps: list[_ListSwap]) -> list[list[_ListSwap]]:
    """Group by the holder's class and the attribute's name, so that a thousand shards of one class take one trial."""
    groups = defaultdict(list)
    for swap in swaps:
        reference = swap.original.references[0]
        attribute = reference.key if reference.is_attribute else None
        groups[type(reference.holder), attribute].append(swap)
    return list(groups.values())


def _apply(swaps: list[_ListSwap]) -> None:
    for swap in swaps:
        for reference in swap.original.references:
            reference.set(swap.packed)


class _FaithfulEncoder(Encoder):
    """Encodes one list for ``pack``, and raises ``TypeError`` for a value that a copy could not stand in for."""

    def reducer_override(self, value: Any) -> Any:
        if _copy_would_differ(value) or kinds.is_undecoded_image(value) or kinds.is_shared_ctype(value):
            raise TypeError(f"a copy of its {type(value).__name__} would not be the same")
        return super().reducer_override(value)


def _copy_would_differ(value: Any) -> bool:
    """Whether a value is more than its data: it is shared, moves on as it is used, or matters by its identity."""
    if isinstance(value, torch.Tensor):
        if value.requires_grad or not value.is_cpu:
            return True
        return value.layout is torch.strided and bool(value.is_shared())
    if isinstance(value, np.ndarray):
        return kinds.sharing_of(value) is not None
    return kinds.kind_of(type(value)) in (Kind.LIVE, Kind.GENERATOR, Kind.OPAQUE) or type(value) is object
