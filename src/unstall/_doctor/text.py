"""The report for a terminal, and the sentences that the page and the trace share with it."""

import textwrap
from collections.abc import Sequence

from unstall._doctor.diagnosis import Diagnosis, group_by_loader, slowest_rank
from unstall._doctor.findings.base import MIN_LOOP_SHARE, Finding, matters
from unstall._doctor.formatting import counted, duration, number, printable, relative_path
from unstall._doctor.measures import EPSILON, Measures

NO_LOADER = "The script iterated over no DataLoader, so there is nothing to report."

_WIDTH = 100
_MAX_DECISIONS = 5
_MAX_OTHER_RANKS = 8
_MIN_UNRECORDED_SECONDS = 3.0  # a step and a traceback take less
_IMAGE_DECISIONS = ("fused", "not-fused", "image-cache")
_NO_CACHED_FILE = "no JPEG or PNG file was loaded with Pillow"
_LOADER_NAMES = {"torch": "DataLoader", "unstall": "unstall.DataLoader", "prefetch": "unstall.prefetch"}


def title(measures: Measures) -> str:
    """Names a loader, as in "DataLoader(Rows, 2 workers) at train.py:3"."""
    setup = measures.setup
    arguments = setup.dataset
    if setup.kind != "prefetch":
        workers = measures.workers or setup.workers
        arguments += f", {counted(workers, 'worker')}"
    name = f"{_LOADER_NAMES[setup.kind]}({arguments})"
    if setup.made_at:
        name += f" at {relative_path(setup.made_at)}"
    return name


def summary(measures: Measures) -> str:
    """One sentence that gives the wait, the steps and the rate."""
    if not measures.batches:
        return "It has given no batch."
    steps = f"{counted(measures.batches, 'step')} in {counted(measures.stats.steps.epochs, 'epoch')}"
    if measures.batches > 1:
        steps += f", {number(measures.rate)} steps/s"
    return f"Waited {measures.wait_share:.0%} of the time ({duration(measures.wait_seconds)}): {steps}."


def no_findings(measures: Measures) -> str:
    """Says that nothing was found. If the share of waiting is high all the same, it says why that is no finding."""
    if measures.setup.kind == "torch" and measures.workers and not measures.stats.tasks.latest:
        return "No findings. Its workers are not torch's own, so what they load was not checked."
    if measures.wait_share > MIN_LOOP_SHARE:
        for_first_batch = measures.stats.steps.first_epoch.total
        if for_first_batch > measures.wait_seconds / 2:
            return f"No findings. Most of the wait was for the very first batch ({duration(for_first_batch)})."
        if not matters(measures, measures.wait_seconds):
            return "No findings. The wait is too small a part of the run to matter."
    return "No findings."


def time_lost(measures: Measures, finding: Finding) -> str:
    """What a finding has cost, as in "2.0 s, 40% of the time". It is empty for one that costs no time."""
    if not finding.seconds_lost:
        return ""
    share = finding.seconds_lost / max(measures.loop_seconds, EPSILON)
    return f"{duration(finding.seconds_lost)}, {share:.0%} of the time"


def decisions(measures: Measures) -> list[str]:
    """One line for each thing that the loader decided, the most frequent first. Those on images have their own."""
    lines = []
    for decision, count in measures.stats.decisions.most_common():
        if decision.kind in _IMAGE_DECISIONS:
            continue
        line = f"{decision.kind}: {decision.reason}"
        if count > 1:
            line += f" ({count} times)"
        lines.append(line)
    return lines


def image_lines(measures: Measures) -> list[tuple[str, str]]:
    """What was fused, what was not and why, and how the image cache did. Each line has a label and a text."""
    fused, not_fused, about_cache = (
        [decision.reason for decision in measures.stats.decisions if decision.kind == kind] for kind in _IMAGE_DECISIONS
    )
    lines = [("Fused", ", ".join(fused))] if fused else []
    lines += [("Not fused", reason) for reason in not_fused]
    decoding = measures.stats.decoding
    if measures.setup.image_cache_bytes and measures.workers and measures.batches:
        use = f"it gave {decoding.cached_files:,} of {counted(decoding.files, 'image')}"
        lines.append(("Image cache", "; ".join([use if decoding.files else _NO_CACHED_FILE, *about_cache])))
    return lines


def slowest_rank_note(diagnoses: Sequence[Diagnosis]) -> str:
    """Names the slowest rank. It is empty unless there are several."""
    slowest = slowest_rank(diagnoses)
    if slowest is None:
        return ""
    return f"The slowest is rank {slowest}: it waits longest for its data."


def unrecorded_time_note(diagnoses: Sequence[Diagnosis], failed_at: float) -> str:
    """Says how long a script ran on after its last recorded call. It is empty if that was not long.

    A wait is recorded when its batch comes, so one that hung is missing from the figures.
    """
    all_steps = [diagnosis.measures.stats.steps for diagnosis in diagnoses]
    last_calls = [steps.last_returned for steps in all_steps if steps.began is not None]
    unrecorded = failed_at - max(last_calls, default=failed_at)
    if unrecorded < _MIN_UNRECORDED_SECONDS:
        return ""
    return _wrap(
        f"The figures leave out the last {duration(unrecorded)} before the script failed or was stopped. "
        "If it was waiting for a batch then, unstall.DataLoader with workers and a timeout= names the sample."
    )


def loader_report(diagnosis: Diagnosis, show_rank: bool = False) -> str:
    """The whole report on one loader: its title, its summary, its findings and its most frequent decisions."""
    measures = diagnosis.measures
    heading = title(measures)
    if show_rank:
        heading += f", rank {diagnosis.rank}"
    lines = [printable(heading), _wrap(summary(measures), prefix="  ")]
    for position, finding in enumerate(diagnosis.findings, 1):
        label = f"  {position}. {finding.kind}"
        if finding.seconds_lost:
            label += f" ({time_lost(measures, finding)})"
        lines.append(label)
        lines.append(_wrap(finding.evidence, prefix="     "))
        lines.append(_wrap(finding.advice, prefix="     -> "))
    if not diagnosis.findings and measures.batches:
        lines.append(_wrap(no_findings(measures), prefix="  "))
    for decision in decisions(measures)[:_MAX_DECISIONS]:
        lines.append(_wrap(decision, prefix="  Decided: "))
    for label, line in image_lines(measures):
        lines.append(_wrap(line, prefix=f"  {label}: "))
    return "\n".join(lines)


def run_report(diagnoses: Sequence[Diagnosis]) -> str:
    """What ``unstall doctor`` prints: the report on every loader of a script."""
    if not diagnoses:
        return f"unstall doctor: {NO_LOADER}"
    groups = group_by_loader(diagnoses)
    rank_note = slowest_rank_note(diagnoses)
    heading = f"unstall doctor: {counted(len(groups), 'loader')}. {rank_note}".rstrip()
    reports = [_report_across_ranks(group, show_rank=bool(rank_note)) for group in groups]
    return "\n\n".join([heading, *reports])


def _report_across_ranks(group: list[Diagnosis], show_rank: bool) -> str:
    """Reports in full on the slowest rank, and on any other that has a new kind of finding. The rest share a line."""
    reports = []
    reported_kinds: set[str] = set()
    others = []
    for diagnosis in group:
        kinds = {finding.kind for finding in diagnosis.findings}
        if diagnosis is group[0] or kinds - reported_kinds:
            reports.append(loader_report(diagnosis, show_rank))
            reported_kinds |= kinds
        else:
            others.append(f"rank {diagnosis.rank} waited {diagnosis.measures.wait_share:.0%}")
    report = "\n\n".join(reports)
    if not others:
        return report
    listed = ", ".join(others[:_MAX_OTHER_RANKS])
    if len(others) > _MAX_OTHER_RANKS:
        listed += f", and {len(others) - _MAX_OTHER_RANKS} more"
    return report + "\n" + _wrap(f"{listed}.", prefix="  Others: ")


def _wrap(paragraph: str, prefix: str = "") -> str:
    """Breaks a paragraph into printable lines. The first begins with `prefix`, and the rest are indented as far."""
    wrapper = textwrap.TextWrapper(
        width=_WIDTH,
        initial_indent=prefix,
        subsequent_indent=" " * len(prefix),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return wrapper.fill(printable(paragraph))
