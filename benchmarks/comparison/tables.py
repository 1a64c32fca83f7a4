"""Results as Markdown."""

import statistics

from . import results
from .results import FIGURES, LIMIT


def number(value):
    """Three digits, or as many as it has before the point."""
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}" if abs(value) >= 0.01 else f"{value:.3f}"


def _median(values):
    return number(statistics.median(values)) if values else ""


def _with_spread(values):
    return f"{_median(values)} ({number(min(values))} to {number(max(values))})" if len(values) > 1 else _median(values)


def _table(heads, rows):
    return "\n".join("| " + " | ".join(row) + " |" for row in (heads, ["---"] * len(heads), *rows))


def summary(records):
    rows = []
    for record in records.values():
        values, peer = results.headlines(record), results.best_peer(record)
        rows.append(
            [
                record["title"],
                FIGURES[record["figures"][0]].label,
                "failed" if "unstall" in record["failed"] else _with_spread(values.get("unstall", [])),
                _median(values.get("torch")),
                f"{_median(values[peer])} ({peer})" if peer else "",
                number(results.advantage(record, peer)),
                number(results.limit(record)),
            ]
        )
    return _table(["Scenario", "Figure", "unstall", "torch", "Best peer", "Times better than it", "Limit"], rows)


def details(record):
    figures, parts = record["figures"], []
    rows = [[name, *(_with_spread(own.get(key, [])) for key in figures)] for name, own in record["rounds"].items()]
    if rows:
        if record["computed_limit"]:
            rows.append([f"{LIMIT}, computed", number(record["computed_limit"]), *[""] * (len(figures) - 1)])
        parts.append(_table(["Loader", *(FIGURES[key].label for key in figures)], rows))
    by_reason = {}
    for name, reason in record["left_out"].items():
        by_reason.setdefault(reason, []).append(name)
    notes = [f"- Left out: {'; '.join(names)} ({reason})." for reason, names in by_reason.items()]
    for name, reason in record["failed"].items():
        notes.append(f"- **Failed**: {name}: `{' '.join(reason.replace('`', ' ').split())}`")
    return "\n\n".join(filter(None, [*parts, "\n".join(notes)]))


def _hardware(machine):
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return f"{machine['cores']} cores of {machine['cpu']}, {machine['memory_gb']} GB, {machine['system']}; {versions}"


def page(records):
    machines = {}
    for name, record in records.items():
        machines.setdefault(_hardware(record["machine"]), []).append(f"`{name}`")
    parts = [summary(records), "Each figure is the median of the rounds, with the lowest and the highest in brackets."]
    for hardware, names in machines.items():
        parts.append(f"{', '.join(names) + ' were measured' if len(machines) > 1 else 'Measured'} on {hardware}.")
    for name, record in records.items():
        count = max(map(len, results.headlines(record).values()), default=0)
        duration = "" if record["duration"] == 1 else f", at `--duration {record['duration']:g}`"
        parts += [f"### {record['title']}", f"`{name}`: {record['about']}. Rounds: {count}{duration}.", details(record)]
    return "\n\n".join(parts) + "\n"
