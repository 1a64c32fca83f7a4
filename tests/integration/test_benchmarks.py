import json
import sys

import pytest

import paths

BENCHMARKS = paths.ROOT / "benchmarks"
PROGRAM = """
    import os, signal, sys, time
    sys.path.insert(0, sys.argv[1])
    import compare
    from comparison.contenders import Contender
    from comparison.scenarios import SCENARIOS

    def status(*arguments):
        sys.argv[1:] = ["--out", "out", "--duration", "0.01", *arguments]
        return compare.main()

    assert status("no-workers", "--rounds", "2") == 0
    SCENARIOS["scale-batch"].left_out.update(dict.fromkeys(SCENARIOS["scale-batch"].contenders, "not needed"))
    SCENARIOS["scale-batch"].extra.update(
        absent=Contender(None, ("no_such_loader",)),
        raises=Contender(lambda *_: 1 / 0),
        dies=Contender(lambda *_: os.kill(os.getpid(), signal.SIGKILL)),
        hangs=Contender(lambda *_: time.sleep(600)),
        works=Contender(lambda *_: range(3)),
    )
    assert status("scale-batch", "--rounds", "2", "--timeout", "3") == 1
    os.remove("out/compare.md")
    assert status("--redraw") == 0
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_the_comparison_merges_runs_and_outlives_its_contenders(run, tmp_path):
    done = run(PROGRAM, BENCHMARKS)
    assert done.returncode == 0, done.stderr

    first, second = json.loads((tmp_path / "out/compare.json").read_text())["scenarios"].values()
    assert first["machine"]["versions"]["torch"]
    assert [rate > 0 for name in ("unstall", "torch") for rate in first["rounds"][name]["rate"]] == [True] * 4
    assert list(second["rounds"]) == ["works"]
    assert len(second["rounds"]["works"]["memory"]) == 2
    assert second["failed"] == {
        "raises": "ZeroDivisionError: division by zero",
        "dies": "ended with status -9.",
        "hangs": "no result in 3 s",
    }

    page = (tmp_path / "out/compare.md").read_text()
    assert "| num_workers=0 | batches/s |" in page
    assert "no_such_loader is not installed" in page
    assert (tmp_path / "out/compare.png").exists() != ("matplotlib is not installed" in done.stdout)


LIBRARIES_PROGRAM = """
    import sys
    sys.path.insert(0, sys.argv[1])
    import libraries

    def status(*arguments):
        sys.argv[1:] = ["--out", "out", "--rounds", "1", "--scale", "0.1", *arguments]
        return libraries.main()

    libraries.TOLERANCE = 1000
    assert status("last_file_kept") == 0
    libraries.ROWS["raises"] = lambda _folder: 1 / 0
    assert status("raises") == 1
    assert status("--fixed-costs", "trivial_1_worker") == 0

    figures = {"rate": [10], "cpu": [1], "memory": [10], "read": [0.1]}
    libraries.TOLERANCE = 0.1
    for changes, is_worse in [({"memory": [60], "read": [1]}, False), ({"rate": [8]}, True), ({"cpu": [1.2]}, True)]:
        record = {"rounds": {"torch": figures, "unstall": figures | changes}}
        assert libraries.print_row("made up", record) == is_worse
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_the_table_of_libraries_counts_what_ended_workers_read(run, tmp_path):
    done = run(LIBRARIES_PROGRAM, BENCHMARKS)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| last_file_kept |" in done.stdout
    assert "| trivial_1_worker | ms to the first batch |" in done.stdout

    rows = json.loads((tmp_path / "out/libraries.json").read_text())["scenarios"]
    assert rows["raises"]["failed"] == "ZeroDivisionError: division by zero"
    for figures in rows["last_file_kept"]["rounds"].values():
        assert figures["read"][0] > 3 * 288 * 0.006  # epochs, samples, and the MB that each takes at least
        assert all(figures[name][0] > 0 for name in ("rate", "cpu"))
        assert len(figures["memory"]) == 1
