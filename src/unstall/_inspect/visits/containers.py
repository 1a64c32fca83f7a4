"""How lists, tuples, sets, deques and dicts enter the digest.

A short container is read item by item. A long one is pickled into the digest, since pickle reads it in C. Of one that
is too large even for that, a few items are visited, in case they hold generators or shared memory.
"""

import itertools
import pickle
from collections.abc import Iterable
from typing import Any

from unstall._inspect import children
from unstall._inspect.estimates import reading_cost
from unstall._inspect.kinds import Kind, kind_of
from unstall._inspect.visits.libraries import note_if_lookup
from unstall._inspect.visits.objects import visit_attributes
from unstall._inspect.walk import PER_ENTRY, PER_OBJECT, OverBudgetError, Walk

# About so many items are visited of a container that is too large to read.
SAMPLED_ITEMS = 32
MAX_SHORT_LENGTH = 256
_NUMBER_TYPES = frozenset({bool, int, float})


def visit_sequence(walk: Walk, value: Any) -> None:
    """Add the items of a list, a tuple, a set or a deque, and the attributes of a subclass."""
    cls = type(value)
    is_plain = cls is list or cls is tuple
    if not is_plain:
        visit_attributes(walk, value)
    if is_left_unread(walk, value):
        return
    items = value if is_plain else children.stored_items(value)
    if len(items) > MAX_SHORT_LENGTH:
        if _add_by_pickling(walk, items):
            return
        items = items[:: len(items) // SAMPLED_ITEMS]
    walk.budget_left -= len(items) * PER_ENTRY
    if _NUMBER_TYPES.issuperset(map(type, items)):
        walk.tokens.append(tuple(items))
        return
    for item in items:
        if walk.is_new_handle(item):  # it enters as the None that it is taken to have replaced
            walk.add(None)
        else:
            walk.add(item)
    walk.tokens.append(())  # marks the end


def visit_mapping(walk: Walk, value: Any) -> None:
    """Add the entries of a dict or a mapping proxy, and the attributes of a subclass."""
    if note_if_lookup(walk, value):
        return
    if type(value) is not dict:
        visit_attributes(walk, value)
        walk.add(_default_factory_of(value))
    if is_left_unread(walk, value):
        return
    mapping = value if type(value) is dict else children.stored_entries(value)
    entries: Iterable[tuple[Any, Any]] = mapping.items()
    if len(mapping) > MAX_SHORT_LENGTH:
        if _add_by_pickling(walk, mapping):
            return
        entries = itertools.islice(entries, SAMPLED_ITEMS)
    else:
        walk.budget_left -= len(mapping) * PER_ENTRY
    walk.add_entries(value, list(entries))


def is_left_unread(walk: Walk, container: Any) -> bool:
    """Whether this is a long container that the walk does not enter."""
    length = len(container) if type(container) in (list, tuple, dict) else children.stored_count(container)
    return length > MAX_SHORT_LENGTH and walk.leaves_unread(container, length)


def _default_factory_of(mapping: Any) -> Any:
    """A ``defaultdict``'s factory. The class is asked first, so that no other mapping's ``__getattr__`` runs."""
    declared = getattr(type(mapping), "default_factory", None)
    if not declared:
        return declared
    return mapping.default_factory


def _add_by_pickling(walk: Walk, container: Any) -> bool:
    """Add a long container. Returns False if it is too large, or too deeply nested."""
    walk.tokens.append(len(container))
    cost = reading_cost(container)
    # Reading only a part of its records would use up the budget, and be unlikely to find a generator.
    is_far_too_large = cost.holds_only_records and cost.seconds > walk.budget_left
    if len(container) * PER_ENTRY < walk.budget_left and not is_far_too_large:
        if cost.holds_only_records and walk.passes_over(max(cost.seconds, len(container) * PER_ENTRY)):
            walk.fingerprint.has_passed_over_objects |= cost.has_objects
            if cost.is_editable:
                walk.fingerprint.passed_over_editable_seconds += cost.seconds
            return False
        try:
            _ContainerPickler(walk).dump(container)
            walk.fingerprint.long_containers.append(container)
            return True
        except (OverBudgetError, RecursionError):
            pass
    walk.note_too_large()
    return False


class _ContainerPickler(pickle.Pickler):
    """Writes one long container into a walk's digest. The result is never unpickled.

    pickle handles built-in data by itself. Every other object is handed back to the walk, and leaves a call of
    ``tuple`` in the pickle as its placeholder.
    """

    def __init__(self, walk: Walk) -> None:
        super().__init__(walk, protocol=5)
        self._walk = walk

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:  # the placeholder itself
            return NotImplemented
        if kind_of(type(value)) is Kind.TEXT:  # cheaper than queueing it
            self._walk.charge_or_stop(PER_OBJECT / 3)
            return tuple, (repr(value),)
        self._walk.add(value)
        self._walk.charge_or_stop(0)  # stops if the queue has outgrown the budget
        return tuple, ()
