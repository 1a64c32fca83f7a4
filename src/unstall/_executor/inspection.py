"""Looks at the dataset and the loader's arguments as an epoch begins, to tell whether earlier workers can serve it."""

import enum
import io
import math
import multiprocessing
from typing import Any

from unstall._config.settings import Settings
from unstall._executor.worker_policy import (
    Assignment,
    DatasetFacts,
    WorkerPolicy,
    choose_worker_policy,
    may_fork_stream_ahead,
    needs_fingerprint,
)
from unstall._inspect import batching
from unstall._inspect.fingerprint import fingerprint_main, thread_modes
from unstall._inspect.records import holds_only_constants
from unstall._inspect.walk import Fingerprint
from unstall._rng.generators import digest_of
from unstall._sampling import samplers
from unstall._transport.messages import UserObjects

# Change detection may cost about as much as the restart that it saves.
_FORK_BUDGET_SECONDS = 0.1
_SPAWN_BUDGET_SECONDS = 1.5
_MAX_HIDDEN_SECONDS = 0.015  # so much can be read while the first worker starts
# Reading records takes about four times their price, and makes the main process copy them. Where they could be edited,
# each epoch gets clean workers all the same. So they are read only if a restart takes twice as long as that.
_MIN_RESTART_PER_RECORD_PRICE = 8

TOO_SLOW_TO_CHECK = "the dataset takes longer to check for changes than workers take to start"


def default_context() -> Any:
    """Return the multiprocessing context that torch's loader would use."""
    # Asking for the default context would fix it, and a later set_start_method would fail.
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return multiprocessing.get_context(method)


class DataToRead(enum.Enum):
    """How much of the dataset's large data an inspection reads, and when. Workers are kept only if it reads all."""

    ALL_NOW = enum.auto()  # so that it can be compared with an earlier inspection
    ALL_WHILE_STARTING = enum.auto()  # in `Inspection.finish`
    QUICK_WHILE_STARTING = enum.auto()  # the same, unless it is plain data that would delay the first batch
    NONE = enum.auto()


class Inspection:
    """What workers would be given if they started now.

    The worker manager makes one whenever an epoch needs workers. It is dropped if the earlier workers will do, and
    otherwise it lives as long as the worker factory that is made from it.
    """

    def __init__(
        self,
        settings: Settings,
        to_read: DataToRead,
        restart_seconds: float = math.inf,
        forks_stream_ahead: bool = False,
    ) -> None:
        """`restart_seconds` is what the last restart took, if one may be chosen in place of reading.

        With `forks_stream_ahead`, an iterable dataset is inspected too, so that clean workers can await its next pass.
        """
        self.settings = settings
        self.forks_stream_ahead = forks_stream_ahead and may_fork_stream_ahead(settings)
        self.is_finished = False
        self.constant_ids: set[int] = set()  # of the long containers whose items cannot be edited; see `finish`
        self.context = settings.context or default_context()
        self.user_objects = UserObjects(settings.dataset, settings.collate_fn, settings.worker_init_fn)
        self.forks = settings.ray_options is None and self.context.get_start_method() == "fork"
        if settings.ray_options is not None:
            from unstall._pool.ray.cluster import connect

            connect()  # before the fingerprint, since it sets environment variables

        self.budget = _FORK_BUDGET_SECONDS if self.forks else _SPAWN_BUDGET_SECONDS
        self.fingerprint = self._take_fingerprint(allows_draft=self.forks and to_read is not DataToRead.ALL_NOW)
        _skip_data(self.fingerprint, to_read, restart_seconds)
        self.generator_digests = _digest_generators(self.fingerprint.generators, settings)
        self._modes = thread_modes() if self.forks else ()

        stores_generator = bool(self.fingerprint.generators)
        self._facts = DatasetFacts(
            stores_generator=stores_generator,
            is_unshuffled=stores_generator and samplers.is_unshuffled(settings.index_sampler),
            why_changes_may_be_missed=self.fingerprint.unverifiable_reason,
        )
        # Two inspections are compared by these decisions. They do not depend on the facts that `choose_policy` adds.
        policy = choose_worker_policy(settings, self._facts)
        self._shares_tasks = policy.assignment is Assignment.ANY_WORKER
        self._why_not_keep = self._choose_why_not_keep()
        self._is_as_torch = not self._shares_tasks and not policy.keeps_workers and not self.forks_stream_ahead

    def _choose_why_not_keep(self) -> str | None:
        reason = self.fingerprint.unverifiable_reason
        if self.forks_stream_ahead:
            has_open_file = any(isinstance(value, io.IOBase) for value in self.fingerprint.pinned)
            return "the dataset holds an open file, whose position may move" if has_open_file else reason
        return choose_worker_policy(self.settings, self._facts._replace(why_changes_may_be_missed=reason)).why_not_keep

    def _take_fingerprint(self, allows_draft: bool) -> Fingerprint:
        if not needs_fingerprint(self.settings) and not self.forks_stream_ahead:
            return Fingerprint()
        needs_digest = self.settings.persistent is not False
        return fingerprint_main(list(self.user_objects), self.budget, needs_digest, self.forks, allows_draft)

    @property
    def may_keep_workers(self) -> bool:
        return self._why_not_keep is None

    def finish(self) -> bool:
        """Read the large data while the workers start. Call it before any of the user's code runs, such as a sampler.

        Returns False if that shows the workers to have been started on wrong facts.
        """
        self.is_finished = True
        draft = self.fingerprint
        if draft.passed_over_seconds and not self._is_as_torch:
            self.fingerprint = self._take_fingerprint(allows_draft=False)
            self._why_not_keep = self._choose_why_not_keep()
        containers = self.fingerprint.long_containers
        if self.forks and self._why_not_keep is None and not self.settings.iterable:
            self.constant_ids.update(id(container) for container in containers if holds_only_constants(container))
        containers.clear()
        return self.settings.iterable or _findings_of(draft) == _findings_of(self.fingerprint)

    def choose_policy(self) -> WorkerPolicy:
        """Return the policy for new workers.

        Only this asks whether batches can be split, since the answer may take a look at every chunk of an Arrow table.
        """
        facts = self._facts
        if self._shares_tasks and self.settings.batched:
            dataset = self.settings.dataset
            facts = facts._replace(can_split=batching.can_split(dataset), takes_batches=batching.takes_batches(dataset))
        return choose_worker_policy(self.settings, facts)

    def why_restart(self, earlier: "Inspection") -> str | None:
        """Return why workers that started from an earlier inspection cannot serve this epoch, or None if they can."""
        why_not_keep = earlier._why_not_keep or self._why_not_keep
        if why_not_keep:
            return why_not_keep
        if self._worker_arguments() != earlier._worker_arguments():
            return "the loader's arguments changed"
        if self.fingerprint.digest != earlier.fingerprint.digest:
            return "the dataset changed"
        if self.settings.persistent:  # the workers' own state counts for more than the rest
            return None
        if self.generator_digests != earlier.generator_digests:
            return "a generator of the dataset was seeded or drawn from"
        if self._modes != earlier._modes:
            return "autocast, grad mode or another mode of torch changed"
        return None

    def _worker_arguments(self) -> tuple[Any, ...]:
        """Return the arguments that are fixed when workers start, for comparing."""
        settings = self.settings
        pool = (
            settings.workers,
            settings.auto_workers,
            settings.threads,
            self.context.get_start_method(),
            settings.ray_options,
        )
        buffer = (settings.prefetch_factor, settings.max_buffer_bytes) if self._shares_tasks else ()
        images = (settings.fuse, settings.image_cache_bytes)
        stream = (settings.stream_options, settings.topology) if settings.iterable else ()
        return pool, settings.on_error, self._shares_tasks, buffer, images, stream


def _skip_data(draft: Fingerprint, to_read: DataToRead, restart_seconds: float) -> None:
    """Make a draft final, if what it has passed over is not to be read."""
    is_slow_and_plain = draft.passed_over_seconds > _MAX_HIDDEN_SECONDS and not draft.has_passed_over_objects
    if to_read is DataToRead.NONE and draft.passed_over_seconds:
        reason = TOO_SLOW_TO_CHECK
    elif to_read is DataToRead.QUICK_WHILE_STARTING and is_slow_and_plain:
        reason = "the dataset takes long to check for changes, which is done only once epochs have proved short"
    elif is_slow_and_plain and restart_seconds < _MIN_RESTART_PER_RECORD_PRICE * draft.passed_over_editable_seconds:
        reason = TOO_SLOW_TO_CHECK
    else:
        return
    draft.passed_over_seconds = 0.0
    draft.unverifiable_reason = draft.unverifiable_reason or reason


def _findings_of(fingerprint: Fingerprint) -> tuple[object, ...]:
    """Return what the start of workers depends on."""
    local_classes = {id(cls) for cls in fingerprint.classes if "<locals>" in cls.__qualname__}
    return list(map(id, fingerprint.generators)), fingerprint.has_shared_memory, local_classes


def _digest_generators(generators: list[Any], settings: Settings) -> tuple[int, ...]:
    """Digest the states of the dataset's generators, except those that the sampler shares: every epoch moves them."""
    if not generators:
        return ()
    shared_ids = {id(generator) for generator in samplers.own_generators(settings).values()}
    return tuple(digest_of(generator) for generator in generators if id(generator) not in shared_ids)
