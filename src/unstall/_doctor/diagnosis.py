"""One loader's measures together with its findings, and how those of several ranks compare."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from unstall._doctor.findings import all_findings
from unstall._doctor.findings.base import Finding
from unstall._doctor.measures import Measures
from unstall._doctor.recording.records import Setup
from unstall._doctor.recording.stats import Stats


class Diagnosis(NamedTuple):
    """All that is known of one loader on one rank. Every form of the report is written from it."""

    measures: Measures
    findings: list[Finding]

    @property
    def rank(self) -> int:
        return self.measures.setup.rank


def diagnose(setup: Setup, stats: Stats) -> Diagnosis:
    """Measures a loader, and finds what is wrong with it. The result keeps `stats`, which must not change any more."""
    measures = Measures(setup, stats)
    return Diagnosis(measures, all_findings(measures))


def slowest_rank(diagnoses: Sequence[Diagnosis]) -> int | None:
    """The rank that waits longest for data, and so holds up the others. None unless there are several."""
    waits: defaultdict[int, float] = defaultdict(float)
    for diagnosis in diagnoses:
        waits[diagnosis.rank] += _steady_wait(diagnosis)
    if len(waits) < 2:
        return None
    return max(sorted(waits), key=waits.__getitem__)  # the lowest of those that tie


def group_by_loader(diagnoses: Sequence[Diagnosis]) -> list[list[Diagnosis]]:
    """Puts together the diagnoses of the same loader on different ranks.

    The loaders stay in the order given, and within each group the slowest rank comes first.
    """
    groups: defaultdict[tuple[object, ...], list[Diagnosis]] = defaultdict(list)
    seen: Counter[tuple[object, ...]] = Counter()
    for diagnosis in diagnoses:
        setup = diagnosis.measures.setup
        name = (setup.made_at, setup.dataset)
        # A line may make several loaders. Each rank's first ones belong together, then its second ones, and so on.
        ordinal = seen[name, setup.rank]
        seen[name, setup.rank] += 1
        groups[name, ordinal].append(diagnosis)
    return [sorted(group, key=_steady_wait, reverse=True) for group in groups.values()]


def _steady_wait(diagnosis: Diagnosis) -> float:
    return diagnosis.measures.wait_seconds - diagnosis.measures.first_start_seconds
