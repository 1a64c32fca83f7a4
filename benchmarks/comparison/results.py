"""The JSON: for each scenario, every round's figures and the machine that gave them."""

import datetime
import importlib.metadata
import json
import os
import platform
import re
import statistics
from pathlib import Path
from typing import NamedTuple

import psutil

VERSION = 1
LIMIT = "limit"
DALI, TURBOLOADER = REWRITTEN = "DALI, rewritten", "TurboLoader, rewritten"  # no peers: they do not run the Dataset
PACKAGES = re.compile(
    r"unstall|torch|torchvision|torchdata|spdl|grain|nvidia-dali-cuda\d+|turboloader|timm|numpy|pillow"
)


class Figure(NamedTuple):
    label: str
    more_is_better: bool = False


FIGURES = {
    "rate": Figure("batches/s", True),
    "evenness": Figure("mean step / 95th percentile", True),
    "right": Figure("% of steps with the right batch", True),
    "cpu": Figure("main process's CPU ms a batch"),
    "first": Figure("ms to the first batch"),
    "second": Figure("ms between epochs"),
    "epoch": Figure("ms for the first epoch"),
    "memory": Figure("MB added"),
}


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    names = {(package.name or "").lower().replace("_", "-") for package in importlib.metadata.distributions()}
    versions = {name: importlib.metadata.version(name) for name in sorted(filter(PACKAGES.fullmatch, names))}
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gb": round(psutil.virtual_memory().total / 2**30),
        "system": f"{platform.system()} {platform.release()}",
        "versions": {"Python": platform.python_version(), **versions},
    }


def new_record(scenario, duration):
    return {
        "title": scenario.title,
        "about": scenario.about,
        "date": datetime.date.today().isoformat(),
        "machine": machine(),
        "load_before": os.getloadavg()[0],
        "duration": duration,
        "figures": list(scenario.figures),
        "computed_limit": scenario.limit,
        "rounds": {},  # by contender, then by figure
        "left_out": dict(scenario.left_out),
        "failed": {},
    }


def load(path):
    stored = json.loads(path.read_text(encoding="utf-8"))
    if not isinstance(stored, dict) or stored.get("version") != VERSION or "scenarios" not in stored:
        raise ValueError(f"it is not in version {VERSION} of this format")
    return stored["scenarios"]


def save(path, records):
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps({"version": VERSION, "scenarios": records}, indent=1) + "\n", encoding="utf-8")
    partial.replace(path)


def headlines(record):
    """Each contender's rounds, in the scenario's first figure."""
    return {name: figures[record["figures"][0]] for name, figures in record["rounds"].items()}


def limit(record):
    measured = headlines(record).get(LIMIT)
    return statistics.median(measured) if measured else record["computed_limit"]


def best_peer(record):
    medians = {name: statistics.median(values) for name, values in headlines(record).items()}
    peers = [name for name in medians if name not in ("unstall", LIMIT, *REWRITTEN)]
    return (max if FIGURES[record["figures"][0]].more_is_better else min)(peers, key=medians.get, default=None)


def advantage(record, other):
    """How many times better unstall's median is. None if either has none."""
    values = headlines(record)
    if "unstall" not in values or other not in values:
        return None
    ours, theirs = statistics.median(values["unstall"]), statistics.median(values[other])
    above, below = (ours, theirs) if FIGURES[record["figures"][0]].more_is_better else (theirs, ours)
    return above / below if below else None
