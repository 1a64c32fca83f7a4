"""What is wrong with a loader, as pure functions of its measures."""

import typing

from unstall._doctor.findings import boundaries, memory, supply
from unstall._doctor.findings.base import Finding
from unstall._doctor.measures import Measures
from unstall._doctor.recording.records import FaultKind


def all_findings(measures: Measures) -> list[Finding]:
    """The findings in the order of the report: wrong data, then the waits by what they cost, and last memory.

    Training on the wrong data costs more than any wait.
    """
    faults = [measures.stats.faults.get(kind) for kind in typing.get_args(FaultKind)]
    wrong_data = [Finding(fault.kind, fault.evidence, fault.advice) for fault in faults if fault is not None]
    waits = _present(
        [
            boundaries.epoch_start(measures),
            supply.stragglers(measures),
            supply.slow_sampler(measures),
            supply.slow_handover(measures),
            *supply.slow_loading(measures),
        ]
    )
    waits.sort(key=lambda finding: finding.seconds_lost, reverse=True)
    return _present([*wrong_data, *waits, memory.memory_copy(measures)])


def _present(findings: list[Finding | None]) -> list[Finding]:
    return [finding for finding in findings if finding is not None]
