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
