"""The report for a terminal, and the sentences that the page shares with it."""

import textwrap
from collections.abc import Sequence

from unstall._doctor.case import Case, across_ranks, slowest_rank
from unstall._doctor.findings.base import LEAST_SHARE, Finding, matters
from unstall._doctor.words import counted, duration, number, place, printable

NO_LOADER = "The script iterated over no DataLoader, so there is nothing to report."
_WIDTH = 100
_MOST_DECISIONS = 5
_MOST_RANKS = 8
_LEAST_SILENCE = 3.0  # seconds: a step and a traceback take less
_NAMES = {"torch": "DataLoader", "unstall": "unstall.DataLoader", "prefetch": "unstall.prefetch"}


def title(case: Case) -> str:
    setup = case.measures.setup
    workers = "" if setup.kind == "prefetch" else f", {counted(case.measures.workers or setup.workers, 'worker')}"
    where = f" at {place(setup.made_at)}" if setup.made_at else ""
    return f"{_NAMES[setup.kind]}({setup.dataset}{workers}){where}"


def summary(case: Case) -> str:
    measures = case.measures
    if not measures.batches:
        return "It has given no batch."
    steps = f"{counted(measures.batches, 'step')} in {counted(measures.stats.steps.epochs, 'epoch')}"
    rate = f", {number(measures.rate)} steps/s" if measures.batches > 1 else ""
    return f"Waited {measures.wait_share:.0%} of the time ({duration(measures.wait)}): {steps}{rate}."


def all_clear(case: Case) -> str:
    measures = case.measures
    start = measures.stats.steps.first.total
    if measures.wait_share <= LEAST_SHARE:
        return "No findings."
    if start > measures.wait / 2:
        return f"No findings. Most of the wait was for the very first batch ({duration(start)})."
    return "No findings." + " The wait is too small a part of the run to matter." * (
        not matters(measures, measures.wait)
    )


def cost(case: Case, finding: Finding) -> str:
    share = finding.seconds_lost / max(case.measures.loop, 1e-9)
    return f"{duration(finding.seconds_lost)}, {share:.0%} of the time" if finding.seconds_lost else ""


def decisions(case: Case) -> list[str]:
    return [
        f"{kind}: {reason}" + f" ({count} times)" * (count > 1)
        for (kind, reason), count in case.measures.stats.decisions.most_common()
    ]


def ranks(cases: Sequence[Case]) -> str:
    slowest = slowest_rank(cases)
    return "" if slowest is None else f"The slowest is rank {slowest}: it waits longest for its data."


def unrecorded(cases: Sequence[Case], ended: float) -> str:
    """For a script that failed at `ended`. A wait is recorded when its batch comes, so one that hung is not."""
    used = [steps for case in cases if (steps := case.measures.stats.steps).began is not None]
    silence = ended - max((steps.until for steps in used), default=ended)
    if silence < _LEAST_SILENCE:
        return ""
    return _wrap(
        f"The figures leave out the last {duration(silence)} before the script failed or was stopped. "
        "If it was waiting for a batch then, unstall.DataLoader with workers and a timeout= names the sample.",
        "",
    )


def loader(case: Case, rank: str = "") -> str:
    lines = [printable(title(case) + rank), _wrap(summary(case), "  ")]
    for place_in_list, finding in enumerate(case.findings, 1):
        lost = cost(case, finding)
        lines.append(f"  {place_in_list}. {finding.kind}" + (f" ({lost})" if lost else ""))
        lines += [_wrap(finding.evidence, "     "), _wrap(finding.advice, "     -> ")]
    if not case.findings and case.measures.batches:
        lines.append(_wrap(all_clear(case), "  "))
    lines += [_wrap(decision, "  Decided: ") for decision in decisions(case)[:_MOST_DECISIONS]]
    return "\n".join(lines)


def run(cases: Sequence[Case]) -> str:
    """Of each loader, the slowest rank in full, and any other that has something to add."""
    if not cases:
        return f"unstall doctor: {NO_LOADER}"
    groups, verdict = across_ranks(cases), ranks(cases)
    parts = [f"unstall doctor: {counted(len(groups), 'loader')}. {verdict}".rstrip()]
    for group in groups:
        told: set[str] = set()
        rest = []
        for case in group:
            kinds, rank = {finding.kind for finding in case.findings}, case.measures.setup.rank
            if case is group[0] or not kinds <= told:
                parts.append(loader(case, f", rank {rank}" if verdict else ""))
                told |= kinds
            else:
                rest.append(f"rank {rank} waited {case.measures.wait_share:.0%}")
        if rest:
            more = f", and {len(rest) - _MOST_RANKS} more" * (len(rest) > _MOST_RANKS)
            parts[-1] += "\n" + _wrap(", ".join(rest[:_MOST_RANKS]) + more + ".", "  Others: ")
    return "\n\n".join(parts)


def _wrap(words: str, lead: str) -> str:
    wrapper = textwrap.TextWrapper(_WIDTH, lead, " " * len(lead), break_long_words=False, break_on_hyphens=False)
    return wrapper.fill(printable(words))
