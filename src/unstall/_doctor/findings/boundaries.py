"""The finding for time lost between one epoch and the next, with its advice."""

import dataclasses

from unstall._doctor.findings.base import MIN_LOOP_SHARE, Advice, Finding, iter_method_name, matters, wait_finding
from unstall._doctor.formatting import counted, duration
from unstall._doctor.measures import Measures

_MIN_ONLY_START_SECONDS = 1.0  # with one start to go by, a shorter one may be chance
_MIN_SECONDS_PER_BOUNDARY = 0.002
_MIN_RESTART_SHARE = 0.25  # of the epochs: rarer restarts are not what makes the usual boundary slow


def epoch_start(measures: Measures) -> Finding | None:
    """Finds that training waits at the start of each epoch."""
    steps = measures.stats.steps
    boundaries = steps.epochs - 1
    if boundaries < 1:
        return _predicted_epoch_start(measures)

    lost = measures.lost_at_boundaries
    surely_lost = lost if boundaries > 1 else lost / 2  # one slow start may be chance
    if not matters(measures, surely_lost):
        return None
    if lost < _MIN_SECONDS_PER_BOUNDARY * boundaries and not steps.restarts:
        return None

    starting = "in iter()"
    ending = "finding the end"
    never_keeps_workers = measures.workers > 0 and measures.setup.persistent is False
    if steps.restarts > 0 or never_keeps_workers:
        starting = "starting workers"
        ending = "stopping workers"
    parts = {
        starting: steps.later_epochs.starting,
        "imports": steps.later_epochs.imports,
        "refilling": measures.lost_to_refilling,
        ending: measures.lost_to_ending,
    }
    steps_per_epoch = round(measures.batches / steps.epochs)
    evidence = [
        f"Each new epoch waits {duration(lost / boundaries)}: {_list_parts(parts, boundaries)}.",
        f"An epoch has {counted(steps_per_epoch, 'step')} of {duration(measures.step_seconds)}.",
    ]
    return wait_finding(measures, "epoch-start", lost, evidence, _advice(measures))


def _predicted_epoch_start(measures: Measures) -> Finding | None:
    """A run that was stopped in its first epoch shows what every epoch will pay, if torch starts workers for each."""
    setup = measures.setup
    start_seconds = measures.first_start_seconds
    restarts_workers = setup.kind == "torch" and setup.workers > 0 and not setup.persistent
    if not restarts_workers or start_seconds < _MIN_ONLY_START_SECONDS:
        return None
    length = setup.batches_per_epoch
    if length is None or not 0 < measures.batches < length:
        return None
    epoch_seconds = measures.steady_seconds / measures.batches * length
    if start_seconds < MIN_LOOP_SHARE * (start_seconds + epoch_seconds):
        return None

    first_epoch = measures.stats.steps.first_epoch
    parts = {"starting workers": first_epoch.starting, "imports": first_epoch.imports}
    evidence = [
        f"The epoch waited {duration(start_seconds)} before loading began: {_list_parts(parts, boundaries=1)}.",
        f"Each epoch will, beside the {duration(epoch_seconds)} that the rest of it takes.",
    ]
    lost = start_seconds * measures.batches / length  # the share that falls on the steps which ran
    advice = dataclasses.replace(_advice(measures), rate=None)
    return wait_finding(measures, "epoch-start", lost, evidence, advice)


def _list_parts(parts: dict[str, float], boundaries: int) -> str:
    """Lists what each part of the wait takes at one boundary."""
    return ", ".join(f"{duration(seconds / boundaries)} {name}" for name, seconds in parts.items())


def _rate_without_boundaries(measures: Measures) -> float | None:
    """The rate if the workers stayed, and loaded on into the next epoch."""
    return measures.sure_rate_with(measures.interval, measures.cost.cpu)


def _rate_without_restarts(measures: Measures) -> float:
    """The rate if the workers stayed, but each epoch still waited for its first batch to load."""
    return measures.rate_without(measures.lost_at_boundaries - measures.lost_to_refilling)


def _advice(measures: Measures) -> Advice:
    setup = measures.setup
    if measures.stats.loaders > max(1, measures.stats.steps.epochs / 2):
        return _advice_to_make_it_once(measures)
    if setup.kind == "prefetch":
        return Advice("The source is slow to begin a pass. Make its passes longer, or open what it reads only once.")
    if not measures.workers:
        return Advice(
            f"Do the work that precedes an epoch's first batch only once: look at {iter_method_name(measures)}.",
            rate=measures.rate_without(measures.lost_at_boundaries),
        )
    if setup.iterable or setup.torch_mode:
        if setup.persistent:
            return Advice(f"Make the passes longer, or the first batch of {setup.dataset} cheaper.")
        return Advice("Set persistent_workers=True, so that the workers stay.", rate=_rate_without_restarts(measures))
    if setup.kind == "torch":
        otherwise = ""
        if not setup.persistent:
            otherwise = "With torch's loader, persistent_workers=True saves all but refilling."
        return Advice(
            "Use unstall.DataLoader, whose workers stay and load on into the next epoch.",
            rate=_rate_without_boundaries(measures),
            otherwise=otherwise,
        )
    return _advice_for_unstalls_loader(measures)


def _advice_to_make_it_once(measures: Measures) -> Advice:
    setup = measures.setup
    change = f"The loader is made anew for each epoch ({measures.stats.loaders} times). Make it once"
    if not setup.workers:
        return Advice(f"{change}.", rate=_rate_without_restarts(measures))
    if setup.iterable:
        return Advice(f"{change}, with persistent_workers=True.", rate=_rate_without_restarts(measures))
    return Advice(
        f"{change}, as an unstall.DataLoader, whose workers then stay.", rate=_rate_without_boundaries(measures)
    )


def _advice_for_unstalls_loader(measures: Measures) -> Advice:
    """It could keep its workers and load the next epoch ahead, so the advice is about what prevents that."""
    stats = measures.stats
    if measures.setup.persistent is False:
        return Advice(
            "Leave out persistent_workers=False, so that the workers stay.", rate=_rate_without_boundaries(measures)
        )
    reasons = [decision.reason for decision, _ in stats.decisions.most_common() if decision.kind == "workers-started"]
    if reasons and stats.steps.restarts > _MIN_RESTART_SHARE * stats.steps.epochs:
        return Advice(
            f"The workers are restarted: {reasons[0]}. "
            "If they may keep their copy of the dataset, set persistent_workers=True.",
            rate=_rate_without_restarts(measures),
            otherwise="Otherwise steps_per_epoch=N makes epochs longer, and restarts rarer.",
        )
    return Advice(
        "The next epoch is not loaded ahead. For that, use one of torch's samplers, give the loader a generator= of "
        "its own, and keep shared tensors and values out of the dataset.",
        otherwise="Otherwise make each pass over the sampler longer.",
    )
