"""``unstall doctor``, on whole scripts."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from unstall._cli import main

LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
HEAD = """\
import os, random, sys, time
import numpy as np
import torch
from torch.utils import data

class Rows(data.Dataset):
    def __init__(self, size, seconds=0.0, slow=None):
        self.size, self.seconds, self.slow = size, seconds, slow
    def __len__(self):
        return self.size
    def __getitem__(self, index):
        time.sleep(1.5 if index == self.slow else self.seconds)
        return index
"""


class Doctor:
    def __init__(self, folder):
        self.folder = folder
        (folder / "tmp").mkdir()

    def start(self, source, *options, **variables):
        self.source = HEAD + textwrap.dedent(source)
        (self.folder / "train.py").write_text(self.source)
        return self.python("-m", "unstall", "doctor", "--json", "report.json", *options, "train.py", **variables)

    def python(self, *arguments, **variables):
        environment = {**os.environ, "TMPDIR": str(self.folder / "tmp"), "GLOO_SOCKET_IFNAME": LOOPBACK, **variables}
        pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
        command = [sys.executable, *arguments]
        return subprocess.Popen(command, text=True, cwd=self.folder, env=environment, start_new_session=True, **pipes)

    def finish(self, process, status=0):
        self.out, self.err = process.communicate(timeout=170)
        assert process.returncode == status, self.err
        assert not list((self.folder / "tmp").glob("unstall-doctor-*"))
        self.report = json.loads((self.folder / "report.json").read_text())
        return self.report["loaders"]

    def run(self, source, *options, status=0):
        return self.finish(self.start(source, *options), status)

    def line_of(self, words):
        (number,) = [number for number, line in enumerate(self.source.splitlines(), 1) if words in line]
        return f"{self.folder / 'train.py'}:{number}"


@pytest.fixture
def doctor(tmp_path):
    return Doctor(tmp_path)


def kinds(loader):
    return [finding["kind"] for finding in loader["findings"]]


@pytest.mark.slow
def test_the_script_sees_no_difference(doctor):
    loaders = doctor.run(
        """
        import gc, pickle, signal, threading, weakref, multiprocessing

        class Drawn(data.Dataset):
            def __len__(self):
                return 6
            def __getitem__(self, index):
                info = data.get_worker_info()
                if index == 3:
                    raise KeyError(index)
                who = [info.id, info.dataset is self] if info else []
                return torch.tensor([index, torch.rand(()), random.random(), np.random.random(), *who])

        class Stream(data.IterableDataset):
            def __len__(self):
                return 9 + 0 * random.randrange(9)
            def __iter__(self):
                return ((number, random.random()) for number in range(5))

        class AtOnce(Drawn):
            def __getitems__(self, keys):
                return [sum(keys)] * len(keys)

        class Told:
            def __iter__(self):
                for index in range(3):
                    print("sampled", index)
                    yield index

        def show(loader, epochs=2):
            for _ in range(epochs):
                batches = iter(loader)
                print(type(batches).__name__)
                while True:
                    try:
                        print(next(batches))
                    except KeyError:
                        print("KeyError")
                    except StopIteration:
                        break
            print(sorted(vars(loader)), random.random(), np.random.random(), torch.rand(1))

        if __name__ == "__main__":
            random.seed(0), np.random.seed(0), torch.manual_seed(0)
            for options in ({}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}):
                show(data.DataLoader(Drawn(), 2, shuffle=True, **options))
                show(data.DataLoader(Stream(), 2, **options))
                show(data.DataLoader(data.Subset(AtOnce(), [0, 1, 4]), 2, **options))
                show(data.DataLoader(Drawn(), None, sampler=Told(), **options))
            show(data.DataLoader(Drawn(), 2, num_workers=1, multiprocessing_context="spawn"), epochs=1)
            gc.collect()  # the errors' tracebacks hold a loader with persistent workers
            for _ in data.DataLoader(dataset := Stream(), num_workers=2):
                break
            reference = weakref.ref(dataset)
            del dataset
            print(reference(), len(multiprocessing.active_children()), sys.getswitchinterval(), sys.argv)
            print([signal.getsignal(one) for one in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM, signal.SIGPROF)])
        """
    )
    assert doctor.out == doctor.python("train.py").communicate(timeout=170)[0]
    assert len(loaders) == 14


@pytest.mark.slow
def test_each_loader_is_named_by_its_line_with_its_own_cause(doctor):
    loaders = doctor.run(
        """
        import unstall

        class Whole(data.IterableDataset):
            def __iter__(self):
                return iter(range(40))

        class Shuffler:
            def set_epoch(self, epoch): ...
            def __iter__(self):
                return iter(random.Random(0).sample(range(40), 40))

        class Mine(data.DataLoader):
            def __init__(self, dataset):
                super().__init__(dataset, 8, sampler=Shuffler())

        def train(loader, epochs=1, step=0.005):
            for _ in range(epochs):
                for _ in loader:
                    time.sleep(step)

        def read():
            for number in range(30):
                time.sleep(0.04)  # the source waits
                yield number

        if __name__ == "__main__":
            os.chdir("tmp")
            stream = data.DataLoader(Whole(), 8, num_workers=2)
            ours = unstall.DataLoader(Rows(200, slow=107), 8)
            source = unstall.prefetch(read())
            mine = Mine(Rows(40))
            unused = data.DataLoader(Rows(1))
            train(data.DataLoader(data.Subset(Rows(400, slow=207), range(100, 400)), 8, num_workers=2))
            train(stream), train(ours), train(source), train(mine, 3)
            for _ in range(12):
                train(data.DataLoader(Rows(4), 2, num_workers=2))
            train(data.DataLoader(Rows(4), 2, num_workers=1, multiprocessing_context="spawn"), 2)
            installed = data.DataLoader(Rows(64, 0.025), 4, num_workers=2)
            unstall.install()
            train(installed)
        """,
        *("--html", "report.html", "--trace", "trace.json"),
    )
    lines = ["slow=207", "stream = ", "ours = ", "source = ", "mine = ", "2, num_workers=2", "spawn", "installed = "]
    assert [loader["made_at"] for loader in loaders] == list(map(doctor.line_of, lines))
    first = [loader["findings"][0] for loader in loaders]
    assert [finding["kind"] for finding in first] == [
        *("stragglers", "duplicate-stream", "stragglers", "io-bound"),
        *("same-shuffle", "epoch-start", "epoch-start", "io-bound"),
    ]
    assert "indices: 107 (" in first[0]["evidence"]
    assert "indices: 107 (" in first[2]["evidence"]
    assert f"train.py:{doctor.line_of('the source waits').rpartition(':')[2]} in read" in first[3]["evidence"]
    assert "made anew for each epoch (12 times)" in first[5]["advice"]
    assert " s imports" in first[6]["evidence"]
    assert [loader["loader"] for loader in loaders][:4] == ["torch", "torch", "unstall", "prefetch"]
    assert loaders[-1]["loader"] == "unstall"
    assert "1. duplicate-stream" in doctor.err
    assert (doctor.folder / "report.html").read_text().count("<section>") == 8
    assert json.loads((doctor.folder / "trace.json").read_text())["traceEvents"]


ENDLESS = """
    for epoch in range(10**6):
        for batch in data.DataLoader(Rows(10**4, 0.002), num_workers=1):
            print(int(batch), flush=True)
            {}
"""


@pytest.mark.slow
def test_it_stops_after_so_many_steps(doctor):
    (loader,) = doctor.run(ENDLESS.format(""), "--steps", "7")
    assert (loader["steps"], doctor.out.split()) == (7, list("0123456"))
    assert "Traceback" not in doctor.err


@pytest.mark.slow
@pytest.mark.parametrize(("handler", "status"), [("default_int_handler", 0), ("SIG_IGN", -signal.SIGTERM)])
def test_it_stops_a_loader_that_a_thread_reads(doctor, handler, status):
    source = f"""
        import queue, signal, threading
        signal.signal(signal.SIGINT, signal.{handler})
        batches = queue.Queue(2)
        def read():
            for batch in data.DataLoader(Rows(10**6)):
                batches.put(batch)
        threading.Thread(target=read).start()
        while True:
            batches.get()
    """
    assert doctor.run(source, "--steps", "5", status=status)[0]["steps"] == 5
    assert "Traceback" not in doctor.err


@pytest.mark.slow
def test_it_waits_for_a_thread_that_outlives_the_script(doctor):
    source = """
        import threading
        threading.Thread(target=list, args=[data.DataLoader(Rows(20, 0.02))]).start()
    """
    assert doctor.run(source)[0]["steps"] == 20


@pytest.mark.slow
def test_it_reports_after_an_exception(doctor):
    (loader,) = doctor.run(ENDLESS.format("assert batch < 4, 'the loss is nan'"), status=1)
    assert loader["steps"] == 5
    assert "leave out" not in doctor.err
    assert doctor.err.index("the loss is nan") < doctor.err.index("5 steps in 1 epoch")


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="sends signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "killed"])
def test_it_reports_after_a_signal(doctor, number):
    process = doctor.start(ENDLESS.format("time.sleep(0.01)"))
    while int(process.stdout.readline()) < 200:
        pass
    os.killpg(process.pid, number) if number == signal.SIGINT else process.send_signal(number)
    (loader,) = doctor.finish(process, -number)
    assert loader["steps"] > (200 if number == signal.SIGINT else 0)
    assert ("ended abruptly" in doctor.err) == (number != signal.SIGINT)


@pytest.mark.slow
def test_a_wait_that_never_ended_is_not_passed_over(doctor):
    source = """
        class Stuck(Rows):
            def __getitem__(self, index):
                if index == 5:
                    time.sleep(3.5)
                    raise KeyboardInterrupt
                return index
        list(data.DataLoader(Stuck(9)))
    """
    assert doctor.run(source, status=-signal.SIGINT)[0]["steps"] == 5
    assert "The figures leave out the last " in doctor.err


@pytest.mark.slow
def test_a_loader_that_outlives_the_modules_ends_in_silence(doctor):
    source = """
        import unstall
        torch.kept = [make(Rows(8), num_workers=1) for make in (unstall.DataLoader, data.DataLoader)]
        torch.kept += [(next(batches), batches) for batches in map(iter, torch.kept)]
    """
    assert len(doctor.run(source)) == 2
    assert "Exception ignored" not in doctor.err


def test_a_script_with_no_loader_keeps_its_status(doctor):
    (doctor.folder / "train.py").write_text("import sys; print('torch' in sys.modules); sys.exit(3)")
    assert doctor.finish(doctor.python("-m", "unstall", "doctor", "--json", "report.json", "train.py"), 3) == []
    assert (doctor.out, "iterated over no DataLoader" in doctor.err) == ("False\n", True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "no such file"),
        (["--json", "nowhere/report.json", "train.py"], "cannot write 'nowhere/report.json': No such file"),
        (["--html", ".", "train.py"], "cannot write '.'"),
        (["--json", "train.py", "train.py"], "a file of their own"),
        (["--json", "out", "--trace", "out", "train.py"], "a file of their own"),
        (["--steps", "0", "train.py"], "at least 1"),
    ],
)
def test_bad_arguments_are_refused_before_the_run(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("raise RuntimeError")
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", *arguments])
    assert message in capsys.readouterr().err
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("train.py", "raise RuntimeError")]


@pytest.mark.slow
def test_lightning_with_two_ranks(doctor):
    pytest.importorskip("lightning")
    loaders = doctor.run(
        """
        import lightning as L

        class Model(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)
            def training_step(self, batch):
                time.sleep(0.05)
                return self.layer(batch.float()[:, None]).mean()
            def validation_step(self, batch):
                time.sleep(0.1)
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.01)

        class ByFile(L.pytorch.strategies.DDPStrategy):  # the usual store would listen on every interface
            def setup_distributed(self):
                store = torch.distributed.FileStore("store", 2)
                torch.distributed.init_process_group("gloo", store=store, rank=self.local_rank, world_size=2)
                super().setup_distributed()

        rows = Rows(800, 0.05 * int(os.environ.get("LOCAL_RANK", 0)))
        training = data.DataLoader(rows, 4, shuffle=True)
        validation = data.DataLoader(Rows(24), 4)
        quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, max_epochs=9)
        trainer = L.Trainer(accelerator="cpu", devices=2, strategy=ByFile(), limit_train_batches=5, **quiet)
        trainer.fit(Model(), training, validation)
        """,
        *("--steps", "13"),
    )
    assert (doctor.report["slowest_rank"], "The slowest is rank 1" in doctor.err) == (1, True)
    found = {(loader["made_at"], loader["rank"]): (loader["steps"], kinds(loader)) for loader in loaders}
    training, validation = doctor.line_of("training = "), doctor.line_of("validation = ")
    assert found == {
        (training, 0): (13, []),
        (training, 1): (13, ["io-bound"]),
        (validation, 0): (8, []),
        (validation, 1): (8, []),
    }


@pytest.mark.slow
def test_torchrun_stops_all_ranks_together_though_one_validates(doctor):
    source = """
        torch.distributed.init_process_group("gloo", init_method=f"file://{os.path.abspath('store')}",
                                             rank=(rank := int(os.environ["RANK"])), world_size=2)
        rows = Rows(40, 0.05 * rank)
        training = data.DataLoader(rows, 4, sampler=data.DistributedSampler(rows, shuffle=False))
        try:
            for epoch in range(9):
                for batch in training:
                    torch.distributed.all_reduce(batch)
                if rank == 0:
                    list(data.DataLoader(Rows(30)))
        finally:
            torch.distributed.destroy_process_group()
    """
    (doctor.folder / "train.py").write_text(HEAD + textwrap.dedent(source))
    # By files, since torchrun's usual store would listen on every interface.
    meeting = [
        "--rdzv-backend=c10d",
        "--rdzv-conf=store_type=file",
        "--rdzv-endpoint=meeting",
        "--local-addr=127.0.0.1",
    ]
    command = ["-m", "unstall", "doctor", "--json", "report.json", "--steps", "12", "train.py"]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", *meeting]
    loaders = doctor.finish(doctor.python(*launcher, *command, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1"))
    assert [(loader["rank"], loader["steps"]) for loader in loaders] == [(1, 12), (0, 12), (0, 60)]
    assert doctor.err.count("The slowest is rank 1") == 1


@pytest.mark.slow
def test_forked_ranks_and_torchrun(doctor):
    source = """
        import multiprocessing
        def train(rank):
            os.environ["RANK"] = str(rank)
            list(data.DataLoader(Rows(10, 0.1 * (rank == 3))))
        first = 2 * int(os.environ["RANK"])
        (child := multiprocessing.get_context("fork").Process(target=train, args=[first + 1])).start()
        train(first)
        child.join()
    """
    torchrun = {"TORCHELASTIC_RUN_ID": "none", "LOCAL_WORLD_SIZE": "2"}  # it starts the command once for each rank
    with doctor.start(source, RANK="0", **torchrun) as first:
        second = doctor.python(*first.args[1:], RANK="1", **torchrun)
        said = first.communicate(timeout=170)[1]
    loaders = doctor.finish(second)
    assert sorted((loader["rank"], loader["steps"]) for loader in loaders) == [(rank, 10) for rank in range(4)]
    assert (said + doctor.err).count("The slowest is rank 3") == 1
