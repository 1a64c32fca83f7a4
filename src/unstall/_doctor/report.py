"""The public report on one loader, and its entry in the doctor's JSON."""

import dataclasses
from typing import Any

from unstall._doctor import page, text
from unstall._doctor.diagnosis import Diagnosis
from unstall._doctor.findings.base import Finding
from unstall._util.package import public

__all__ = ["Finding", "Report"]


@public
class Report:
    """How long training has waited for a loader, and why. Print it, or show it in a notebook.

    It stands as it was when ``report()`` was called.
    """

    def __init__(self, case: Diagnosis) -> None:
        self._diagnosis = case

    @property
    def wait_share(self) -> float:
        """The share of the time in the loop over this loader that went to waiting for it, from 0 to 1."""
        return self._diagnosis.measures.wait_share

    @property
    def findings(self) -> list[Finding]:
        """What is wrong with the loader, the costliest first. A healthy loader has none."""
        return list(self._diagnosis.findings)

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data: one entry of ``"loaders"`` in the JSON of ``unstall doctor``."""
        measures = self._diagnosis.measures
        setup = measures.setup
        stats = measures.stats
        return {
            "made_at": setup.made_at,
            "loader": setup.kind,
            "dataset": setup.dataset,
            "rank": setup.rank,
            "workers": measures.workers,
            "epochs": stats.steps.epochs,
            "steps": measures.batches,
            "steps_per_second": measures.rate,
            "step_seconds": measures.step_seconds,
            "wait_seconds": measures.wait_seconds,
            "wait_share": measures.wait_share,
            "findings": [dataclasses.asdict(finding) for finding in self._diagnosis.findings],
            "decisions": [{**decision._asdict(), "count": count} for decision, count in stats.decisions.items()],
        }

    def __repr__(self) -> str:
        return text.loader_report(self._diagnosis)

    def _repr_html_(self) -> str:
        return page.fragment([self._diagnosis])
