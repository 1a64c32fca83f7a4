"""What is wrong with a loader, as pure functions of its measures."""

from unstall._doctor.findings import boundaries, data, memory, supply
from unstall._doctor.findings.base import Finding
from unstall._doctor.measures import Measures


def diagnose(measures: Measures) -> list[Finding]:
    """The costliest first: training on the wrong data costs more than any wait."""
    wrong = [data.duplicate_stream(measures), data.short_epoch(measures), data.same_shuffle(measures)]
    slow = [boundaries.epoch_start(measures), *supply.findings(measures)]
    by_cost = sorted(filter(None, slow), key=lambda finding: -finding.seconds_lost)
    return list(filter(None, [*wrong, *by_cost, memory.memory_copy(measures)]))
