"""The report as HTML: a page that needs no other file, or a piece of a notebook."""

import html
from collections.abc import Sequence

from unstall._doctor import text
from unstall._doctor.case import Case, across_ranks
from unstall._doctor.charts import Charts
from unstall._doctor.findings.base import Finding
from unstall._doctor.words import printable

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


def document(cases: Sequence[Case], script: str) -> str:
    name = f"unstall doctor: {_escape(script)}"
    verdict = text.ranks(cases) if cases else text.NO_LOADER
    heading = f"<h1>{name}</h1>" + (f"<p>{verdict}</p>" if verdict else "")
    return f"{_HEAD}<title>{name}</title></head><body>{fragment(cases, heading)}</body></html>\n"


def fragment(cases: Sequence[Case], heading: str = "") -> str:
    has_ranks, parts = bool(text.ranks(cases)), []
    for first, *others in across_ranks(cases):
        parts.append(f"<section>{_loader(first, has_ranks)}</section>")
        for case in others:
            label = f"Rank {case.measures.setup.rank}. {text.summary(case)}"
            parts.append(f"<details><summary>{label}</summary><section>{_loader(case, True)}</section></details>")
    return f'<style>{_STYLE}</style><div class="unstall">{heading}{"".join(parts)}</div>'


def _escape(words: str) -> str:
    return html.escape(printable(words))


def _loader(case: Case, has_ranks: bool) -> str:
    measures = case.measures
    rank = f", rank {measures.setup.rank}" if has_ranks else ""
    parts = [
        f"<h2>{_escape(text.title(case))}{rank}</h2><p>{text.summary(case)}</p>",
        f'<div class="meter"><div style="width: {measures.wait_share:.1%}"></div></div>',
        *(_finding(case, finding) for finding in case.findings),
    ]
    if measures.batches:
        parts += [f"<p>{text.all_clear(case)}</p>" * (not case.findings), _charts(case)]
    if decisions := text.decisions(case):
        parts += ["<h3>What the loader decided</h3><ul>", *(f"<li>{_escape(one)}</li>" for one in decisions), "</ul>"]
    return "".join(parts)


def _finding(case: Case, finding: Finding) -> str:
    return (
        f'<div class="finding"><b>{finding.kind}</b> <small>{text.cost(case, finding)}</small>'
        f"<p>{_escape(finding.evidence)}</p><p><b>Advice.</b> {_escape(finding.advice)}</p></div>"
    )


def _charts(case: Case) -> str:
    measures = case.measures
    charts, shown = Charts(measures.stats), len(measures.latest_waits())
    stride = charts.boundary_stride()
    notes = [
        f"The last {shown:,} steps." * (shown < measures.batches),
        "Dashed lines start epochs" + f" (one in {stride})" * (stride > 1) + ".",
        "Purple is iter() and the end of an epoch.",
    ]
    lane = "worker {}" if measures.workers else "thread" if measures.overlaps else "trainer"
    titled = [
        (f"Wait at each step <small>{' '.join(notes)}</small>", charts.waits()),
        ("Loading <small>A gap is time at rest.</small>", charts.lanes(lane)),
        ("Private memory of each worker", charts.memory()),
    ]
    return "".join(f"<h3>{title}</h3>{chart}" for title, chart in titled if chart)
