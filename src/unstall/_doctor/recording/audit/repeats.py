"""Finds shuffles that repeat from epoch to epoch, and random draws that repeat between workers or epochs."""

import itertools
from collections.abc import Hashable

from unstall._doctor.formatting import counted
from unstall._doctor.recording.audit.subject import AuditedEpoch, AuditedLoader
from unstall._doctor.recording.records import DataFault, DrawNotes, UsedGenerator
from unstall._doctor.recording.stats import EarlierEpoch, Stats

_SEED_ONCE = "Seed once, before the first epoch, and not in the loop or in a function that it calls."


def remember(loader: AuditedLoader, epoch: AuditedEpoch, order: Hashable | None, stats: Stats) -> None:
    """Keeps an epoch that is over, for the next one to be compared with."""
    gave_every_batch = loader.certain_length is not None and epoch.batches >= loader.certain_length
    left_after = None if epoch.has_ended or gave_every_batch else epoch.batches
    stats.earlier_epoch = EarlierEpoch(order, epoch.draws, left_after, epoch.builds_graph)


def _is_comparable(earlier: EarlierEpoch, epoch: AuditedEpoch) -> bool:
    """Passes for statistics, and a look at a few batches, come before training and may be repeated by it."""
    if epoch.builds_graph and not earlier.builds_graph:
        return False
    return earlier.left_after is None or earlier.left_after == epoch.batches > 1


def is_training(loader: AuditedLoader, epoch: AuditedEpoch) -> bool:
    """Whether a new order and new draws are to be expected of this epoch."""
    return epoch.may_be_training(is_likely=loader.reshuffles and not loader.is_stream)


def check_order(loader: AuditedLoader, epoch: AuditedEpoch, order: Hashable, stats: Stats) -> DataFault | None:
    """Compares an epoch's order with the last one's. Call it once for each epoch that is training."""
    earlier = stats.earlier_epoch
    if earlier is None:
        return None
    is_comparable = _is_comparable(earlier, epoch)
    stats.compared_orders += is_comparable
    if order != earlier.order or not is_comparable:
        if not stats.warned_of("same-shuffle"):
            stats.faults.pop("same-shuffle", None)
            stats.repeated_orders = 0
        return None
    stats.repeated_orders += 1
    owner = loader.dataset_name if loader.is_stream else loader.sampler_name
    later_epochs = counted(stats.compared_orders, "later epoch")
    advice = _SEED_ONCE
    if loader.has_set_epoch:
        advice = (
            f"Call {'dataset' if loader.is_stream else 'sampler'}.set_epoch(epoch) before each epoch's loop. "
            "With steps_per_epoch, unstall.DataLoader calls set_epoch itself."
        )
    # One repeat may follow a pass that was made before training, for statistics.
    is_certain = stats.repeated_orders > 1 or earlier.builds_graph
    evidence = f"{owner} repeated its last order in {stats.repeated_orders} of {later_epochs}."
    return DataFault("same-shuffle", evidence, advice, is_certain)


def check_draws_of_workers(loader: AuditedLoader, epoch: AuditedEpoch) -> DataFault | None:
    """Finds that two workers draw the same random numbers."""
    # Without `torch_seeding`, an unshuffled loader is seeded so on purpose: fixed noise for validation stays fixed.
    is_chosen = loader.torch_seeding or loader.is_stream
    if not epoch.may_be_training(is_likely=is_chosen):
        return None
    for (first, one), (second, other) in itertools.pairwise(sorted(epoch.draws.items())):
        shows_in_batches = bool(set(one.fields) & set(other.fields))
        for generator in _repeated(one, other):
            # A stream's workers may rightly shuffle alike, with a generator of the stream's own.
            if generator.is_for_samples or shows_in_batches:
                return _repeated_draws(loader, generator, f"Workers {first} and {second} draw the same numbers")
    return None


def check_draws_of_epochs(loader: AuditedLoader, epoch: AuditedEpoch, stats: Stats) -> DataFault | None:
    """Finds that a worker draws the same random numbers as in the last epoch."""
    earlier = stats.earlier_epoch
    if earlier is None or not is_training(loader, epoch) or not _is_comparable(earlier, epoch):
        return None
    for worker in sorted(epoch.draws.keys() & earlier.draws.keys()):
        for generator in _repeated(epoch.draws[worker], earlier.draws[worker]):
            if generator.is_global and "same-shuffle" in stats.faults:  # which has the same cause
                continue
            fault = _repeated_draws(loader, generator, f"In each epoch, worker {worker} draws the same numbers")
            if generator.is_global and not earlier.builds_graph:  # a program may repeat one epoch on purpose
                stats.epochs_with_repeated_draws.add(epoch.number)
                return fault if len(stats.epochs_with_repeated_draws) > 1 else None
            return fault
    return None


def _repeated(one: DrawNotes, other: DrawNotes) -> list[UsedGenerator]:
    states = {state for generator in other.generators for state in generator.states}
    return [generator for generator in one.generators if not states.isdisjoint(generator.states)]


def _repeated_draws(loader: AuditedLoader, generator: UsedGenerator, who: str) -> DataFault:
    if generator.is_global:
        return DataFault(
            "repeated-draws",
            f"{who} from {generator.name}, so random augmentations repeat.",
            "Do not give it a fixed seed in worker_init_fn or in the dataset: torch seeds it for each worker. "
            + _SEED_ONCE,
        )
    advice = "Seed that generator in worker_init_fn, from torch.utils.data.get_worker_info().seed."
    if not loader.is_stream:
        advice += " Or use unstall's default mode, which seeds it for each sample"
        advice += "." if loader.reshuffles else " if the loader shuffles."
    return DataFault(
        "repeated-draws",
        f"{who} from the generator {generator.name}, since each gets a copy of it. So random augmentations repeat.",
        advice,
    )
