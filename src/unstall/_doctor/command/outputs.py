"""Writes the report of a run: to the terminal, and to the files that were asked for."""

import contextlib
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from unstall._doctor import page, text
from unstall._doctor.case import Case, across_ranks, examine, slowest_rank
from unstall._doctor.command.spool import Record
from unstall._doctor.command.trace import chrome_trace
from unstall._doctor.report import Report
from unstall._doctor.words import printable

JSON_VERSION = 1


def cases_of(records: Sequence[Record]) -> list[Case]:
    """In the order of their first use."""
    used = sorted(records, key=lambda record: record.stats.steps.began or float("inf"))
    return [examine(setup, stats) for setup, stats in used]


def as_json(cases: Sequence[Case]) -> str:
    loaders = [Report(case).to_dict() for group in across_ranks(cases) for case in group]
    return json.dumps({"version": JSON_VERSION, "slowest_rank": slowest_rank(cases), "loaders": loaders}, indent=2)


def write(cases: Sequence[Case], script: str, files: dict[str, Path]) -> bool:
    """`files` are by format. Returns whether all were written; one that fails holds up no other."""
    formats: dict[str, Callable[[], str]] = {
        "json": lambda: as_json(cases) + "\n",
        "html": lambda: page.document(cases, script),
        "trace": lambda: json.dumps(chrome_trace(cases)),
    }
    say(f"\n{text.run(cases)}")
    succeeded = True
    for kind, path in files.items():
        try:
            path.write_text(formats[kind](), encoding="utf-8")
            say(printable(f"Wrote {path}"))
        except OSError as error:
            say(printable(f"unstall doctor: cannot write {path}: {error.strerror}"))
            succeeded = False
    return succeeded


def say(message: str) -> None:
    """On the real standard error, after what the script printed. The script may have replaced or closed either."""
    with contextlib.suppress(Exception):
        sys.stdout.flush()
    if sys.__stderr__ is not None:
        with contextlib.suppress(OSError, ValueError):
            print(message, file=sys.__stderr__, flush=True)
