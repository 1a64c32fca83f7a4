"""The worker policy: how a set of workers is seeded, given work, kept and replaced. It is decided here alone."""

import dataclasses
import enum
from typing import NamedTuple

from unstall._config.settings import Settings


class Seeding(enum.Enum):
    """What a sample's random draws depend on."""

    PER_SAMPLE = enum.auto()  # a seed of its own, whichever worker loads it
    PER_WORKER = enum.auto()  # as in torch: its worker's seed, and all that the worker has drawn since


class Assignment(enum.Enum):
    """Which worker loads a batch."""

    ANY_WORKER = enum.auto()  # the first that is free
    ROUND_ROBIN = enum.auto()  # as in torch: each in turn


class DatasetFacts(NamedTuple):
    """What the main process has found out about a dataset and its sampler."""

    stores_generator: bool = False  # the user's objects hold a random generator of their own
    is_unshuffled: bool = False  # it matters, and is looked at, only with a stored generator
    why_changes_may_be_missed: str | None = None  # None if equal fingerprints prove that nothing has changed
    can_split: bool = False  # the samples of a batch are known to be the same when they are loaded apart
    takes_batches: bool = False  # it has a ``__getitems__`` of its own


@dataclasses.dataclass(frozen=True)
class WorkerPolicy:
    """The decisions that hold for all the workers of one worker factory, which owns it."""

    seeding: Seeding
    assignment: Assignment
    splits_batches: bool  # several workers may load the samples of one batch
    threads: int  # in each worker
    keeps_workers: bool  # they may stay for the next epoch
    why_not_keep: str | None  # set exactly when they may not
    keeps_state: bool  # what loading changes in a worker carries over, as with torch's persistent workers
    replaces_dead_workers: bool
    keeps_noise_fixed: bool  # they are used as in torch, so that each epoch repeats a stored generator's draws


def needs_fingerprint(settings: Settings) -> bool:
    """Return whether the policy depends on what is in the dataset. If not, workers are used as torch uses them."""
    return not settings.torch_mode and not settings.iterable


def may_fork_stream_ahead(settings: Settings) -> bool:
    """Return whether a stream's next workers may be forked before their epoch, if the dataset is seen not to change."""
    return (
        settings.iterable and settings.persistent is None and not settings.torch_mode and settings.ray_options is None
    )


def choose_worker_policy(settings: Settings, facts: DatasetFacts) -> WorkerPolicy:
    """Decide how workers are used, from the loader's arguments and the facts alone."""
    may_differ_from_torch = needs_fingerprint(settings)
    # Such a generator gives fixed validation noise, which new seeds for each pass would change.
    keeps_noise_fixed = may_differ_from_torch and facts.stores_generator and facts.is_unshuffled
    # A sample with its own seed is the same whoever loads it, and however often that has to be tried.
    seeds_each_sample = may_differ_from_torch and not keeps_noise_fixed
    why_not_keep = _why_not_keep(settings, facts, seeds_each_sample)
    return WorkerPolicy(
        seeding=Seeding.PER_SAMPLE if seeds_each_sample else Seeding.PER_WORKER,
        assignment=Assignment.ANY_WORKER if seeds_each_sample else Assignment.ROUND_ROBIN,
        splits_batches=seeds_each_sample and _can_split_batches(settings, facts),
        threads=settings.threads if seeds_each_sample else 1,
        keeps_workers=why_not_keep is None,
        why_not_keep=why_not_keep,
        keeps_state=bool(settings.persistent),
        replaces_dead_workers=seeds_each_sample,
        keeps_noise_fixed=keeps_noise_fixed,
    )


def _why_not_keep(settings: Settings, facts: DatasetFacts, seeds_each_sample: bool) -> str | None:
    if settings.persistent:
        return None
    if settings.persistent is not None:
        return "persistent_workers is False"
    if settings.iterable:
        return "each pass over an IterableDataset has new workers"
    if not seeds_each_sample:
        return "workers start anew in torch's mode"
    return facts.why_changes_may_be_missed


def _can_split_batches(settings: Settings, facts: DatasetFacts) -> bool:
    if settings.on_error != "raise" and facts.takes_batches:  # one bad sample would fail its whole part
        return False
    return settings.batched and facts.can_split
