"""Time lost between one epoch and the next."""

import dataclasses

from unstall._doctor.findings.base import LEAST_SHARE, Advice, Finding, matters, pass_method, slow
from unstall._doctor.measures import Measures
from unstall._doctor.words import counted, duration

_LEAST_LONE_START = 1.0  # seconds: with one start to go by, a shorter one may be chance
_LEAST_EACH = 0.002  # seconds at each boundary
_OFTEN = 0.25  # of the epochs: rarer restarts are not what makes the usual boundary slow


def epoch_start(measures: Measures) -> Finding | None:
    steps, lost = measures.stats.steps, measures.lost_at_boundaries
    boundaries = steps.epochs - 1
    if boundaries < 1:
        return _foreseen(measures)
    sure = lost if boundaries > 1 else lost / 2  # one slow start may be chance
    if not matters(measures, sure) or (lost < _LEAST_EACH * boundaries and not steps.restarts):
        return None
    has_new_workers = steps.restarts > 0 or (measures.workers > 0 and measures.setup.persistent is False)
    parts = {
        "starting workers" if has_new_workers else "in iter()": steps.later.starting,
        "imports": steps.later.imports,
        "refilling": measures.refilling,
        "stopping workers" if has_new_workers else "finding the end": measures.closing,
    }
    evidence = [
        f"Each new epoch waits {duration(lost / boundaries)}: {_split(parts, boundaries)}.",
        f"An epoch has {counted(round(measures.batches / steps.epochs), 'step')} of {duration(measures.step)}.",
    ]
    return slow(measures, "epoch-start", lost, evidence, _advice(measures))


def _foreseen(measures: Measures) -> Finding | None:
    """A run that was stopped in its first epoch shows what every epoch will pay, if torch starts workers for each."""
    setup, first = measures.setup, measures.stats.steps.first
    lost = measures.first_start
    if setup.kind != "torch" or setup.persistent or not setup.workers or lost < _LEAST_LONE_START:
        return None
    if setup.batches is None or not 0 < measures.batches < setup.batches:
        return None
    epoch = measures.steady / measures.batches * setup.batches
    if lost < LEAST_SHARE * (lost + epoch):
        return None
    parts = {"starting workers": first.starting, "imports": first.imports}
    evidence = [
        f"The epoch waited {duration(lost)} before loading began: {_split(parts, 1)}.",
        f"Each epoch will, beside the {duration(epoch)} that the rest of it takes.",
    ]
    advice = dataclasses.replace(_advice(measures), rate=None)
    return slow(measures, "epoch-start", lost * measures.batches / setup.batches, evidence, advice)


def _split(parts: dict[str, float], boundaries: int) -> str:
    return ", ".join(f"{duration(seconds / boundaries)} {name}" for name, seconds in parts.items())


def _advice(measures: Measures) -> Advice:
    setup, stats, load = measures.setup, measures.stats, measures.load
    seamless = measures.rate_with(measures.interval, load.cpu)
    without_restarts = measures.rate_without(measures.lost_at_boundaries - measures.refilling)
    if stats.loaders > max(1, stats.steps.epochs / 2):
        again = f"The loader is made anew for each epoch ({stats.loaders} times). Make it once"
        if setup.workers and not setup.iterable:
            return Advice(f"{again}, as an unstall.DataLoader, whose workers then stay.", seamless)
        return Advice(f"{again}{', with persistent_workers=True' * bool(setup.workers)}.", without_restarts)
    if setup.kind == "prefetch":
        return Advice("The source is slow to begin a pass. Make its passes longer, or open what it reads only once.")
    if not measures.workers:
        change = f"Do the work that precedes an epoch's first batch only once: look at {pass_method(measures)}."
        return Advice(change, measures.rate_without(measures.lost_at_boundaries))
    if setup.iterable or setup.torch_mode:
        if setup.persistent:
            return Advice(f"Make the passes longer, or the first batch of {setup.dataset} cheaper.")
        return Advice("Set persistent_workers=True, so that the workers stay.", without_restarts)
    if setup.kind == "torch":
        change = "Use unstall.DataLoader, whose workers stay and load on into the next epoch."
        otherwise = "" if setup.persistent else "With torch's loader, persistent_workers=True saves all but refilling."
        return Advice(change, seamless, otherwise)
    if setup.persistent is False:
        return Advice("Leave out persistent_workers=False, so that the workers stay.", seamless)
    restarts = [one for one, _ in stats.decisions.most_common() if one.kind == "workers-started"]
    if stats.steps.restarts > _OFTEN * stats.steps.epochs and restarts:
        change = f"The workers are restarted: {restarts[0].reason}. If they may keep their copy of the dataset"
        longer = "Otherwise steps_per_epoch=N makes epochs longer, and restarts rarer."
        return Advice(f"{change}, set persistent_workers=True.", without_restarts, longer)
    return Advice(
        "The next epoch is not loaded ahead. For that, use one of torch's samplers, give the loader a generator= of "
        "its own, and keep shared tensors and values out of the dataset.",
        None,
        "Otherwise make each pass over the sampler longer.",
    )
