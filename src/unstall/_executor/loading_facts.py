"""What loading has been seen to do, and what follows from it for the workers that seed each sample.

Loading changes nothing    any worker loads any sample, and workers stay from pass to pass
Loading changes something  workers take whole batches in turn, as torch's do, and each pass gets clean workers
It cannot be told cheaply  any worker loads any sample, and each pass gets clean workers

Workers begin in turn, and check their copy of the dataset after each task. No result is delivered from a worker that
has changed its copy out of turn. So the batches are those of taking turns throughout, whenever the change is found.
"""

import copy
from collections.abc import Container

from unstall._transport.messages import CopyFacts, FirstDraws


class LoadingFacts:
    """The sum of what workers have reported of one dataset and ``collate_fn``.

    Each worker factory owns one. It begins as a copy of the last factory's, so that new workers need not find all that
    out again.
    """

    def __init__(self) -> None:
        self.is_known = False  # a worker has finished a task
        self.changed: str | None = None  # the name of the first thing that loading changed
        self.why_in_turn: str | None = None  # any other way in which a batch depends on its worker
        self.first_draws = FirstDraws()
        self._generators: list[object] = []  # those that `first_draws` is about
        self._given_warnings: set[str] = set()  # the copies share it

        self.is_current = False  # a worker of this very factory has finished a task, and so has set the next two
        self.init_may_differ = False
        self.why_unchecked: str | None = None

    def for_next_factory(self, generators: list[object]) -> "LoadingFacts":
        """Return a copy without what may not hold for the dataset as it is now, when it stores these generators."""
        facts = copy.copy(self)
        facts.is_current = False
        if list(map(id, generators)) != list(map(id, self._generators)):
            facts._generators = generators
            facts.first_draws = FirstDraws()
        return facts

    def is_new_warning(self, topic: str) -> bool:
        """Return True the first time that this is asked of a topic, for all the factories of this dataset."""
        is_new = topic not in self._given_warnings
        self._given_warnings.add(topic)
        return is_new

    def add(self, reported: CopyFacts, constant_ids: Container[int]) -> None:
        """Take in one worker's facts. `constant_ids` are those of the containers whose items cannot be edited."""
        self.changed = self.changed or reported.changed
        self.why_in_turn = self.why_in_turn or reported.why_in_turn
        if not self.is_current:
            self.init_may_differ = False
            self.why_unchecked = None
        self.init_may_differ |= reported.init_may_differ
        self.why_unchecked = self.why_unchecked or reported.why_unchecked
        for container_id, name in reported.unread:
            if container_id not in constant_ids:
                self.why_unchecked = self.why_unchecked or f"{name} is too large to check for changes in a worker"
        self.is_known = True
        self.is_current = True

    @property
    def depends_on_worker(self) -> bool:
        """Whether a batch depends on which worker loads it, or on what that worker has loaded before."""
        return self.changed is not None or self.why_in_turn is not None

    @property
    def why_used_workers_differ(self) -> str | None:
        """Why a worker that has served a pass may not be as a new one would be. None if it is known to be."""
        if self.changed is not None:
            return f"loading changes {self.changed}"
        if self.init_may_differ:
            return "worker_init_fn may store something else next time"
        return self.why_unchecked

    def describe(self) -> str:
        """Return the assignment and its reason, for the report."""
        in_turn = "so workers take whole batches in turn, as in torch"
        if self.changed is not None:
            return f"loading changes {self.changed}, {in_turn}"
        if self.why_in_turn is not None:
            return f"{self.why_in_turn}, {in_turn}"
        if self.why_unchecked is not None:
            return f"loading changes no attribute, so any worker loads any sample, but {self.why_unchecked}"
        return "loading changes nothing, so any worker loads any sample"
