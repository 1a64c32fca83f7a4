"""What a loader remembers from pass to pass, and the seed that each pass gets from it.

The values that are passed to `mix` here are a stored format: see `_rng.seeds`.
"""

import itertools
from typing import Any, NamedTuple

import torch

from unstall import _torch
from unstall._config.settings import Settings
from unstall._rng.seeds import Groups, PassInfo, as_base_seed, mix
from unstall._sampling.copy_states import CopyStateLog
from unstall._sampling.shuffle_log import ShuffleLog
from unstall._sampling.stored_seeds import StoredSeeds
from unstall._util.budget import SnapshotSchedule

# How many passes are remembered so that a repeat is recognised, and how many of the latest go into a saved state.
_REMEMBERED_PASSES = 4096
_SAVED_PASSES = 32


class PassIdentity(NamedTuple):
    """The number and the epochs that a pass's seed is made from."""

    number: int
    epochs: tuple[int, ...]


class SavedHistory(NamedTuple):
    """All of `PassHistory` that bears on later batches. The fields are part of the saved state."""

    passes: int
    first_seed: int | None
    kept_seed: int | None
    seen: tuple[tuple[int, int, tuple[int, ...]], ...]  # the signature, number and epochs of each of the latest passes
    # Since version 2:
    own_seeds: tuple[int, ...] = ()
    groups: Groups = ()
    # Since version 3:
    shuffles: tuple[int, ...] = ()
    repeats: int = 0


class PassHistory:
    """Counts a loader's passes, draws their base seeds, and derives their seeds. `LoaderState` owns it for its life.

    A pass's seed follows from the first base seed that the loader drew, and from the pass's number, epochs and rank.
    So it is known before the pass begins, and samples can be loaded ahead. But a user who seeds torch again expects a
    pass to repeat, so one with the same base seed and first batch as an earlier one gets that one's seed.
    """

    def __init__(self) -> None:
        self.count = 0  # of the passes that have begun
        self.repeats = 0  # how many of those this rank may have begun alone, as for uneven="repeat"
        self.stored = StoredSeeds()
        self.shuffles = ShuffleLog()
        self.copy_states = CopyStateLog()
        self.has_loaded_sampler = False  # it has been given a state from between passes, and no pass has begun since
        self.is_saved = False  # the user has saved or loaded the state
        self._sampler_snapshots = SnapshotSchedule(None)
        self.kept_seed: int | None = None  # persistent_workers=True draws one base seed for all passes
        self.epoch_step = 1  # by how much set_epoch is expected to advance
        self.shuffle_seed = 0  # of the latest `permutation`
        self._first_seed: int | None = None
        self._last_epochs: tuple[int, ...] = ()
        # The first pass that had each signature, which is a hash of its base seed and first batch. The signature that
        # was seen last comes last.
        self._seen: dict[int, PassIdentity] = {}
        # These are reused, since making them is a large part of a tiny epoch. A tensor that was made in inference mode
        # could not be written outside it.
        with torch.inference_mode(False):
            self._seed_tensor = torch.empty((), dtype=torch.int64, device="cpu")
            self._shuffle_generator = torch.Generator()

    def saved_history(self) -> SavedHistory:
        """Return what `restore` needs to give later passes the seeds that they would get here."""
        newest_first = list(itertools.islice(reversed(self._seen), _SAVED_PASSES))
        return SavedHistory(
            passes=self.count,
            first_seed=self._first_seed,
            kept_seed=self.kept_seed,
            seen=tuple((signature, *self._seen[signature]) for signature in reversed(newest_first)),
            own_seeds=self.stored.own_seeds,
            groups=self.stored.groups,
            shuffles=self.shuffles.saved(),
            repeats=self.repeats,
        )

    def restore(self, saved_history: SavedHistory, settings: Settings, is_loaded: bool = False) -> None:
        """Go back to a saved history. Its kept seed applies only if this loader's workers are persistent too."""
        self.count = saved_history.passes
        self._first_seed = saved_history.first_seed
        self._last_epochs = ()
        self.kept_seed = saved_history.kept_seed if settings.persistent else None
        self._seen = {signature: PassIdentity(number, epochs) for signature, number, epochs in saved_history.seen}
        self.stored.restore(saved_history.own_seeds, saved_history.groups)
        self.shuffles.restore(saved_history.shuffles, warns=is_loaded)
        self.repeats = saved_history.repeats

    def note_saving(self) -> None:
        """Have even large states taken from now on."""
        self.is_saved = True
        self._sampler_snapshots.is_saved = True

    def sampler_snapshots(self, settings: Settings) -> SnapshotSchedule:
        """Return when to take the sampler's own state. Its cost is spread over all passes."""
        self._sampler_snapshots.every = settings.snapshot_every
        return self._sampler_snapshots

    def will_draw_base_seed(self, settings: Settings) -> bool:
        """Return whether the next `begin` draws from a generator, as torch does unless its workers persist."""
        return self.kept_seed is None or not settings.workers

    def begin(self, settings: Settings, on_cpu: bool = False) -> int:
        """Count a new pass, and return the base seed for workers that start in it.

        `on_cpu` says that the caller has already checked that no default device is in force.
        """
        self.count += 1
        if self.kept_seed is not None and settings.workers:
            return as_base_seed(mix(self.kept_seed, self.count))
        if on_cpu or not _torch.has_default_device():
            seed: Any = self._seed_tensor.random_(generator=settings.generator).item()
        else:
            seed = _torch.draw_seed(settings.generator)
        if self._first_seed is None:
            self._first_seed = seed
        if settings.persistent and settings.workers:
            self.kept_seed = seed
        return seed  # type: ignore[no-any-return]

    def permutation(self, count: int, out: torch.Tensor | None = None) -> torch.Tensor:
        """Draw and return the order that a default ``RandomSampler`` would. No default device may be in force."""
        seed: Any = self._seed_tensor.random_().item()
        self.shuffle_seed = seed
        self.shuffles.add(seed, "generator")
        return torch.randperm(count, generator=self._shuffle_generator.manual_seed(seed), out=out)

    def pass_info(self, identity: PassIdentity, ranks: tuple[int, int], by_index: bool) -> PassInfo:
        """Return the seeds of a pass, which need not have begun. `ranks` is what `samplers.ranks_of` gives."""
        assert self._first_seed is not None
        seed = mix(self._first_seed, identity.number, identity.epochs, ranks)
        worker_seed = as_base_seed(seed)
        if identity.number == 0:  # in the first pass, workers see the seed that torch's would
            worker_seed = self._first_seed
        return PassInfo(identity.number, seed, by_index, worker_seed)

    def identify(self, current: PassIdentity, drawn_seed: int | None, first_keys: Any) -> PassIdentity:
        """Record a pass that has begun, and return the identity that seeds it.

        That is its own, or that of the first pass which had the same base seed and first batch.
        """
        if current.epochs and self._last_epochs:
            self.epoch_step = 0 if current.epochs == self._last_epochs else 1
        self._last_epochs = current.epochs
        if drawn_seed is None:
            return current
        signature = mix(drawn_seed, first_keys)
        identity = self._seen.pop(signature, current)
        if identity.number == current.number:  # the same pass may begin anew, with other epochs
            identity = current
        self._seen[signature] = identity
        if len(self._seen) > _REMEMBERED_PASSES:
            del self._seen[next(iter(self._seen))]
        return identity
