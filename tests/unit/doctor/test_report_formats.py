import html.parser
import itertools
import json

from unstall._doctor import page, text
from unstall._doctor.command import outputs
from unstall._doctor.command.chrome_trace import chrome_trace
from unstall._doctor.command.spool import LoaderRecord
from unstall._doctor.recording.records import DataFault, Decision
from unstall._inspect.python_objects import PythonObjects

import paths
from pretend import Run

MARKUP = '<script>alert("x")</script>\x1b[2J\udcff'
SAMPLE = paths.SAVED / "doctor-1.json"


def diagnoses(*runs):
    return outputs.diagnose_all([LoaderRecord(run.setup, run.stats) for run in runs])


def two_ranks():
    return diagnoses(Run(rank=0).epochs(2, step=0.05), Run(rank=1).epochs(2, blocked=0.1))


class Elements(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def marked_up():
    run = Run(
        dataset=MARKUP, made_at=f"{MARKUP}.py:1", sampler=MARKUP, python_objects=PythonObjects(MARKUP, 10**6, 10**8)
    )
    run.epochs(2, sampler=0.02).memory(1e8, 2e8).stats.decisions[Decision("workers-started", MARKUP)] = 1
    return diagnoses(run)


def test_the_users_names_stay_text():
    source = page.document(marked_up(), MARKUP)
    elements = Elements(source.encode().decode())
    assert "script" not in {tag for tag, _ in elements.tags}
    assert elements.text.count('<script>alert("x")</script>\\x1b[2J\\udcff') >= 7
    assert all(line.isprintable() for line in text.run_report(marked_up()).split("\n"))


def test_the_page_is_whole_and_needs_nothing_else():
    tags = Elements(page.document(marked_up(), "train.py")).tags
    assert not [attributes for _, attributes in tags if {"src", "href"} & attributes.keys()]
    assert [attributes["aria-label"] for tag, attributes in tags if tag == "svg"] == [
        "The wait at each step",
        "When each worker was loading",
        "The private memory of each worker",
    ]
    assert {attributes["d"].count("M") for _, attributes in tags if attributes.get("class") == "boundary"} == {2}
    assert sum(attributes.get("class") == "wait" for _, attributes in tags) > 190


def test_the_page_of_a_long_run_is_small():
    assert len(page.document(diagnoses(Run(48).epochs(500, batches=20)), "train.py")) < 400_000


def test_the_slowest_rank_is_named_and_shown_first():
    summary = text.run_report(two_ranks())
    assert "1 loader. The slowest is rank 1" in summary
    assert summary.index("train.py:3, rank 1") < summary.index("io-bound") < summary.index("rank 0 waited")
    assert "The slowest is rank 1" in page.document(two_ranks(), "train.py")


def test_another_ranks_own_finding_is_not_lost():
    quick = Run(rank=0).epochs(3)
    quick.stats.faults["same-shuffle"] = DataFault("same-shuffle", "It repeats.", "Call set_epoch.")
    assert "same-shuffle" in text.run_report(diagnoses(quick, Run(rank=1).epochs(3, blocked=0.1)))


def test_a_high_share_with_no_finding_is_explained():
    assert "too small a part of the run" in text.run_report(
        diagnoses(Run(0).epochs(5, between=60.0, blocked=0.002, step=0.001))
    )
    assert "very first batch" in text.run_report(diagnoses(Run().epoch(imports=5.0)))
    assert text.run_report(diagnoses(Run().epoch())).endswith("No findings.")


def shape(value):
    if isinstance(value, dict):
        return {name: shape(item) for name, item in value.items()}
    return [shape(item) for item in value] if isinstance(value, list) else type(value)


def test_json_is_still_version_1():
    both = two_ranks()
    both[0].measures.stats.decisions[Decision("workers-started", "the first epoch")] = 1
    written, saved = json.loads(outputs.as_json(both)), json.loads(SAMPLE.read_text())
    assert shape(written) == shape(saved)
    assert (written["version"], written["slowest_rank"]) == (saved["version"], saved["slowest_rank"]) == (1, 1)


def test_the_trace_has_a_thread_for_each_worker_and_no_spans_that_cross():
    events = json.loads(json.dumps(chrome_trace(marked_up() + two_ranks())))["traceEvents"]
    threads = [event["args"]["name"] for event in events if event["name"] == "thread_name" and event["pid"] == 1]
    assert threads == ["main process", "worker 0", "worker 1"]
    assert {event["ph"] for event in events} == {"M", "X", "C"}
    spans = sorted((one["pid"], one["tid"], one["ts"], one["dur"]) for one in events if one["ph"] == "X")
    assert all(one[:2] != later[:2] or one[2] + one[3] <= later[2] for one, later in itertools.pairwise(spans))
    assert sum(event["name"] == "wait" for event in events) == 600


def test_a_file_that_cannot_be_written_holds_up_no_other(tmp_path, capfd):
    files = {"html": tmp_path / "gone" / "a.html", "json": tmp_path / "a.json"}
    assert not outputs.write(two_ranks(), "train.py", files)
    assert json.loads(files["json"].read_text())["loaders"]
    assert f"cannot write {files['html']}: No such file" in capfd.readouterr().err
