"""The walk that a worker takes over its own copy of the user's objects.

Reading a Python object writes to its reference count, which makes a forked worker copy its page. So this walk does not
enter large containers. It also leaves out what loading may change without harm: see ``scratch``.
"""

import ctypes
import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import xxhash

from unstall._inspect.estimates import reading_cost
from unstall._inspect.kinds import Kind
from unstall._inspect.ownership import is_user_module
from unstall._inspect.scratch import scratch_attributes
from unstall._inspect.visits import VISITS
from unstall._inspect.walk import Fingerprint, VisitTable, Walk
from unstall._util.package import package_of

_POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)
# CPython's list ends with the address of its array of items, and the capacity of that array.
_ITEMS_OFFSET = list.__basicsize__ - 2 * _POINTER_BYTES
_bytes_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


class WalkLimits(NamedTuple):
    """How much a worker may read of its copy."""

    seconds: float  # the walk's budget
    record_bytes: float = math.inf  # of Python objects in long containers
    array_bytes: float = math.inf


# A fork is cheap, so a new worker is the better way to be sure of anything more.
FORKED_LIMITS = WalkLimits(seconds=0.05, record_bytes=2 << 20, array_bytes=128 << 20)


@dataclasses.dataclass
class ShallowFingerprint(Fingerprint):
    """What one shallow walk found.

    Attributes:
        unread: The long containers that were not entered. The digest has their lengths, and which items a list holds.
        parents: By an object's id, the object through which it was first reached.
        variables: The namespace and the name of each global and class attribute that counts.
    """

    unread: list[Any] = dataclasses.field(default_factory=list)
    parents: dict[int, Any] = dataclasses.field(default_factory=dict)
    variables: list[tuple[Any, str]] = dataclasses.field(default_factory=list)

    def variable_values(self) -> list[Any]:
        """The present value of each of `variables`."""
        return [namespace_of(owner).get(name) for owner, name in self.variables]


def namespace_of(owner: Any) -> Mapping[str, Any]:
    """The attributes of a class, or the globals themselves."""
    namespace: Mapping[str, Any] = vars(owner) if issubclass(type(owner), type) else owner
    return namespace


def fingerprint_shallow(
    roots: list[Any],
    limits: WalkLimits,
    *,
    hashing: bool,
    baseline: Fingerprint | None = None,
    skips_generators: bool = False,
    reads_installed_code: bool = True,
) -> ShallowFingerprint:
    """Fingerprint a worker's copy of the user's objects. `Walk` describes the options."""
    walk = _ShallowWalk(limits, hashing, baseline, skips_generators)
    walk.user_code.includes_installed = reads_installed_code
    walk.run(roots, _VISITS)
    return walk.fingerprint


def digest_of_items(items: list[Any]) -> int:
    """Hash which objects a list holds, without touching them."""
    address = ctypes.c_void_p.from_address(id(items) + _ITEMS_OFFSET)
    sizes = map(_POINTER_BYTES.__mul__, map(list.__len__, [items]))
    # The size, the address and the bytes are all read within this one call, so no thread can resize the list meanwhile.
    pointers = next(map(_bytes_at, [address], sizes))
    return xxhash.xxh3_64_intdigest(pointers)


class _ShallowWalk(Walk):
    """The walk of one call of `fingerprint_shallow`."""

    fingerprint: ShallowFingerprint
    searches_past_budget = False

    def __init__(self, limits: WalkLimits, hashing: bool, baseline: Fingerprint | None, skips_generators: bool) -> None:
        super().__init__(
            limits.seconds, hashing=hashing, in_worker=True, baseline=baseline, skips_generators=skips_generators
        )
        self.fingerprint = ShallowFingerprint()
        self._record_bytes_left = limits.record_bytes
        self._array_bytes_left = limits.array_bytes
        self._visited: Any = None

    def _before_visit(self, value: Any) -> None:
        self._visited = value

    def add(self, value: Any) -> None:
        count_before = len(self.fingerprint.objects)
        super().add(value)
        if len(self.fingerprint.objects) > count_before:
            self.fingerprint.parents[id(value)] = self._visited

    def add_entries(self, owner: Any, entries: Iterable[tuple[Any, Any]]) -> None:
        scratch = scratch_attributes(type(owner))
        entries = [(key, value) for key, value in entries if not scratch or key not in scratch]
        is_globals = owner is not self._visited and type(owner) is dict
        if is_globals or issubclass(type(owner), type):
            self.fingerprint.variables += [(owner, name) for name, _ in entries]
        super().add_entries(owner, entries)

    def leaves_unread(self, container: Any, length: int) -> bool:
        cost = reading_cost(container)
        if cost.bytes <= self._record_bytes_left or not cost.holds_only_records:
            self._record_bytes_left = max(0.0, self._record_bytes_left - cost.bytes)
            return False
        self.fingerprint.unread.append(container)
        self.tokens.append(length)
        if issubclass(type(container), list):
            self.tokens.append(digest_of_items(container))
        return True

    def charge_for_hashing(self, size: int) -> bool:
        if size > self._array_bytes_left:
            self.note_too_large()
            return False
        self._array_bytes_left -= size
        return super().charge_for_hashing(size)


def is_library_cache(value: Any) -> bool:
    """Whether this is a library's ``lru_cache``, which gives the same results however full it is."""
    return hasattr(type(value), "cache_info") and not is_user_module(getattr(value, "__module__", None))


def _visit_wrapper(walk: Walk, wrapper: Any) -> None:
    if is_library_cache(wrapper):
        walk.add(wrapper.__wrapped__)
    else:
        VISITS[Kind.WRAPPER](walk, wrapper)


def _visit_tokenizer(walk: Walk, tokenizer: Any) -> None:
    """Padding and truncation count too, unless transformers holds the tokenizer and so sets them for each call."""
    assert isinstance(walk, _ShallowWalk)
    VISITS[Kind.TOKENIZER](walk, tokenizer)
    holder = type(walk.fingerprint.parents[id(tokenizer)])
    if all(package_of(base.__module__) != "transformers" for base in holder.__mro__):
        walk.tokens += [repr(tokenizer.padding), repr(tokenizer.truncation)]


_VISITS: VisitTable = {
    **VISITS,
    Kind.ARROW: Walk.add_by_identity,  # loading cannot edit Arrow's data
    Kind.TOKENIZER: _visit_tokenizer,
    Kind.WRAPPER: _visit_wrapper,
}
