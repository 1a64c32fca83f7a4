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


class GeneratorSaver:
    """Gives the generators' states as text. Whoever reads that copy of the dataset owns it."""

    def __init__(self, stored: list[Any], with_globals: bool) -> None:
        """`stored` are the generators that the dataset and ``collate_fn`` hold."""
        generators = [*global_generators(), *stored] if with_globals else stored
        self._generators = {name_of(position, generator): generator for position, generator in enumerate(generators)}
        self.global_names = {name for name, generator in self._generators.items() if is_global_generator(generator)}

    def add_late(self, generators: list[Any]) -> None:
        """Take in those of these generators that were made after the others."""
        known = set(map(id, self._generators.values()))
        late = [generator for generator in generators if id(generator) not in known]
        for position, generator in enumerate(late):
            self._generators[name_of(f"late {position}", generator)] = generator

    def states(self) -> States:
        return get_states(self._generators)

    def save(self, without: Collection[str] = ()) -> str:
        """Return the present states, but for those of the generators with these names."""
        return typed_json.write({name: state for name, state in self.states().items() if name not in without})

    def restore(self, text: str | None, without: Collection[str] = ()) -> None:
        """Put the generators in the states that `text` holds, but for those with these names."""
        if text is not None:
            states = typed_json.read(text)
            set_states(self._generators, {name: state for name, state in states.items() if name not in without})

    def marks(self) -> Marks:
        return {name: comparable_state(generator) for name, generator in self._generators.items()}

    def save_used(self, earlier: Marks, now: Marks) -> str | None:
        """Return the present states of the generators that were used between two marks, or None if none was."""
        used = {name: self._generators[name] for name in used_between(earlier, now)}
        return typed_json.write(get_states(used)) if used else None


def used_between(earlier: Marks, later: Marks) -> list[str]:
    """Return the names of the generators that were used, or made, between two marks."""
    return [name for name, mark in later.items() if earlier.get(name) != mark]
