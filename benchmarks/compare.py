"""unstall beside torch, torchdata, SPDL, Grain, DALI and TurboLoader. Run it on Linux, with nothing else busy.

    pip install -e '.[bench]'
    python benchmarks/compare.py                        every scenario
    python benchmarks/compare.py jpeg tiny --rounds 9   these, in place of their earlier results
    python benchmarks/compare.py --redraw               only the tables and the chart, from the JSON

It writes compare.json, compare.md and compare.png. Peers that are not installed are named and left out.
The exit status is 1 if a contender crashed or hung; the other results are kept.
Beside it, memory.py measures large datasets of Python objects, cache.py the cache, and gpu.py the copy to a GPU.
"""

import argparse
import importlib.util
import sys
import tempfile
import warnings
from pathlib import Path


def positive(kind):
    def number(text):
        if not 0 < (value := kind(text)) < float("inf"):
            raise argparse.ArgumentTypeError(f"{text} is not a positive number")
        return value

    return number


def make_parser(scenarios):
    listing = "\n".join(f"  {name:<16}{scenario.about}" for name, scenario in scenarios.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"scenarios:\n{listing}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="SCENARIO")
    add("--rounds", type=positive(int), metavar="N", help="default: 3, and 1 for spawn")
    add("--duration", type=positive(float), default=1.0, metavar="FACTOR", help="multiplies each timed stretch")
    add("--timeout", type=positive(float), default=90.0, metavar="SECONDS", help="for one contender in one round")
    add("--out", type=Path, default=Path(__file__).with_name("results"), metavar="FOLDER", help="default: %(default)s")
    add("--redraw", action="store_true", help="measure nothing")
    return parser


def main():
    # Imported here since spawned workers import this file, and should not pay for what they do not use.
    from comparison import results, rounds, tables
    from comparison.scenarios import SCENARIOS

    parser = make_parser(SCENARIOS)
    options = parser.parse_args()
    if unknown := set(options.names) - set(SCENARIOS):
        parser.error(f"no such scenario: {', '.join(sorted(unknown))}")
    if options.redraw and options.names:
        parser.error("--redraw takes no scenarios")
    if sys.platform != "linux" and not options.redraw:
        parser.error("measuring needs Linux")
    path = options.out / "compare.json"
    try:
        records = results.load(path) if options.redraw or path.exists() else {}
        options.out.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(f"cannot use {path}: {error}")

    warnings.filterwarnings("ignore", "This DataLoader will create")
    names = [] if options.redraw else [name for name in SCENARIOS if name in (options.names or SCENARIOS)]
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            print(f"{name}: {SCENARIOS[name].about}", flush=True)
            for record in rounds.run(SCENARIOS[name], Path(scratch), options.rounds, options.duration, options.timeout):
                merged = records | {name: record}
                records = {key: merged[key] for key in [*SCENARIOS, *merged] if key in merged}
                results.save(path, records)
            print(tables.details(records[name]), end="\n\n", flush=True)

    path.with_suffix(".md").write_text(tables.page(records), encoding="utf-8")
    print(tables.summary(records))
    if importlib.util.find_spec("matplotlib"):
        from comparison import chart

        chart.draw(records, path.with_suffix(".png"))
    else:
        print("No chart: matplotlib is not installed.")
    print(f"Written to {options.out}")
    return int(any(records[name]["failed"] for name in names))


if __name__ == "__main__":
    sys.exit(main())
