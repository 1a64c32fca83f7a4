"""Each way of listing an object's children, and where they differ on purpose."""

import collections
import functools
import threading
import types

import numpy as np
import pytest

from unstall._inspect import children

SCALE = 3


def refuse(*_):
    raise AssertionError("the user's code was run")


class Slotted:
    __slots__ = ("first", "unset")

    def __init__(self):
        self.first = 1


class MoreSlots(Slotted):
    __slots__ = ("__dict__", "second")

    def __init__(self):
        super().__init__()
        self.second = 2
        self.third = 3


def test_attributes_are_the_real_namespace_and_bypass_the_class():
    class Guarded:
        __getattribute__ = refuse

    value = Guarded()
    value.size = 4
    assert children.attributes_of(value) == {"size": 4}
    children.attributes_of(value)["size"] = 5
    assert object.__getattribute__(value, "size") == 5


@pytest.mark.parametrize("value", [1, [1], Slotted()])
def test_an_object_without_a_namespace_has_no_attributes(value):
    assert children.attributes_of(value) == {}


def test_a_thread_local_shows_this_threads_attributes():
    local = threading.local()
    local.size = 4
    assert children.attributes_of(local) == {"size": 4}


def test_slots_include_those_of_bases_and_leave_out_unset_ones():
    assert children.slots_of(MoreSlots()) == [("second", 2), ("first", 1)]
    assert children.slots_of(types.SimpleNamespace(size=4)) == []


@pytest.mark.parametrize("base", children.COLLECTION_TYPES)
def test_stored_items_bypass_a_subclass(base):
    guarded = type("Guarded", (base,), {"__iter__": refuse, "__len__": refuse})
    assert children.stored_items(guarded([7])) == [7]


def test_stored_entries_bypass_a_subclass():
    guarded = type("Guarded", (dict,), {"items": refuse, "keys": refuse, "__iter__": refuse})
    assert children.stored_entries(guarded(a=1)) == {"a": 1}
    assert children.stored_entries(types.MappingProxyType({"a": 1})) == {"a": 1}


def test_stored_entries_keep_the_order_of_an_ordered_dict():
    ordered = collections.OrderedDict(a=1, b=2)
    ordered.move_to_end("a")
    assert list(children.stored_entries(ordered)) == ["b", "a"]


@pytest.mark.parametrize(
    ("value", "count"),
    [
        ([1, 2], 2),
        ({"a": 1}, 1),
        (frozenset("abc"), 3),
        (type("Guarded", (tuple,), {"__len__": refuse})("ab"), 2),
        (np.empty((2, 3), object), 6),
        (np.zeros(5), 0),
        ("text", 0),
    ],
    ids=["list", "dict", "set", "subclass", "object array", "plain array", "string"],
)
def test_only_python_objects_are_counted(value, count):
    assert children.stored_count(value) == count


@pytest.mark.parametrize("make", [list, tuple, functools.partial(np.array, dtype=object)])
def test_a_sample_is_spread_over_a_sequence(make):
    assert children.sample_items(make(range(103)), 4) == [0, 25, 50, 75]
    assert children.sample_items(make(range(2)), 4) == [0, 1]


def test_a_sample_of_a_dict_is_its_first_values():
    assert children.sample_items({key: -key for key in range(100)}, 3) == [0, -1, -2]


def test_keyed_items_have_keys_or_positions():
    assert list(children.keyed_items({"a": 1})) == [("a", 1)]
    assert list(children.keyed_items(collections.deque("xy"))) == [(0, "x"), (1, "y")]
    assert list(children.keyed_items("xy")) == []


@pytest.mark.parametrize("value", [[1, 2], (1, 2), {"a": 1, "b": 2}, types.SimpleNamespace(a=1, b=2)])
def test_child_values_have_no_names(value):
    assert list(children.child_values(value)) == [1, 2]


def test_named_globals_leave_out_builtins():
    assert children.named_globals(lambda items: SCALE * len(items)) == [("SCALE", 3)]


def test_pickled_children_are_steps_of_a_path():
    value = Slotted()
    assert list(children.pickled_children({"a": 1})) == [("['a']", 1)]
    assert list(children.pickled_children([5])) == [("[0]", 5)]
    assert list(children.pickled_children(value.__init__)) == [(".__self__", value)]
    assert dict(children.pickled_children(functools.partial(max, 1))) == {".func": max, ".args": (1,), ".keywords": {}}
    assert list(children.pickled_children(Slotted)) == []


def test_a_function_is_pickled_with_its_closure_and_globals():
    offset = 1
    assert list(children.pickled_children(lambda: SCALE + offset)) == [(" -> offset", 1), (" -> SCALE", 3)]


def test_pickled_children_follow_getstate():
    class Partly(types.SimpleNamespace):
        def __getstate__(self):
            return {"kept": self.kept}, {"slot": 3}

    assert list(children.pickled_children(Partly(kept=1, dropped=2))) == [(".kept", 1), (".slot", 3)]


def test_a_getstate_that_raises_gives_no_children():
    class Unpicklable(types.SimpleNamespace):
        __getstate__ = refuse

    assert list(children.pickled_children(Unpicklable(size=1))) == []
