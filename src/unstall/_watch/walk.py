"""The bookkeeping of a walk over objects: what is queued, what it has cost, and the digest so far."""

import dataclasses
import marshal
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import xxhash

from unstall._watch import code, kinds
from unstall._watch.kinds import PRIMITIVES, Kind

# What each step is charged, in seconds. Fixed prices make the verdict the same on every run and machine.
PER_OBJECT = 3e-6
PER_ENTRY = 4e-8
PER_PICKLED_BYTE = 8e-9
PER_HASHED_BYTE = 1e-10
# Past its budget the walk skims on for this long, to find generators and shared memory.
_SKIM_SECONDS = 0.1


@dataclasses.dataclass
class Survey:
    digest: int = 0
    bulk: int = 0  # a digest of just the arrays and long containers
    tokens: list[Any] = dataclasses.field(default_factory=list)  # all else that went into the digest
    doubt: str | None = None  # why an equal digest would not prove that nothing changed
    live: bool = False
    names: set[str] = dataclasses.field(default_factory=set)  # all that the user's functions mention
    generators: list[Any] = dataclasses.field(default_factory=list)
    classes: list[type] = dataclasses.field(default_factory=list)  # the user's own
    objects: dict[int, Any] = dataclasses.field(default_factory=dict)
    blanks: set[tuple[int, Any]] = dataclasses.field(default_factory=set)  # owner and key of each None
    pinned: list[Any] = dataclasses.field(default_factory=list)  # kept, so that their ids are not used again


class OverBudgetError(Exception):
    pass


class Walk:
    def __init__(
        self,
        budget: float,
        hashing: bool,
        in_worker: bool = False,
        baseline: Survey | None = None,
        skips_generators: bool = False,
        reads_installed_code: bool = True,
    ) -> None:
        self.skips_generators, self._reads_installed_code = skips_generators, reads_installed_code
        self.left, self.hashing, self.in_worker, self.baseline = budget, hashing, in_worker, baseline
        self.found = Survey()
        self.tokens = self.found.tokens
        self.hash = xxhash.xxh3_128()
        self._queue: deque[Any] = deque()
        self._ordinals: dict[int, int] = {}
        self.own_packages: set[str] = set()

    def run(self, roots: list[Any], visits: Mapping[Kind, Callable[["Walk", Any], None]]) -> Survey:
        for root in roots:
            self.add(root)
        while self._queue and self.left > -_SKIM_SECONDS:  # breadth first, so that the nearest are never cut off
            value = self._queue.popleft()
            self.left -= PER_OBJECT
            self.begin(value)
            try:
                self.tokens.append(type(value).__name__)
                visits[kinds.kind_of(type(value))](self, value)
            except Exception:
                self.opaque(value)
        if self.left < 0:
            self.too_large()
        self.finish()
        return self.found

    def begin(self, value: Any) -> None:
        """Called before each visit."""

    def finish(self) -> None:
        self.found.bulk = self.hash.intdigest()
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

    def is_own(self, module: Any) -> bool:
        return code.is_own(module) or (self._reads_installed_code and code.package_of(module) in self.own_packages)

    def is_live(self, tensor: torch.Tensor) -> bool:
        return bool(tensor.is_shared())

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
