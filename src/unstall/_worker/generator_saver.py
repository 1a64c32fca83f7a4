"""Saves and restores the random generators that one copy of a dataset draws from."""

from collections.abc import Collection
from typing import Any

from unstall._rng.generators import (
    States,
    comparable_state,
    get_states,
    global_generators,
    is_global_generator,
    name_of,
    set_states,
)
from unstall._util import typed_json

Marks = dict[str, object]  # for each generator, a value that stays equal until the generator is used
_LATE = "late"


class GeneratorSaver:
    """Gives the generators' states as text. Whoever reads that copy of the dataset owns it."""

    def __init__(self, stored: list[Any], with_globals: bool) -> None:
        """`stored` are the generators that the dataset and ``collate_fn`` hold."""
        generators = [*global_generators(), *stored] if with_globals else stored
        self._generators = {name_of(position, generator): generator for position, generator in enumerate(generators)}
        self.global_names = {name for name, generator in self._generators.items() if is_global_generator(generator)}
        self._late_states: States = {}  # restored ones, for generators that have not been made yet

    @property
    def all(self) -> list[Any]:
        return list(self._generators.values())

    @property
    def awaits_late_ones(self) -> bool:
        return bool(self._late_states)

    def add_late(self, generators: list[Any]) -> None:
        """Take in those of these generators that were made after the others."""
        known = set(map(id, self._generators.values()))
        late = [generator for generator in generators if id(generator) not in known]
        for position, generator in enumerate(late):
            self._generators[name_of(f"{_LATE} {position}", generator)] = generator
        set_states(self._generators, self._late_states)
        self._late_states = {}

    def states(self, names: Collection[str] | None = None) -> States:
        return get_states(self._named(names))

    def save(self, without: Collection[str] = ()) -> str:
        """Return the present states, but for those of the generators with these names."""
        states = self.states() | self._late_states
        return typed_json.write({name: state for name, state in states.items() if name not in without})

    def restore(self, text: str | None, without: Collection[str] = ()) -> None:
        """Put the generators in the states that `text` holds, but for those with these names."""
        if text is not None:
            states = typed_json.read(text)
            set_states(self._generators, {name: state for name, state in states.items() if name not in without})
            for name in states.keys() - self._generators.keys():
                if name.startswith(_LATE):
                    self._late_states[name] = states[name]

    def marks(self, names: Collection[str] | None = None) -> Marks:
        """Return a mark for each generator, or for those with these names."""
        return {name: comparable_state(generator) for name, generator in self._named(names).items()}

    def _named(self, names: Collection[str] | None) -> dict[str, Any]:
        return self._generators if names is None else {name: self._generators[name] for name in names}

    def save_used(self, earlier: Marks, now: Marks) -> str | None:
        """Return the present states of the generators that were used between two marks, or None if none was."""
        used = {name: self._generators[name] for name in used_between(earlier, now)}
        states = get_states(used) | self._late_states
        return typed_json.write(states) if states else None


def used_between(earlier: Marks, later: Marks) -> list[str]:
    """Return the names of the generators that were used, or made, between two marks."""
    return [name for name, mark in later.items() if earlier.get(name) != mark]
