"""A digest for each attribute of a dataset, at any depth, so that a change has a name and some can be ignored.

A *field* is the path of an attribute, such as ``dataset.transform.size``. The members of a container count towards
the container's field, and their attributes share fields: ``dataset.steps.size`` covers the size of every step.
"""

import dataclasses
import marshal
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
import xxhash

from unstall._inspect.children import attributes_of, is_globals
from unstall._inspect.kinds import PRIMITIVES
from unstall._inspect.visits import VISITS
from unstall._inspect.walk import MARSHAL_VERSION, Walk

_ROOT_FIELD = "dataset"
_MAX_BINDINGS = 200  # so many can be compared in a few microseconds


class Binding(NamedTuple):
    """The object that an attribute or a global referred to. Looking the name up again shows an assignment cheaply."""

    field: str
    namespace: Mapping[str, Any]
    name: str
    value: Any


@dataclasses.dataclass
class FieldFingerprint:
    """What one call of `fingerprint_fields` found. A cache keeps the latest one until its next check."""

    digests: dict[str, int]  # by field
    bindings: list[Binding]  # of the attributes that are nearest to the dataset
    private_tensors: set[int]  # the ids of the tensors whose bytes count
    pinned: list[Any]  # kept, so that their ids are not used again

    def changed_since(self, earlier: "FieldFingerprint") -> list[str]:
        """The fields that have changed, appeared or gone, outermost first."""
        fields = {field for field, _ in self.digests.items() ^ earlier.digests.items()}
        return sorted(fields, key=lambda field: (field.count("."), field))


def fingerprint_fields(
    dataset: Any, budget: float, ignored: Collection[str], earlier: FieldFingerprint | None
) -> FieldFingerprint:
    """Digest each field of the dataset that is not `ignored`. `earlier` is the result that it will be compared with."""
    were_private = set() if earlier is None else earlier.private_tensors
    walk = _FieldWalk(budget, ignored, were_private)
    fingerprint = walk.run([dataset], VISITS)
    return FieldFingerprint(walk.digests(), walk.bindings, walk.private_tensors, fingerprint.pinned)


class _FieldWalk(Walk):
    """A walk that has tokens and a hasher for each field, and switches between them as it goes."""

    def __init__(self, budget: float, ignored: Collection[str], were_private: set[int]) -> None:
        super().__init__(budget, hashing=True)
        self.bindings: list[Binding] = []
        self.private_tensors: set[int] = set()
        self._ignored = ignored
        self._were_private = were_private
        self._outputs: dict[str, tuple[list[Any], xxhash.xxh3_128]] = {}  # the tokens and the hasher of each field
        # By id: the field in which an object was first seen, and its position there. It is a token, so a plain tuple.
        self._first_seen: dict[int, tuple[str, int]] = {}
        self._switch_to(_ROOT_FIELD)

    def digests(self) -> dict[str, int]:
        """The digest of each field. Call it once, after `run`."""
        digests = {}
        for field, (tokens, hasher) in self._outputs.items():
            hasher.update(marshal.dumps(tokens, MARSHAL_VERSION))
            digests[field] = hasher.intdigest()
        return digests

    def add(self, value: Any) -> None:
        position = len(self.tokens)
        super().add(value)
        if type(value) not in PRIMITIVES:  # the token is its ordinal, which would depend on the other fields
            self.tokens[-1] = self._first_seen.setdefault(id(value), (self._field, position))

    def add_entries(self, owner: Any, entries: Iterable[tuple[Any, Any]]) -> None:
        """Give each attribute and each global a field. A mapping's entries are data, and stay in the current one."""
        if issubclass(type(owner), Mapping) and not is_globals(owner):
            super().add_entries(owner, entries)
            return
        namespace = owner if is_globals(owner) else attributes_of(owner)
        outer_field = self._field
        for name, value in entries:
            field = f"{outer_field}.{name}"
            if field in self._ignored:
                continue
            self._switch_to(field)
            self.add(value)
            if len(self.bindings) < _MAX_BINDINGS and name in namespace and namespace[name] is value:
                self.bindings.append(Binding(field, namespace, name, value))
        self._switch_to(outer_field)

    def is_live_tensor(self, tensor: torch.Tensor) -> bool:
        """A tensor that was private stays so: starting torch's spawned workers moves every tensor to shared memory."""
        if super().is_live_tensor(tensor) and id(tensor) not in self._were_private:
            return True
        self.private_tensors.add(id(tensor))
        return False

    def identity_of_tensor(self, tensor: torch.Tensor) -> int:
        """Not its address, which changes when it moves to shared memory."""
        return id(tensor)

    def _switch_to(self, field: str) -> None:
        if field not in self._outputs:
            self._outputs[field] = ([], xxhash.xxh3_128())
        self._field = field
        self.tokens, self.hasher = self._outputs[field]

    def _before_visit(self, value: Any) -> None:
        field, _ = self._first_seen[id(value)]
        self._switch_to(field)

    def _finish(self) -> None:
        """There is no digest of the whole. See `digests`."""
