"""The bookkeeping of a walk over objects: what is queued, what it has cost, and the digest so far.

A walk is breadth first. It calls a function from ``visits`` for each object, which adds the object's state to the
digest and queues its children.

A walk has a budget in seconds, but each step is charged a fixed price and nothing is timed, so the result is the same
on every run and machine. Past its budget, a walk can no longer prove that nothing has changed. It goes on for a while
all the same, to find generators and shared memory.

The prices decide whether workers restart, and the order in which generators are found decides their seeds. So a change
to either changes users' results. A walk runs at every epoch, and its methods run for each object: keep them cheap.
"""

import dataclasses
import heapq
import marshal
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import xxhash

from unstall._inspect.kinds import PRIMITIVES, Kind, is_opaque_handle, kind_of, looks_like_handle, rows_changed_through
from unstall._inspect.mappings import SharedMappings, is_shared
from unstall._inspect.ownership import UserCodeScope, is_user_module

# The price of each step, in seconds.
PER_OBJECT = 3e-6
PER_ENTRY = 4e-8
PER_PICKLED_BYTE = 8e-9
PER_HASHED_BYTE = 1e-10
# The walk goes on in order for this long past its budget, to find generators and shared memory.
_OVERRUN_SECONDS = 0.1
# What is left then is searched for generators, until so many objects in a row have held none.
_MAX_VISITS_WITHOUT_GENERATOR = 5000
# Reading so much of a library's code takes a few tenths of a second, once in a process.
_MAX_INSTALLED_INSTRUCTIONS = 60_000
# A longer string is hashed at once, and charged by its length.
_MAX_TOKEN_LENGTH = 4096
# From version 3, marshal writes equal values differently if they are one object.
MARSHAL_VERSION = 2


@dataclasses.dataclass
class Fingerprint:
    """What one walk found. Whoever asked for the walk owns it, and it keeps alive the objects that it lists.

    Attributes:
        digest: Changes when the objects do. It can be compared only within one process.
        unverifiable_reason: Why an equal digest would not prove that nothing has changed. None if it would.
        has_shared_memory: Whether anything lies in memory that other processes can write.
        names: Every global and attribute that the user's functions mention.
        generators: The stored random generators, in the order in which they were found.
        classes: The user's own classes.
        objects: Every object that was reached, other than primitives, by id.
        none_entries: In a worker, the owner's id and the key of each attribute or entry that was None.
        pinned: The objects that entered the digest by their ids. They are kept, so that the ids are not used again.
        long_containers: Those that were read whole.
        passed_over_seconds: The price of the data that a draft has left out. If there is any, the digest means nothing.
        passed_over_editable_seconds: The part of that which is for records that loading could edit.
        has_passed_over_objects: Whether that data has objects which could hold a generator.
    """

    digest: int = 0
    unverifiable_reason: str | None = None
    has_shared_memory: bool = False
    names: set[str] = dataclasses.field(default_factory=set)
    generators: list[Any] = dataclasses.field(default_factory=list)
    classes: list[type] = dataclasses.field(default_factory=list)
    objects: dict[int, Any] = dataclasses.field(default_factory=dict)
    none_entries: set[tuple[int, Any]] = dataclasses.field(default_factory=set)
    pinned: list[Any] = dataclasses.field(default_factory=list)
    long_containers: list[Any] = dataclasses.field(default_factory=list)
    passed_over_seconds: float = 0.0
    passed_over_editable_seconds: float = 0.0
    has_passed_over_objects: bool = False


VisitTable = Mapping[Kind, Callable[["Walk", Any], None]]


class OverBudgetError(Exception):
    """Stops the pickling of a long container when the walk's budget is spent. It never leaves the walk."""


class Walk:
    """One walk over everything that some objects can reach. It is made, run once and dropped.

    Small values go into `tokens`, which are hashed together at the end. Arrays and long containers go straight into
    `hasher`.

    Args:
        budget: In seconds, at the fixed prices. With 0, the walk only lists what it finds within the overrun.
        hashing: False leaves the bytes of arrays and long strings unread. They are charged all the same.
        in_worker: Whether this is a worker's copy, where opening or using a handle is no change.
        baseline: An earlier fingerprint of the same copy. Handles that were opened since are left out.
        skips_generators: Leaves out the attributes and entries that hold a generator or None.
        reads_installed_code: Whether the user's installed projects count as the user's code.
        reads_library_settings: Whether the plain globals of the libraries that are reached count.
        forks: Whether workers are forked. If not, they get copies of arrays, even of those in shared memory.
    """

    searches_past_budget = True  # for generators and shared memory

    def __init__(
        self,
        budget: float,
        *,
        hashing: bool,
        in_worker: bool = False,
        baseline: Fingerprint | None = None,
        skips_generators: bool = False,
        reads_installed_code: bool = True,
        reads_library_settings: bool = False,
        forks: bool = True,
    ) -> None:
        self.has_budget = budget > 0
        self.in_worker = in_worker
        self.baseline = baseline
        self.reads_library_settings = reads_library_settings
        self.forks = forks
        self._hashing = hashing
        self._skips_generators = skips_generators

        self.fingerprint = Fingerprint()
        self.budget_left = budget
        self.tokens: list[Any] = []  # marshal writes them, so they must be plain built-in values
        self.hasher = xxhash.xxh3_128()
        self._queue: deque[Any] = deque()
        self._ordinals: dict[int, int] = {}  # by id: each object's number, in the order of queueing

        self.user_code = UserCodeScope(includes_installed=reads_installed_code)
        self.shared_mappings = SharedMappings()
        self.read_library_modules: set[str] = set()  # the names of those whose settings are in the digest
        self.read_arrow_buffers: set[tuple[int, int]] = set()  # the address and size of each
        self._installed_instructions = 0

    def run(self, roots: list[Any], visits: VisitTable) -> Fingerprint:
        """Walk over the roots and all that they reach."""
        for root in roots:
            self.add(root)
        fan_outs = [len(self._queue)]  # how many objects the roots, and then each visit, have queued
        # Breadth first, so that the budget never cuts off the objects that are nearest to the roots.
        overrun = _OVERRUN_SECONDS if self.searches_past_budget else 0.0
        while self._queue and self.budget_left > -overrun:
            fan_outs.append(self._visit(self._queue.popleft(), visits))
        if self._queue and self.has_budget and self.searches_past_budget:
            self._search_rest_for_generators(fan_outs, visits)
        if self._queue or self.budget_left < 0:
            self.note_too_large()
        self._finish()
        return self.fingerprint

    def _visit(self, value: Any, visits: VisitTable) -> int:
        """Visit one object, and return how many others that has queued."""
        queued_before = len(self._queue)
        self.budget_left -= PER_OBJECT
        self._before_visit(value)
        try:
            self.tokens.append(type(value).__name__)
            visits[kind_of(type(value))](self, value)
        except Exception:
            self.add_opaque(value)
        return len(self._queue) - queued_before

    def _search_rest_for_generators(self, fan_outs: list[int], visits: VisitTable) -> None:
        """Visit what is still queued, narrowest first. An object's width is the largest fan-out on the path to it.

        A long list of records fills the queue, and would otherwise hide the generators of a transform that lies deeper.
        """
        pending = self._drain_queue_by_width(fan_outs)
        visits_without_generator = 0
        while pending and visits_without_generator < _MAX_VISITS_WITHOUT_GENERATOR:
            width, _, value = heapq.heappop(pending)
            generators_before = len(self.fingerprint.generators)
            fan_out = self._visit(value, visits)
            child_width = max(width, fan_out)
            while self._queue:
                child = self._queue.popleft()
                heapq.heappush(pending, (child_width, self._ordinals[id(child)], child))
            if len(self.fingerprint.generators) == generators_before:
                visits_without_generator += 1
            else:
                visits_without_generator = 0

    def _drain_queue_by_width(self, fan_outs: list[int]) -> list[tuple[int, int, Any]]:
        """Move the queued objects to a heap, each after its width and its ordinal."""
        root_count = fan_outs[0]
        widths = [1] * root_count  # by ordinal
        for parent, fan_out in enumerate(fan_outs[1:]):
            widths += [max(widths[parent], fan_out)] * fan_out
        visited_count = len(fan_outs) - 1
        ordinals = range(visited_count, len(widths))
        heap = [(widths[ordinal], ordinal, value) for ordinal, value in zip(ordinals, self._queue, strict=True)]
        heapq.heapify(heap)
        self._queue.clear()
        return heap

    def _before_visit(self, value: Any) -> None:
        """A hook for subclasses."""

    def _finish(self) -> None:
        self.hasher.update(marshal.dumps(self.tokens, MARSHAL_VERSION))
        self.fingerprint.digest = self.hasher.intdigest()

    # Adding to the digest

    def add(self, value: Any) -> None:
        """Add a child. A primitive enters at once. Any other object enters by its ordinal, and is queued if new."""
        cls = type(value)
        if cls in PRIMITIVES:
            if (cls is str or cls is bytes) and len(value) > _MAX_TOKEN_LENGTH:
                self._add_long_string(value)
            else:
                self.tokens.append(value)
            return
        ordinal = self._ordinals.get(id(value))
        if ordinal is None:
            ordinal = len(self._ordinals)
            self._ordinals[id(value)] = ordinal
            self.fingerprint.objects[id(value)] = value
            self._queue.append(value)
        self.tokens.append((ordinal,))

    def _add_long_string(self, value: str | bytes) -> None:
        if self.charge_for_hashing(len(value)):
            data = value if isinstance(value, bytes) else value.encode(errors="surrogatepass")
            self.hasher.update(data)
        self.budget_left -= len(value) * PER_HASHED_BYTE  # again, since it is often a copy made for the purpose
        self.tokens.append([len(value)])

    def add_entries(self, owner: Any, entries: Iterable[tuple[Any, Any]]) -> None:
        """Add the keys and values of an object's attributes, or of a mapping's entries."""
        for key, value in entries:
            if self._skips_generators and (value is None or kind_of(type(value)) is Kind.GENERATOR):
                continue
            if self.in_worker:
                # A new handle enters as what the baseline had in its position: None, or nothing at all.
                if self.is_new_handle(value):
                    if self.baseline is None or (id(owner), key) not in self.baseline.none_entries:
                        continue
                    value = None
                elif value is None:
                    self.fingerprint.none_entries.add((id(owner), key))
            self.add(key)
            self.add(value)
        self.tokens.append(())  # marks the end

    def add_by_identity(self, value: Any) -> None:
        """Add an object whose contents do not count."""
        self.tokens.append([id(value)])
        self.fingerprint.pinned.append(value)

    def add_live(self, value: Any) -> None:
        """Add an object that processes share. Its contents do not count, since workers see each change to them."""
        self.fingerprint.has_shared_memory = True
        self.add_by_identity(value)

    def add_opaque(self, value: Any) -> None:
        """Add an object that cannot be checked. Unless it is a handle, the digest then proves nothing."""
        if is_opaque_handle(value):
            self.add_by_identity(value)
            self.tokens.append(rows_changed_through(value))
            return
        name = f"{type(value).__module__}.{type(value).__qualname__}"
        self._note_reason(f"the dataset holds a {name}, which cannot be checked for changes")
        self.tokens.append(None)

    def write(self, data: Any) -> None:
        """Take the bytes of a long container. The walk serves as its pickler's file."""
        self.hasher.update(data)
        self.charge_or_stop(memoryview(data).nbytes * PER_PICKLED_BYTE)

    # Charging

    def charge_or_stop(self, seconds: float) -> None:
        """Charge a price, and raise `OverBudgetError` if too little is left to visit what is queued."""
        self.budget_left -= seconds
        if self.budget_left - len(self._queue) * PER_OBJECT < 0:
            raise OverBudgetError

    def charge_for_hashing(self, size: int) -> bool:
        """Charge for so many bytes, if the budget covers them. Returns whether the caller should hash them."""
        if size * PER_HASHED_BYTE > self.budget_left:
            self.note_too_large()
            return False
        self.budget_left -= size * PER_HASHED_BYTE
        return self._hashing and not self.passes_over(size * PER_HASHED_BYTE)

    def charge_for_code(self, module: Any, instructions: int) -> None:
        """Count the installed code that has been read, and stop reading such code past a limit.

        A dataset from a large library can reach most of that library, which would take seconds to read.
        """
        if is_user_module(module):
            return
        self._installed_instructions += instructions
        if self._installed_instructions > _MAX_INSTALLED_INSTRUCTIONS:
            self.note_unverifiable_code("reaches much of a library")
            self.user_code.includes_installed = False

    # Noting why the digest proves nothing

    def note_too_large(self) -> None:
        self._note_reason("the dataset is too large to check for changes cheaply")

    def note_unverifiable_code(self, what_it_does: str) -> None:
        self._note_reason(f"the dataset's code {what_it_does}, so it cannot be checked for changes")

    def _note_reason(self, reason: str) -> None:
        """Only the first reason is kept."""
        if self.fingerprint.unverifiable_reason is None:
            self.fingerprint.unverifiable_reason = reason

    # Questions that the visits ask

    def leaves_unread(self, container: Any, length: int) -> bool:
        """Whether the walk has dealt with a long container by itself, so that its items are not to be touched."""
        return False

    def passes_over(self, seconds: float) -> bool:
        """Whether the walk leaves data of this price to a later walk, though its budget would cover it."""
        return False

    def is_live_tensor(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor counts as shared between processes."""
        return is_shared(tensor)

    def identity_of_tensor(self, tensor: torch.Tensor) -> int:
        """What tells a tensor from another, if it is too large to read."""
        return tensor.data_ptr()

    def is_new_handle(self, value: Any) -> bool:
        """Whether the value is a handle that was opened since the baseline."""
        if self.baseline is None or type(value) in PRIMITIVES or id(value) in self.baseline.objects:
            return False
        return looks_like_handle(value, self.baseline.objects)
