"""Writes the report of a run: to the terminal, and to the files that were asked for."""

import contextlib
import json
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from unstall._doctor import page, text
from unstall._doctor.command.chrome_trace import chrome_trace
from unstall._doctor.command.spool import LoaderRecord
from unstall._doctor.diagnosis import Diagnosis, diagnose, group_by_loader, slowest_rank
from unstall._doctor.formatting import printable
from unstall._doctor.report import Report

JSON_VERSION = 1


def diagnose_all(records: Sequence[LoaderRecord]) -> list[Diagnosis]:
    """Diagnoses each loader. The results are in the order of the loaders' first use."""
    by_first_use = sorted(records, key=lambda record: record.stats.steps.began or math.inf)
    return [diagnose(record.setup, record.stats) for record in by_first_use]


def as_json(diagnoses: Sequence[Diagnosis]) -> str:
    """The text of the doctor's JSON, which is a released format."""
    loaders = [Report(diagnosis).to_dict() for group in group_by_loader(diagnoses) for diagnosis in group]
    return json.dumps({"version": JSON_VERSION, "slowest_rank": slowest_rank(diagnoses), "loaders": loaders}, indent=2)


def write(diagnoses: Sequence[Diagnosis], script: str, files: dict[str, Path]) -> bool:
    """Prints the report, and writes it to `files`, whose keys are the formats.

    Returns whether all were written. One that fails holds up no other.
    """
    renderers: dict[str, Callable[[], str]] = {
        "json": lambda: as_json(diagnoses) + "\n",
        "html": lambda: page.document(diagnoses, script),
        "trace": lambda: json.dumps(chrome_trace(diagnoses)),
    }
    print_to_stderr(f"\n{text.run_report(diagnoses)}")
    wrote_all = True
    for name, path in files.items():
        try:
            path.write_text(renderers[name](), encoding="utf-8")
            print_to_stderr(printable(f"Wrote {path}"))
        except OSError as error:
            print_to_stderr(printable(f"unstall doctor: cannot write {path}: {error.strerror}"))
            wrote_all = False
    return wrote_all


def print_to_stderr(message: str) -> None:
    """Prints on the real standard error, after what the script printed.

    The script may have replaced or closed either of its outputs, so errors are ignored.
    """
    with contextlib.suppress(Exception):
        sys.stdout.flush()
    if sys.__stderr__ is not None:
        with contextlib.suppress(OSError, ValueError):
            print(message, file=sys.__stderr__, flush=True)
