"""Compares a loader between the ranks, through the store. It never waits, since one rank may use a loader alone."""

import contextlib
import logging
import os
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from torch.utils import data

from unstall._doctor.recording import probes, trainers
from unstall._doctor.recording.audit.dataset_digests import digest_of_contents, digest_of_selection
from unstall._doctor.recording.audit.subject import AuditedEpoch, AuditedLoader
from unstall._doctor.recording.frames import user_locations
from unstall._doctor.recording.records import DataFault
from unstall._ranks import store
from unstall._rng.seeds import mix
from unstall._sampling import samplers
from unstall._system.topology import current_topology

_LOG = logging.getLogger("unstall")
_MIN_INDICES = 4
# A rank asks whether another's pass has ended for at most this share of its time, and all together at most so often.
_ASKING_SHARE = 0.001
_MAX_QUESTIONS_PER_SECOND = 1000
_SPARE_SECONDS = 0.25  # beyond that share, so that one slow answer causes no long pause

_SAME_ON_PURPOSE = "If these ranks are meant to get the same batches, give the loader process_group=."
_END_TOGETHER = (
    "If the ranks train in step, without DDP's join(), they hang at the end of such an epoch. Then give the loader "
    'uneven="stop" or uneven="repeat", or give every rank as many batches.'
)

Question = Callable[[], DataFault | None]

_loaders_by_name: Counter[int] = Counter()  # how many this process has compared


def rank_check_for(loader: Any, is_ours: bool) -> "RankCheck | None":
    """Returns None unless there are other ranks to compare with."""
    if not isinstance(loader, data.DataLoader) or data.get_worker_info() is not None:
        return None
    group = vars(loader).get("process_group") if is_ours else None
    if current_topology(group).world_size == 1 or store.is_inherited():
        return None
    return RankCheck(loader, group, has_uneven=is_ours and vars(loader).get("uneven") is not None)


class RankCheck:
    """One rank's part of the comparison. A `DataAudit` owns it."""

    def __init__(self, loader: Any, group: Any, has_uneven: bool) -> None:
        self.has_posted_samples = False
        self._group = group
        self._rank, self._world_size = current_topology(group)
        self._default_group = weakref.ref(store.group_or_default(None))
        self._dataset = loader.dataset  # until its digests have been posted
        self._split = trainers.split_by_trainer(loader, self._world_size)
        sampler = probes.index_sampler_of(loader)
        self._replicas = probes.replicas_of(sampler)
        self._sampler_rank = samplers.rank_of(sampler)
        self._shuffle_seed = _shuffle_seed_of(sampler)
        self._must_be_even = not has_uneven
        self._has_posted_length = False
        # Ranks that run the same program begin the same loader at the same lines.
        self._name = mix([os.path.basename(line) for line in user_locations()], type(loader.dataset).__name__)
        self._key: str | None = None
        self._questions: list[Question] = []  # whose answers may change when another rank posts
        self._passes = 0  # that have ended by themselves
        self._posted_passes = 0
        self._shortest: tuple[int, int] | None = None  # the rank whose pass was first known to end, and its batches
        self._next_question_at = 0.0
        self._paid_off_at = 0.0  # when the time spent on those questions will be within its share
        self._is_broken = False

    def on_first_batch(self, loader: AuditedLoader, epoch: AuditedEpoch) -> DataFault | None:
        """Checks the loader's own split. In the first epoch that may be training, posts what is known in advance."""
        if self._key is None and epoch.has_gradients:
            _loaders_by_name[self._name] += 1
            self._key = f"audit/{self._name}/{_loaders_by_name[self._name]}"
            if self._replicas == self._world_size and not loader.is_stream:
                self._compare("selection", digest_of_selection(self._dataset), self._different_datasets)
            if self._replicas == self._world_size and self._shuffle_seed is not None:
                self._compare("seed", self._shuffle_seed, self._different_seeds)
        return _sharded_twice(self._split, self._world_size)

    @staticmethod
    def is_for_training(loader: AuditedLoader, epoch: AuditedEpoch) -> bool:
        """Evaluation may give every rank the same samples, or unequal shares."""
        return epoch.may_be_training(is_likely=loader.reshuffles or loader.is_stream)

    def post_length(self, loader: AuditedLoader) -> None:
        """Posts the number of batches in an epoch, once, if that is known in advance."""
        if self._must_be_even and loader.certain_length is not None and not self._has_posted_length:
            self._has_posted_length = True
            self._compare("length", loader.certain_length, self._unequal_batches)

    def post_samples(self, loader: AuditedLoader, epoch: AuditedEpoch, contents: Any) -> None:
        """Posts what stands for the epoch's first samples. `contents` is None if those could not be read."""
        indices = epoch.indices
        if loader.is_stream:
            signatures = [] if contents is None else [mix(contents)]
        elif len(indices) < _MIN_INDICES or self._replicas == 1:
            signatures = []
        else:
            # Ranks may have different datasets. With the same one, their augmentations may differ.
            evidence = (contents, digest_of_contents(self._dataset))
            # Samplers that know their ranks may share indices on purpose, as for repeated augmentation.
            signatures = [mix(repr(indices), self._sampler_rank, part) for part in evidence if part is not None]
        self.has_posted_samples = True
        self._dataset = None
        # Some ranks get the same batches on purpose, as with tensor parallelism, unless the sampler says otherwise.
        ranks = 2 if self._replicas == self._world_size else self._world_size
        with self._using_store():
            for signature in signatures:
                key = f"audit/samples/{signature}"
                store.count_in(self._group, key)
                self._questions.append(lambda key=key: self._same_samples(loader, key, ranks))  # type: ignore[misc]

    def ask(self) -> list[DataFault]:
        """Looks at what the other ranks have posted so far."""
        faults = []
        with self._using_store():
            for question in list(self._questions):
                fault = question()
                if fault is not None:
                    self._questions.remove(question)
                    faults.append(fault)
        return faults

    def watches_ends(self, loader: AuditedLoader, epoch: AuditedEpoch) -> bool:
        """Whether the length of this epoch is to be compared as it runs."""
        is_unknown = loader.certain_length is None and not epoch.is_resumed
        return is_unknown and self._must_be_even and self._key is not None and self.is_for_training(loader, epoch)

    def check_progress(self, batches: int, total: int | None) -> DataFault | None:
        """Finds that this rank has had more batches than another will. `total` is its own number, once that is known.

        The warning must come before the step in which this rank would hang, so ranks post their ends early.
        """
        key = f"{self._key}/end/{self._passes}"
        start = perf_counter()
        must_post = total is not None and self._posted_passes <= self._passes
        if self._shortest is None and (must_post or start > self._next_question_at):
            with self._using_store():
                if must_post or store.is_posted(self._group, key):
                    rank, count = map(int, store.first_posted(self._group, key, f"{self._rank} {total}").split())
                    self._shortest = rank, count
            self._posted_passes = self._passes + must_post
            self._paid_off_at = max(self._paid_off_at, start) + (perf_counter() - start) / _ASKING_SHARE
            earliest = start + self._world_size / _MAX_QUESTIONS_PER_SECOND
            self._next_question_at = max(earliest, self._paid_off_at - _SPARE_SECONDS / _ASKING_SHARE)
        if self._shortest is None:
            return None
        rank, count = self._shortest
        if total is not None and total != count:
            return self._unequal_batches(total, rank, count)
        if batches > count:
            return self._unequal_batches(f"at least {batches}", rank, count)
        return None

    def on_end(self, loader: AuditedLoader, epoch: AuditedEpoch) -> DataFault | None:
        """Compares an epoch that has ended by itself."""
        fault = None
        if self.watches_ends(loader, epoch):
            fault = self.check_progress(epoch.batches, total=epoch.batches)
        self._passes += 1
        self._shortest = None
        return fault

    def _compare(self, topic: str, value: int, make_fault: Callable[[int, int, int], DataFault]) -> None:
        """Posts a value that all ranks must share. `make_fault` gets it, another rank, and that one's value."""
        key = f"{self._key}/{topic}"
        own = f"{self._rank} {value}"

        def ask() -> DataFault | None:
            if first_value != value:
                return make_fault(value, first_rank, first_value)
            if not store.is_posted(self._group, f"{key}/other"):
                return None
            return make_fault(value, *map(int, store.first_posted(self._group, f"{key}/other", own).split()))

        with self._using_store():
            first_rank, first_value = map(int, store.first_posted(self._group, key, own).split())
            if first_value != value:
                store.first_posted(self._group, f"{key}/other", own)
            self._questions.append(ask)

    @contextlib.contextmanager
    def _using_store(self) -> Iterator[None]:
        """The comparison must not fail a run whose other ranks have ended, or whose group has no real store."""
        try:
            yield
        except Exception as error:
            _LOG.debug("The ranks' data is no longer compared: %s", error)
            self._is_broken = True

    def is_usable(self) -> bool:
        """False once the store has failed, or the process group has been destroyed."""
        return not self._is_broken and store.group_or_default(None) is (self._default_group() or self)

    def _same_samples(self, loader: AuditedLoader, key: str, needed: int) -> DataFault | None:
        ranks = store.count_of(self._group, key)
        if ranks < needed:
            return None
        if loader.is_stream:
            cure = "Wrap the stream in unstall.shard, or give each rank its own files."
        elif self._replicas is None:
            cure = "Give the loader sampler=DistributedSampler(dataset), and call its set_epoch before each epoch."
        else:
            cure = "Give each rank's DistributedSampler its own rank, from torch.distributed.get_rank()."
        who = f"All {ranks} ranks" if ranks == self._world_size else f"Rank {self._rank} and another"
        evidence = f"{who} read the same samples of {loader.dataset_name}, in the same order."
        return DataFault("duplicate-ranks", evidence, f"{cure} {_SAME_ON_PURPOSE}")

    def _unequal_batches(self, own: int | str, rank: int, batches: int) -> DataFault:
        evidence = f"An epoch has {own} batches on rank {self._rank}, and {batches} on rank {rank}."
        return DataFault("uneven-ranks", evidence, _END_TOGETHER)

    def _different_seeds(self, own: int, rank: int, seed: int) -> DataFault:
        return DataFault(
            "duplicate-ranks",
            f"The DistributedSampler has seed={own} on rank {self._rank}, and seed={seed} on rank {rank}. "
            "So their shares overlap, and other samples are left out.",
            "Give it the same seed on all ranks.",
        )

    def _different_datasets(self, _own: int, rank: int, _other: int) -> DataFault:
        return DataFault(
            "sharded-twice",
            f"Ranks {self._rank} and {rank} have different samples in their datasets, and a distributed sampler then "
            f"gives each only 1/{self._world_size} of its own. So some samples are never read.",
            "Shard only once: give all ranks the same dataset, in the same order and split with the same seed, or "
            "leave out the DistributedSampler. In Lightning, that is Trainer(use_distributed_sampler=False).",
        )


def _shuffle_seed_of(sampler: Any) -> int | None:
    """Returns the seed with which torch's distributed sampler shuffles, if it is one of the layers."""
    for layer in samplers.layers(sampler):
        if getattr(type(layer), "__iter__", None) is data.DistributedSampler.__iter__ and layer.shuffle:
            return int(layer.seed)
    return None


def _sharded_twice(split: trainers.TrainerSplit | None, world_size: int) -> DataFault | None:
    """Finds that a trainer splits between the ranks what has been split already."""
    if split is None or split.inner_ranks == 1 or split.outer_ranks * split.inner_ranks <= world_size:
        return None
    return DataFault(
        "sharded-twice",
        f"{split.inner} splits the data between {split.inner_ranks} ranks, and {split.trainer} splits each share "
        f"again. So the ranks together read only 1/{split.outer_ranks} of the samples.",
        "Shard only once: leave out your own split, or "
        + ("set use_distributed_sampler=False." if split.trainer == "Lightning" else "do not prepare this loader."),
    )
