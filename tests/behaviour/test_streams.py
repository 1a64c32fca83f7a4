"""Any stream resumes exactly, its states cost little, and its workers are replaced and forked ahead."""

import itertools
import os
import random
import signal
import time

import psutil
import pytest
import torch
from torch.utils import data

import unstall
from unstall._util import budget, replay_progress

import streams
from streams import Counted, Stateful, assert_resumes, load, save
from toys import Diary, decisions, descendants, epoch, plain, values, wait_until

WAYS = {
    "no workers": {},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
    "every step": {"num_workers": 2, "snapshot_every_n_steps": 1},
    "every third step, no workers": {"snapshot_every_n_steps": 3},
    "replay": {"num_workers": 2, "resume": "replay"},
    "fixed steps": {"num_workers": 2, "steps_per_epoch": 5},
}


@pytest.mark.many_cases
@pytest.mark.parametrize("stops", [(0, 1), (3, 2), (7, 1, 8), (10, 4)], ids=str)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", streams.KINDS)
def test_a_stream_resumes(kind, way, stops):
    assert_resumes(lambda: unstall.DataLoader(kind(), 4, **WAYS[way]), stops)


def test_a_stream_resumes_on_each_system_and_with_spawn(system):
    options = {"num_workers": 1, "multiprocessing_context": "spawn" if system == "linux" else None}
    assert_resumes(lambda: unstall.DataLoader(streams.ShufflesAndAugments(), 4, **options), [3], more=3)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [streams.Shuffled, streams.ShuffledAtOnce, streams.OpensItsFile])
def test_a_state_from_between_iter_and_the_first_batch(kind, workers):
    loader = unstall.DataLoader(kind(), 4, num_workers=workers)
    batches = iter(loader)
    checkpoint = save(loader)
    expected = epoch(batches)
    assert epoch(load(unstall.DataLoader(kind(), 4, num_workers=workers), checkpoint)) == expected


def after(loader, count):
    batches = iter(loader)
    for _ in range(count):
        next(batches)
    return save(loader), batches


@pytest.mark.parametrize(
    "kind", [Stateful, streams.KeepsStateAside, streams.CountsEpochs, streams.OwnIterator, streams.HasResumedFlag]
)
def test_the_pass_after_an_unfinished_one_is_that_of_the_unbroken_run(kind):
    loader = unstall.DataLoader(kind(), 4)
    after(loader, 3)
    batches = iter(loader)
    next(batches)
    assert epoch(load(unstall.DataLoader(kind(), 4), save(loader))) == epoch(batches)


def test_draws_of_the_training_loop_do_not_disturb_a_replay_without_workers():
    loader = unstall.DataLoader(streams.Shuffled(), 4)
    batches = iter(loader)
    for _ in range(3):
        random.random(), torch.rand(3), next(batches)
    checkpoint = save(loader)
    expected = epoch(batches)
    assert epoch(load(unstall.DataLoader(streams.Shuffled(), 4), checkpoint)) == expected


class Masks:
    """It makes its generator at its first call, as transformers' masking collator does."""

    generator = None

    def __call__(self, rows):
        self.generator = self.generator or torch.Generator().manual_seed(0)
        return torch.tensor(rows) + torch.rand((), generator=self.generator)


COLLATORS = {
    "another generator": lambda: lambda rows: torch.tensor(rows) + torch.rand(()),
    "the stream's generator": lambda: lambda rows: torch.tensor(rows) + random.random(),
    "its own generator": Masks,
}


@pytest.mark.parametrize("collator", COLLATORS)
@pytest.mark.parametrize(
    "options",
    [
        *({"num_workers": 1, **more} for more in ({}, {"resume": "replay"}, {"persistent_workers": True})),
        {"num_workers": 1, "snapshot_every_n_steps": 1},
        {},
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", [streams.PicksFromBuffer, Stateful])
def test_the_draws_of_collation_go_on(kind, collator, options):
    assert_resumes(lambda: unstall.DataLoader(kind(), 4, collate_fn=COLLATORS[collator](), **options), [3, 4], more=4)


class ShufflesEachBlock(Counted):
    def __iter__(self):
        for start in range(0, 240, 40):
            yield from (start + torch.randperm(40)).tolist()


@pytest.mark.parametrize("taken", [21, 23, 30])
def test_rare_shuffles_are_replayed_though_the_training_loop_draws_from_their_generator(taken):
    loader = unstall.DataLoader(ShufflesEachBlock(), 4)
    batches = iter(loader)
    seen = [row for batch in itertools.islice(batches, taken) for row in torch.rand(()).bool() * batch]
    rest = values(load(unstall.DataLoader(ShufflesEachBlock(), 4), save(loader)))
    assert sorted(list(map(int, seen)) + rest) == list(range(240))


class SharesAnUnseededShuffle(Counted):
    def __init__(self):
        super().__init__()
        self.generator = random.Random()

    def __iter__(self):
        return iter(streams.share_of(self.generator.sample(range(26), 26)))


def test_a_worker_that_has_given_no_batch_keeps_the_stored_generator():
    checkpoint, rest = after(unstall.DataLoader(SharesAnUnseededShuffle(), 4, num_workers=2), 1)
    assert epoch(load(unstall.DataLoader(SharesAnUnseededShuffle(), 4, num_workers=2), checkpoint)) == epoch(rest)


class HidesItsEpoch(Counted):
    def set_epoch(self, number):
        self.seeds = [number]

    def __iter__(self):
        return iter(streams.share_of(random.Random(self.seeds[0]).sample(range(26), 26)))


@pytest.mark.parametrize("workers", [0, 2])
def test_fixed_steps_tell_a_resumed_pass_its_number_again(workers):
    assert_resumes(lambda: unstall.DataLoader(HidesItsEpoch(), 4, num_workers=workers, steps_per_epoch=5), [10, 8])


def test_a_stream_that_is_back_at_its_first_pass_is_warned_of():
    def run(loader, numbers):
        for number in numbers:
            loader.dataset.set_epoch(number)
            list(loader)
        return loader

    checkpoint = save(run(unstall.DataLoader(HidesItsEpoch(), 4), [0, 1]))
    with pytest.warns(UserWarning, match="begins with the same items"):
        run(load(unstall.DataLoader(HidesItsEpoch(), 4), checkpoint), [0])


class LargeState(Stateful):
    def state_dict(self):
        return {"at": self.at, "buffer": [bytes(1 << 20)] * 9}


@pytest.mark.parametrize("workers", [0, 1])
def test_a_large_state_is_taken_only_once_the_loader_has_been_saved(workers):
    def build():
        return unstall.DataLoader(LargeState(10**6), num_workers=workers)

    loader = build()
    first, batches = after(loader, 3)
    assert len(first[0]) < 1 << 20
    with pytest.warns(UserWarning, match=r"replayed from the start.*over 8 MB"):
        assert next(iter(load(build(), first))).tolist() == [3]
    wait_until(lambda: next(batches) is not None and len(loader.state_dict()["content"]) > 9 << 20)


class Logged(Stateful):
    def __init__(self, diary):
        super().__init__(100)
        self.sample = diary.write


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("options", "first"), [({"snapshot_every_n_steps": 1}, 34), ({"snapshot_every_n_steps": 5}, 30)]
)
def test_only_the_batches_since_the_snapshot_are_read_again(tmp_path, workers, options, first):
    checkpoint, _ = after(unstall.DataLoader(Logged(Diary(tmp_path / "a")), 2, num_workers=workers, **options), 17)
    diary = Diary(tmp_path / "b")
    resumed = load(unstall.DataLoader(Logged(diary), 2, num_workers=workers, **options), checkpoint)
    assert (values(resumed), diary.read()) == (list(range(34, 100)), list(range(first, 100)))


def test_a_replay_does_not_collate(tmp_path):
    diary = Diary(tmp_path / "collated")
    checkpoint, _ = after(unstall.DataLoader(Counted(), 2, num_workers=1), 10)
    loader = unstall.DataLoader(Counted(), 2, num_workers=1, collate_fn=lambda rows: diary.write(rows[0]))
    assert list(load(loader, checkpoint)) == diary.read() == [20, 22, 24]


class Slow(Counted):
    def __iter__(self):
        for row in range(self.count):
            time.sleep(0.05)
            yield row


@pytest.mark.parametrize(("workers", "timeout"), [(0, 0), (1, 1)])
def test_a_long_replay_shows_its_progress_and_outlasts_the_timeout(monkeypatch, capsys, caplog, workers, timeout):
    monkeypatch.setattr(replay_progress, "QUIET_SECONDS", 0.1)
    checkpoint, _ = after(unstall.DataLoader(Counted(32), num_workers=workers), 30)
    assert values(load(unstall.DataLoader(Slow(32), num_workers=workers, timeout=timeout), checkpoint)) == [30, 31]
    assert "replaying 30 batches" in caplog.text
    assert "30/30" in capsys.readouterr().err


class CostlyState(Stateful):
    def __init__(self, diary):
        super().__init__(300)
        self.diary = diary

    def state_dict(self):
        time.sleep(self.diary.write(1) * 0.05)
        return super().state_dict()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_costly_state_is_taken_seldom_even_if_the_loaders_is_asked_for_at_each_step(tmp_path, workers):
    diary = Diary(tmp_path / "states")
    loader = unstall.DataLoader(CostlyState(diary), num_workers=workers)
    assert len([loader.state_dict() for _ in itertools.islice(loader, 299)]) == 299
    assert 0 < len(diary.read()) < 10


def test_no_state_is_taken_under_install(tmp_path):
    diary = Diary(tmp_path / "states")
    unstall.install()
    try:
        lengths = [len(list(data.DataLoader(CostlyState(diary), 100, num_workers=workers))) for workers in (0, 1)]
    finally:
        unstall.uninstall()
    assert (lengths, diary.read()) == ([3, 3], [])


class Unseeded(Counted):
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(1000), 26))


class LosesItsBuffer(streams.PicksFromBuffer):
    def load_state_dict(self, state):
        self.at = state["at"]


class Unsaveable(Stateful):
    def state_dict(self):
        return {"file": object()}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("kind", "words"), [(Unseeded, "seed its shuffles"), (LosesItsBuffer, "resume='replay'")])
def test_a_resume_that_gives_other_items_warns(kind, words, workers):
    checkpoint, _ = after(unstall.DataLoader(kind(), 4, num_workers=workers), 3)
    with pytest.warns(UserWarning, match=f"gave other items.*{words}"):
        list(load(unstall.DataLoader(kind(), 4, num_workers=workers), checkpoint))


def test_a_state_that_loses_items_can_still_be_resumed_by_replay():
    checkpoint, rest = after(unstall.DataLoader(LosesItsBuffer(), 4, num_workers=1), 3)
    assert epoch(load(unstall.DataLoader(LosesItsBuffer(), 4, num_workers=1, resume="replay"), checkpoint)) == epoch(
        rest
    )


def test_a_stream_that_has_grown_shorter_warns():
    checkpoint, _ = after(unstall.DataLoader(Counted(), 4), 5)
    with pytest.warns(UserWarning, match="gave other items"):
        list(load(unstall.DataLoader(Counted(8), 4), checkpoint))


def test_a_state_that_cannot_be_saved_is_named_and_the_stream_is_replayed():
    checkpoint, rest = after(unstall.DataLoader(Unsaveable(), 4, num_workers=2), 3)
    with pytest.warns(UserWarning, match="replayed from the start.*holds a object"):
        resumed = load(unstall.DataLoader(Unsaveable(), 4, num_workers=2), checkpoint)
    assert epoch(resumed) == epoch(rest)


class Fails(streams.Cursor):
    def __next__(self):
        row = super().__next__()
        if row == 5:
            raise OSError("bad row")
        return row


class GoesOnAfterError(Counted):
    def __iter__(self):
        return Fails()


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_that_the_user_has_had_is_not_raised_again(workers):
    loader = unstall.DataLoader(GoesOnAfterError(), 4, num_workers=workers, resume="replay")
    _, batches = after(loader, 1)
    with pytest.raises(OSError, match="bad row"):
        next(batches)
    next(batches)
    resumed = unstall.DataLoader(GoesOnAfterError(), 4, num_workers=workers, resume="replay")
    assert epoch(load(resumed, save(loader))) == epoch(batches)


def killing_at(rows, folder, always=False):
    def collate(batch):
        for row in set(rows) & set(map(int, batch)):
            if always or not (folder / str(row)).exists():
                (folder / str(row)).touch()
                os.kill(os.getpid(), signal.SIGKILL)
        return torch.tensor(batch)

    return collate


@pytest.mark.parametrize("persistent", [None, True])
@pytest.mark.parametrize(
    ("kind", "resume"),
    [(streams.ShufflesAndAugments, "state"), (streams.PicksFromBuffer, "state"), (streams.Shuffled, "replay")],
)
def test_dead_workers_change_no_batch(tmp_path, system, kind, resume, persistent):
    def run(rows):
        torch.manual_seed(0)
        options = {"resume": resume, "persistent_workers": persistent, "collate_fn": killing_at(rows, tmp_path)}
        loader = unstall.DataLoader(kind(), 2, num_workers=2, **options)
        first = epoch(loader)
        for file in tmp_path.iterdir():
            file.unlink()
        return first, epoch(loader)

    with pytest.warns(UserWarning, match="has been replaced"):
        disturbed = run([4, 21])
    assert disturbed == run([])


def test_a_dead_worker_of_a_stream_without_a_state_is_an_error_that_names_the_cure(tmp_path):
    with pytest.raises(RuntimeError, match=r"exited unexpectedly.*resume='replay'"):
        list(unstall.DataLoader(Counted(), 2, num_workers=1, collate_fn=killing_at([8], tmp_path)))


@pytest.mark.filterwarnings("ignore:.*has been replaced")
def test_an_item_that_always_kills_is_an_error(tmp_path):
    with pytest.raises(RuntimeError, match="2 times at the same batch"):
        list(unstall.DataLoader(Stateful(), 2, num_workers=1, collate_fn=killing_at([8], tmp_path, always=True)))


class Reports(data.IterableDataset):
    offset = 0

    def __iter__(self):
        yield os.getpid(), self.offset, random.random(), data.get_worker_info().seed


def test_the_next_workers_wait_before_their_epoch_and_give_torchs_batches(tmp_path):
    def run(kind, diary):
        torch.manual_seed(0)
        loader = kind(Reports(), None, num_workers=2, worker_init_fn=diary.write)
        for _ in range(3):
            yield from (plain(batch)[1][1:] for batch in loader)

    diary = Diary(tmp_path / "started")
    assert list(run(unstall.DataLoader, diary)) == list(run(data.DataLoader, Diary(tmp_path / "torch")))
    assert sorted(diary.read()) == [0, 0, 0, 1, 1, 1]

    loader = unstall.DataLoader(Reports(), None, num_workers=2)
    before = descendants()
    first = {pid for pid, *_ in loader}
    wait_until(lambda: len(descendants() - before - first) == 3)  # with the fork server
    waiting = descendants() - before - first
    assert {pid for pid, *_ in loader} < waiting
    loader.close()
    assert descendants() == before


@pytest.mark.parametrize("change", ["attribute", "refresh", "death"])
def test_waiting_workers_are_not_used_after_a_change(change):
    loader = unstall.DataLoader(Reports(), None, num_workers=1)
    before = descendants()
    ((first, *_),) = loader
    wait_until(lambda: len(descendants() - before - {first}) == 2)
    waiting = descendants() - before - {first}
    if change == "attribute":
        loader.dataset.offset = 1
    elif change == "refresh":
        loader.refresh()
    else:
        (worker,) = [pid for pid in waiting if psutil.Process(pid).ppid() in waiting]
        os.kill(worker, signal.SIGKILL)
        wait_until(lambda: worker not in descendants())
        time.sleep(0.1)
    ((pid, offset, *_),) = loader
    assert pid not in waiting
    assert offset == (change == "attribute")


class ReadsOpenFile(data.IterableDataset):
    def __init__(self, file):
        self.file = file

    def __iter__(self):
        yield self.file.read(1)


def test_a_seek_in_the_main_process_reaches_the_next_workers(tmp_path):
    (tmp_path / "text").write_text("abc")
    with open(tmp_path / "text", "rb", buffering=0) as file:
        loader = unstall.DataLoader(ReadsOpenFile(file), None, num_workers=1)
        assert [(file.seek(position), list(loader))[1] for position in (0, 2, 1)] == [[b"a"], [b"c"], [b"b"]]


@pytest.mark.parametrize("options", [{"mode": "torch"}, {"persistent_workers": False}])
def test_no_worker_is_forked_ahead_if_torchs_lifetime_was_asked_for(options):
    loader = unstall.DataLoader(Reports(), None, num_workers=1, **options)
    before = descendants()
    list(loader), list(loader)
    assert descendants() == before
    assert not any("ahead" in reason for reason in decisions(loader, "workers-started"))


def test_the_budget_keeps_work_to_its_share():
    now = [0.0]
    allowance = budget.TimeBudget(0.02, clock=lambda: now[0])
    spent = 0.0
    while now[0] < 100:
        now[0] += 0.01
        if allowance.allows():
            now[0] += 0.1
            spent += 0.1
            allowance.charge(0.1)
    assert spent == pytest.approx(2, abs=0.15)
