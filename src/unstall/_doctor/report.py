"""What is said of one loader."""

import dataclasses
from typing import Any

from unstall._doctor import page, text
from unstall._doctor.case import Case, examine
from unstall._doctor.findings.base import Finding
from unstall._doctor.recording.records import Setup
from unstall._doctor.recording.stats import Stats
from unstall._util.package import public

__all__ = ["Finding", "Report", "report_on"]


@public
class Report:
    """How long training has waited for a loader, and why. Print it, or show it in a notebook.

    It stands as it was when ``report()`` was called.
    """

    def __init__(self, case: Case) -> None:
        self._case = case

    @property
    def wait_share(self) -> float:
        """The share of the time in the loop over this loader that went to waiting for it, from 0 to 1."""
        return self._case.measures.wait_share

    @property
    def findings(self) -> list[Finding]:
        """The costliest first. A healthy loader has none."""
        return list(self._case.findings)

    def to_dict(self) -> dict[str, Any]:
        """Plain data: one entry of ``"loaders"`` in the JSON of ``unstall doctor``."""
        measures = self._case.measures
        setup, stats = measures.setup, measures.stats
        return {
            "made_at": setup.made_at,
            "loader": setup.kind,
            "dataset": setup.dataset,
            "rank": setup.rank,
            "workers": measures.workers,
            "epochs": stats.steps.epochs,
            "steps": measures.batches,
            "steps_per_second": measures.rate,
            "step_seconds": measures.step,
            "wait_seconds": measures.wait,
            "wait_share": measures.wait_share,
            "findings": [dataclasses.asdict(finding) for finding in self._case.findings],
            "decisions": [{**decision._asdict(), "count": count} for decision, count in stats.decisions.items()],
        }

    def __repr__(self) -> str:
        return text.loader(self._case)

    def _repr_html_(self) -> str:
        return page.fragment([self._case])


def report_on(setup: Setup, stats: Stats) -> Report:
    return Report(examine(setup, stats))
