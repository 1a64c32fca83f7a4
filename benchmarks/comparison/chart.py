"""One panel for each scenario whose headline is a rate: unstall, torch, and the best of the other peers."""

import math
import statistics

from matplotlib.figure import Figure

from . import results
from .tables import number

COLUMNS = 3
OURS, THEIRS, INK, FAINT = "#1769d2", "#b4bac2", "#1f2328", "#59636e"


def draw(records, path):
    shown = [record for record in records.values() if record["figures"][0] == "rate" and record["rounds"]]
    if not shown:
        return
    rows = math.ceil(len(shown) / COLUMNS)
    figure = Figure(figsize=(9, 0.6 + 1.0 * rows), layout="constrained")
    figure.get_layout_engine().set(hspace=0.14, wspace=0.04, h_pad=0.06, w_pad=0.08)
    for place, record in enumerate(shown, 1):
        _panel(figure.add_subplot(rows, COLUMNS, place), record)
    figure.suptitle("Batches a second: unstall, torch and the best other loader", weight="bold", color=INK)
    cores = " or ".join(sorted({str(record["machine"]["cores"]) for record in shown}))
    note = f"Medians on {cores} cores, each panel to its own scale. Thin lines span the rounds; dashes mark the limit."
    figure.supxlabel(note, size=8, color=FAINT)
    figure.savefig(path, dpi=130, facecolor="white", pil_kwargs={"optimize": True})


def _panel(axes, record):
    values = results.headlines(record)
    others = {name: figures for name, figures in record["rounds"].items() if name != "torch"}
    wanted = ["unstall", "torch", results.best_peer(record | {"rounds": others}), *results.REWRITTEN]
    names, limit = [name for name in wanted if name in values], results.limit(record)
    widest = max([limit or 0, *(max(values[name]) for name in names)])
    for row, name in enumerate(names):
        median, ours = statistics.median(values[name]), name == "unstall"
        axes.barh(row, median, height=0.72, color=OURS if ours else THEIRS)
        axes.plot([min(values[name]), max(values[name])], [row, row], color=INK, linewidth=0.7)
        style = {"weight": "bold", "color": OURS} if ours else {"color": INK}
        ground = {"color": "white", "pad": 0.5}  # over the limit's line
        axes.text(max(values[name]) + 0.04 * widest, row, number(median), va="center", size=9, bbox=ground, **style)
    if limit:
        axes.axvline(limit, color=FAINT, linestyle="--", linewidth=0.8)
    axes.set_title(record["title"], loc="left", size=9.5, weight="bold", color=INK, pad=3)
    axes.set_yticks(range(len(names)), names, size=8.5, color=INK)
    axes.set(xlim=(0, 1.4 * widest), ylim=(max(3, len(names)) - 0.5, -0.5), xticks=[], frame_on=False)
    axes.tick_params(length=0)
