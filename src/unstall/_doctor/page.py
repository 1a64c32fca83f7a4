"""The report as HTML: a page that needs no other file, or a piece of a notebook."""

import html
from collections.abc import Sequence

from unstall._doctor import charts, text
from unstall._doctor.diagnosis import Diagnosis, group_by_loader, slowest_rank
from unstall._doctor.findings.base import Finding
from unstall._doctor.formatting import printable
from unstall._doctor.measures import Measures

# Every rule is under .unstall, and the colours of text are inherited, so that a notebook keeps its own look.
_STYLE = """
.unstall { font: 14px/1.45 system-ui, sans-serif; max-width: 980px; margin: 0 auto; overflow-wrap: anywhere }
.unstall h1 { font-size: 22px; margin: 18px 0 4px }
.unstall section { border: 1px solid #8884; border-radius: 8px; padding: 14px 18px; margin: 14px 0 }
.unstall h2 { font: 600 15px ui-monospace, monospace; margin: 0 0 6px }
.unstall h3 { font-size: 13px; font-weight: 600; margin: 12px 0 0 }
.unstall p, .unstall ul { margin: 4px 0 }
.unstall small { font-size: 12px; font-weight: 400; opacity: .7 }
.unstall summary { cursor: pointer }
.unstall .meter { height: 8px; border-radius: 4px; background: #2a9d6a55; overflow: hidden; margin: 6px 0 12px }
.unstall .meter div { height: 100%; background: #d9482b }
.unstall .finding { border-left: 3px solid #d9482b; background: #8881; padding: 6px 12px; margin: 8px 0 }
.unstall svg { display: block; width: 100%; height: auto }
.unstall svg text { font-size: 11px; fill: currentColor; opacity: .7 }
.unstall .wait { fill: #d9482b }
.unstall .edge { fill: #8a63d2 }
.unstall .grid { stroke: #8883 }
.unstall .boundary { stroke: currentColor; opacity: .55; stroke-dasharray: 3 3 }
.unstall .memory { fill: none; stroke-width: 2.5; stroke-linecap: round; stroke-linejoin: round }
"""
_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1"><meta name="color-scheme" content="light dark">
"""


def document(diagnoses: Sequence[Diagnosis], script: str) -> str:
    """The whole page that ``unstall doctor --html`` writes for a script."""
    title = f"unstall doctor: {_escape(script)}"
    heading = f"<h1>{title}</h1>"
    note = text.slowest_rank_note(diagnoses) if diagnoses else text.NO_LOADER
    if note:
        heading += f"<p>{note}</p>"
    return f"{_HEAD}<title>{title}</title></head><body>{fragment(diagnoses, heading)}</body></html>\n"


def fragment(diagnoses: Sequence[Diagnosis], heading: str = "") -> str:
    """HTML to put in a page, with its own style. Each loader shows its slowest rank, and has the others folded away."""
    has_ranks = slowest_rank(diagnoses) is not None
    parts = [heading]
    for slowest, *others in group_by_loader(diagnoses):
        parts.append(_section(slowest, show_rank=has_ranks))
        for diagnosis in others:
            label = f"Rank {diagnosis.rank}. {text.summary(diagnosis.measures)}"
            parts.append(f"<details><summary>{label}</summary>{_section(diagnosis, show_rank=True)}</details>")
    body = "".join(parts)
    return f'<style>{_STYLE}</style><div class="unstall">{body}</div>'


def _escape(words: str) -> str:
    return html.escape(printable(words))


def _section(diagnosis: Diagnosis, show_rank: bool) -> str:
    """All that the page says of one loader on one rank."""
    measures = diagnosis.measures
    title = _escape(text.title(measures))
    if show_rank:
        title += f", rank {diagnosis.rank}"
    parts = [
        f"<h2>{title}</h2><p>{text.summary(measures)}</p>",
        f'<div class="meter"><div style="width: {measures.wait_share:.1%}"></div></div>',
    ]
    parts += [_finding(measures, finding) for finding in diagnosis.findings]
    if measures.batches:
        if not diagnosis.findings:
            parts.append(f"<p>{text.no_findings(measures)}</p>")
        parts.append(_charts(measures))
    parts.append(_decisions(measures))
    body = "".join(parts)
    return f"<section>{body}</section>"


def _finding(measures: Measures, finding: Finding) -> str:
    return (
        f'<div class="finding"><b>{finding.kind}</b> <small>{text.time_lost(measures, finding)}</small>'
        f"<p>{_escape(finding.evidence)}</p><p><b>Advice.</b> {_escape(finding.advice)}</p></div>"
    )


def _decisions(measures: Measures) -> str:
    lines = text.decisions(measures) + [f"{label}: {line}" for label, line in text.image_lines(measures)]
    items = "".join(f"<li>{_escape(line)}</li>" for line in lines)
    if not items:
        return ""
    return f"<h3>What the loader decided</h3><ul>{items}</ul>"


def _charts(measures: Measures) -> str:
    """Each chart that has something to show, under its title."""
    stats = measures.stats
    by_title = {
        f"Wait at each step <small>{_wait_legend(measures)}</small>": charts.wait_chart(stats),
        "Loading <small>A gap is time at rest.</small>": charts.loading_chart(stats, _row_label(measures)),
        "Private memory of each worker": charts.memory_chart(stats),
    }
    return "".join(f"<h3>{title}</h3>{chart}" for title, chart in by_title.items() if chart)


def _wait_legend(measures: Measures) -> str:
    shown = len(measures.latest_waits())
    legend = ""
    if shown < measures.batches:
        legend += f"The last {shown:,} steps."
    legend += " Dashed lines start epochs"
    stride = charts.boundary_stride(measures.stats)
    if stride > 1:
        legend += f" (one in {stride})"
    return f"{legend}. Purple is iter() and the end of an epoch."


def _row_label(measures: Measures) -> str:
    if measures.workers:
        return "worker {}"
    if measures.loads_in_background:
        return "thread"
    return "main"
