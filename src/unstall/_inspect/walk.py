"""The bookkeeping of a walk over objects: what is queued, what it has cost, and the digest so far."""

import dataclasses
import heapq
import marshal
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import xxhash

from unstall._inspect import code, installs, kinds
from unstall._inspect.kinds import PRIMITIVES, Kind
from unstall._inspect.mappings import SharedMappings, is_shared
from unstall._util.package import package_of

# What each step is charged, in seconds. Fixed prices make the verdict the same on every run and machine.
PER_OBJECT = 3e-6
PER_ENTRY = 4e-8
PER_PICKLED_BYTE = 8e-9
PER_HASHED_BYTE = 1e-10
# Past its budget the walk skims on for this long, to find generators and shared memory.
_SKIM_SECONDS = 0.1
# What is left then is searched for generators, until so many objects in a row have held none.
_MOST_FRUITLESS_VISITS = 5000
# Reading so much of a library's code takes a few tenths of a second, once in a process.
_MOST_INSTALLED_INSTRUCTIONS = 60_000


@dataclasses.dataclass
class Fingerprint:
    digest: int = 0
    doubt: str | None = None  # why an equal digest would not prove that nothing changed
    live: bool = False
    names: set[str] = dataclasses.field(default_factory=set)  # all that the user's functions mention
    generators: list[Any] = dataclasses.field(default_factory=list)
    classes: list[type] = dataclasses.field(default_factory=list)  # the user's own
    objects: dict[int, Any] = dataclasses.field(default_factory=dict)
    blanks: set[tuple[int, Any]] = dataclasses.field(default_factory=set)  # owner and key of each None
    pinned: list[Any] = dataclasses.field(default_factory=list)  # kept, so that their ids are not used again


Visits = Mapping[Kind, Callable[["Walk", Any], None]]


class OverBudgetError(Exception):
    pass


class Walk:
    def __init__(
        self,
        budget: float,
        hashing: bool,
        in_worker: bool = False,
        baseline: Fingerprint | None = None,
        skips_generators: bool = False,
        reads_installed_code: bool = True,
        reads_library_settings: bool = False,
        forks: bool = True,
    ) -> None:
        """Without `forks`, workers get copies of arrays, even of those that lie in shared memory."""
        self.forks = forks
        self.has_budget = budget > 0
        self.reads_library_settings = reads_library_settings
        self.library_modules: set[str] = set()  # whose settings have been read
        self.arrow_buffers: set[tuple[int, int]] = set()  # the address and size of each that has been read
        self.shared_mappings = SharedMappings()
        self.skips_generators, self._reads_installed_code = skips_generators, reads_installed_code
        self.left, self.hashing, self.in_worker, self.baseline = budget, hashing, in_worker, baseline
        self.found = Fingerprint()
        self.tokens: list[Any] = []  # what goes into the digest, but for arrays and long containers
        self.hash = xxhash.xxh3_128()
        self._queue: deque[Any] = deque()
        self._ordinals: dict[int, int] = {}
        self.own_packages: set[str] = set()
        self._installed_instructions = 0

    def run(self, roots: list[Any], visits: Visits) -> Fingerprint:
        for root in roots:
            self.add(root)
        fan_outs = [len(self._queue)]  # how many objects the roots, and then each visit, have queued
        while self._queue and self.left > -_SKIM_SECONDS:  # breadth first, so that the nearest are never cut off
            fan_outs.append(self._visit(self._queue.popleft(), visits))
        if self._queue and self.has_budget:
            self._search_the_rest(fan_outs, visits)
        if self.left < 0:
            self.too_large()
        self.finish()
        return self.found

    def _visit(self, value: Any, visits: Visits) -> int:
        """Returns how many objects it has queued."""
        queued = len(self._queue)
        self.left -= PER_OBJECT
        self.begin(value)
        try:
            self.tokens.append(type(value).__name__)
            visits[kinds.kind_of(type(value))](self, value)
        except Exception:
            self.opaque(value)
        return len(self._queue) - queued

    def _search_the_rest(self, fan_outs: list[int], visits: Visits) -> None:
        """A long list of records fills the queue, and would hide the generators of a transform that lies deeper.

        So the narrowest objects now come first. An object's width is the largest fan-out on the path to it.
        """
        widths = [1] * fan_outs[0]  # by ordinal
        for parent, fan_out in enumerate(fan_outs[1:]):
            widths += [max(widths[parent], fan_out)] * fan_out
        ordinals = range(len(fan_outs) - 1, len(widths))
        pending = [(widths[ordinal], ordinal, value) for ordinal, value in zip(ordinals, self._queue, strict=True)]
        heapq.heapify(pending)
        self._queue.clear()
        fruitless = 0
        while pending and fruitless < _MOST_FRUITLESS_VISITS:
            width, _, value = heapq.heappop(pending)
            generators = len(self.found.generators)
            width = max(width, self._visit(value, visits))
            while self._queue:
                child = self._queue.popleft()
                heapq.heappush(pending, (width, self._ordinals[id(child)], child))
            fruitless = fruitless + 1 if len(self.found.generators) == generators else 0

    def begin(self, value: Any) -> None:
        """Called before each visit."""

    def finish(self) -> None:
        self.hash.update(marshal.dumps(self.tokens, 2))
        self.found.digest = self.hash.intdigest()

    def add(self, value: Any) -> None:
        cls = type(value)
        if cls in PRIMITIVES:
            if (cls is str or cls is bytes) and len(value) > 4096:
                if self.affords(len(value)):
                    self.hash.update(value if cls is bytes else value.encode(errors="surrogatepass"))
                self.left -= len(value) * PER_HASHED_BYTE  # it is often a copy made for the purpose
                self.tokens.append([len(value)])
            else:
                self.tokens.append(value)
            return
        ordinal = self._ordinals.get(id(value))
        if ordinal is None:
            ordinal = self._ordinals[id(value)] = len(self._ordinals)
            self.found.objects[id(value)] = value
            self._queue.append(value)
        self.tokens.append((ordinal,))

    def write(self, data: Any) -> None:
        """Where the pickler of long containers writes."""
        self.hash.update(data)
        self.charge(memoryview(data).nbytes * PER_PICKLED_BYTE)

    def charge(self, seconds: float) -> None:
        self.left -= seconds
        if self.left - len(self._queue) * PER_OBJECT < 0:
            raise OverBudgetError

    def too_large(self) -> None:
        self.found.doubt = self.found.doubt or "the dataset is too large to check for changes cheaply"

    def unverifiable(self, doing: str) -> None:
        self.found.doubt = self.found.doubt or f"the dataset's code {doing}, so it cannot be checked for changes"

    def is_own(self, module: Any) -> bool:
        if code.is_own(module):
            return True
        if not self._reads_installed_code or code.is_foundation(module):
            return False
        package = package_of(module)
        return package in self.own_packages or installs.is_project(package)

    def charge_for_code(self, module: Any, instructions: int) -> None:
        """A dataset from a large library can reach most of it, which would take seconds to read."""
        if code.is_own(module):
            return
        self._installed_instructions += instructions
        if self._installed_instructions > _MOST_INSTALLED_INSTRUCTIONS:
            self.unverifiable("reaches much of a library")
            self._reads_installed_code = False

    def is_live(self, tensor: torch.Tensor) -> bool:
        return is_shared(tensor)

    def place_of(self, tensor: torch.Tensor) -> int:
        """What tells a tensor from another, if it is too large to read."""
        return tensor.data_ptr()

    def is_new_handle(self, value: Any) -> bool:
        if self.baseline is None or type(value) in PRIMITIVES or id(value) in self.baseline.objects:
            return False
        return kinds.looks_like_handle(value, self.baseline.objects)

    def entries(self, owner: Any, entries: Iterable[tuple[Any, Any]]) -> None:
        for key, value in entries:
            if self.skips_generators and (value is None or kinds.kind_of(type(value)) is Kind.GENERATOR):
                continue
            if self.in_worker:
                if self.is_new_handle(value):
                    if self.baseline is None or (id(owner), key) not in self.baseline.blanks:
                        continue
                    value = None
                elif value is None:
                    self.found.blanks.add((id(owner), key))
            self.add(key)
            self.add(value)
        self.tokens.append(())

    def affords(self, size: int) -> bool:
        if size * PER_HASHED_BYTE > self.left:
            self.too_large()
            return False
        self.left -= size * PER_HASHED_BYTE
        return self.hashing

    def constant(self, value: Any) -> None:
        self.tokens.append([id(value)])
        self.found.pinned.append(value)

    def live(self, value: Any) -> None:
        self.found.live = True
        self.constant(value)

    def opaque(self, value: Any) -> None:
        name = f"{type(value).__module__}.{type(value).__qualname__}"
        self.found.doubt = self.found.doubt or f"the dataset holds a {name}, which cannot be checked for changes"
        self.tokens.append(None)
