"""One loader's record with its diagnosis, and how those of several ranks compare."""

from collections.abc import Sequence
from typing import NamedTuple

from unstall._doctor.findings import diagnose
from unstall._doctor.findings.base import Finding
from unstall._doctor.measures import Measures
from unstall._doctor.recording.records import Setup
from unstall._doctor.recording.stats import Stats


class Case(NamedTuple):
    measures: Measures
    findings: list[Finding]


def examine(setup: Setup, stats: Stats) -> Case:
    measures = Measures(setup, stats)
    return Case(measures, diagnose(measures))


def _steady_wait(case: Case) -> float:
    return case.measures.wait - case.measures.first_start


def slowest_rank(cases: Sequence[Case]) -> int | None:
    """The rank that waits longest for data, since the others then wait for it. None if there is only one."""
    waits: dict[int, float] = {}
    for case in cases:
        rank = case.measures.setup.rank
        waits[rank] = waits.get(rank, 0.0) + _steady_wait(case)
    return max(sorted(waits), key=waits.__getitem__) if len(waits) > 1 else None


def across_ranks(cases: Sequence[Case]) -> list[list[Case]]:
    """Each loader's cases: the loaders in the order of their first use, and the slowest rank first."""
    groups: dict[tuple[object, ...], list[Case]] = {}
    seen: list[tuple[object, ...]] = []
    for case in cases:
        setup = case.measures.setup
        name = setup.made_at, setup.dataset
        groups.setdefault((*name, seen.count((*name, setup.rank))), []).append(case)  # a line may make several
        seen.append((*name, setup.rank))
    return [sorted(group, key=_steady_wait, reverse=True) for group in groups.values()]
