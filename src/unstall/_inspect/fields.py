"""A digest for each attribute of a dataset, at any depth, so that a change has a name and some can be let pass."""

import dataclasses
import marshal
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
import xxhash

from unstall._inspect.kinds import PRIMITIVES, attributes_of
from unstall._inspect.visits import VISITS
from unstall._inspect.walk import Walk

ROOT = "dataset"
_MOST_BINDINGS = 200  # so many can be compared in a few microseconds


class Binding(NamedTuple):
    field: str
    namespace: Mapping[str, Any]
    name: str
    value: Any


@dataclasses.dataclass
class Fields:
    digests: dict[str, int]  # the members of a container count towards its field, and share their attributes' fields
    bindings: list[Binding]  # the attributes that are nearest to the dataset
    private_tensors: set[int]
    pinned: list[Any]

    def changed_since(self, earlier: "Fields") -> list[str]:
        """Outermost first."""
        names = {name for name, _ in self.digests.items() ^ earlier.digests.items()}
        return sorted(names, key=lambda name: (name.count("."), name))


def fingerprint_fields(dataset: Any, budget: float, ignored: Collection[str], earlier: Fields | None) -> Fields:
    walk = _FieldWalk(budget, ignored, set() if earlier is None else earlier.private_tensors)
    pinned = walk.run([dataset], VISITS).pinned
    return Fields(walk.digests(), walk.bindings, walk.private_tensors, pinned)


class _FieldWalk(Walk):
    def __init__(self, budget: float, ignored: Collection[str], were_private: set[int]) -> None:
        super().__init__(budget, True)
        self._ignored, self._were_private = ignored, were_private
        self._parts: dict[str, tuple[list[Any], xxhash.xxh3_128]] = {}
        self._places: dict[int, tuple[str, int]] = {}
        self.bindings: list[Binding] = []
        self.private_tensors: set[int] = set()
        self._enter(ROOT)

    def _enter(self, field: str) -> None:
        if field not in self._parts:
            self._parts[field] = [], xxhash.xxh3_128()
        self._field = field
        self.tokens, self.hash = self._parts[field]

    def begin(self, value: Any) -> None:
        self._enter(self._places[id(value)][0])

    def add(self, value: Any) -> None:
        place = len(self.tokens)
        super().add(value)
        if type(value) not in PRIMITIVES:  # its ordinal would depend on the other fields
            self.tokens[-1] = self._places.setdefault(id(value), (self._field, place))

    def entries(self, owner: Any, entries: Iterable[tuple[Any, Any]]) -> None:
        if issubclass(type(owner), Mapping) and not (type(owner) is dict and "__builtins__" in owner):
            return super().entries(owner, entries)
        outer, namespace = self._field, owner if type(owner) is dict else attributes_of(owner)
        for key, value in entries:
            field = f"{outer}.{key}"
            if field not in self._ignored:
                self._enter(field)
                self.add(value)
                if len(self.bindings) < _MOST_BINDINGS and key in namespace and namespace[key] is value:
                    self.bindings.append(Binding(field, namespace, key, value))
        return self._enter(outer)

    def is_live(self, tensor: torch.Tensor) -> bool:
        """Starting torch's spawned workers moves every tensor to shared memory, which is no change."""
        if super().is_live(tensor) and id(tensor) not in self._were_private:
            return True
        self.private_tensors.add(id(tensor))
        return False

    def place_of(self, tensor: torch.Tensor) -> int:
        return id(tensor)

    def finish(self) -> None:
        """Each field is digested by itself."""

    def digests(self) -> dict[str, int]:
        for tokens, digest in self._parts.values():
            digest.update(marshal.dumps(tokens, 2))
        return {field: digest.intdigest() for field, (_, digest) in self._parts.items()}
