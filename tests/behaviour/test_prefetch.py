"""``unstall.prefetch``: whole epochs from every kind of source, errors in order, and the life of its thread."""

import array
import contextvars
import copy
import gc
import itertools
import os
import pickle
import signal
import threading
import time
import warnings
import weakref
from collections.abc import Sized

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageSequence
from torch.utils import data

import unstall
from unstall._prefetch import background, state

from toys import Shards, epoch, values, wait_until


class Unsized:
    """Its own iterator. It rewinds only in the call that raises StopIteration, as DALI's once did."""

    def __init__(self, *sizes, bad=()):
        self.sizes, self.bad = sizes, bad
        self.position = self.passes = self.calls = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.calls += 1
        if self.position == self.sizes[self.passes % len(self.sizes)]:
            self.position, self.passes = 0, self.passes + 1
            raise StopIteration
        self.position += 1
        if self.position - 1 in self.bad:
            raise KeyError(self.position - 1)
        return self.position - 1


class SelfResetting(Unsized):
    def __len__(self):
        return self.sizes[0]


class ResetByIter(SelfResetting):
    """As DALI without auto_reset: it stays at its end until iter(), which does nothing in mid-pass."""

    def __iter__(self):
        self.position %= self.sizes[0]
        return self

    def __next__(self):
        if self.position == self.sizes[0]:
            raise StopIteration
        return super().__next__()


class CountsDown(SelfResetting):
    def __len__(self):
        return self.sizes[0] - self.position


class Again:
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return self.make()


def pull(loader, count):
    return list(itertools.islice(iter(loader), count))


def threads():
    return {thread for thread in threading.enumerate() if thread.name == "unstall-prefetch"}


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = threads()
    yield
    gc.collect()
    wait_until(lambda: threads() <= before)


@pytest.mark.parametrize("make", [SelfResetting, ResetByIter, CountsDown, range])
@given(st.integers(1, 6), st.integers(1, 4), st.lists(st.tuples(st.integers(0, 8), st.booleans()), max_size=8))
def test_every_pass_is_whole_however_the_last_was_left(make, size, depth, visits):
    with unstall.prefetch(make(size), depth) as loader:
        for count, closes in visits:
            batches = iter(loader)
            assert len(loader) == size
            assert list(itertools.islice(batches, count)) == list(range(size))[:count]
            if closes:
                loader.close()
        assert list(loader) == list(range(size))


@given(st.integers(1, 4), st.lists(st.tuples(st.integers(0, 5), st.booleans()), max_size=8))
def test_an_unsized_iterator_goes_on_and_loses_nothing(depth, visits):
    seen = []
    with unstall.prefetch(itertools.count(), depth) as loader:
        for count, closes in visits:
            seen += pull(loader, count)
            if closes:
                loader.close()
    assert seen == list(range(sum(count for count, _ in visits)))


def test_an_unsized_iterator_left_at_its_last_batch_gives_no_empty_epoch():
    loader = unstall.prefetch(Unsized(3))
    assert [pull(loader, count) for count in (3, 3, 1, 9, 9)] == [[0, 1, 2], [0, 1, 2], [0], [1, 2], [0, 1, 2]]


def test_a_generator_over_a_self_resetting_source_is_taken_to_its_end():
    source = Unsized(3)
    loader = unstall.prefetch(Again(lambda: (time.sleep(0.01) or batch for batch in source)), depth=1)
    assert [pull(loader, 3) for _ in range(3)] == [[0, 1, 2]] * 3


def test_a_pass_is_not_cut_at_a_wrong_length():
    loader = unstall.prefetch(SelfResetting(3, 2, 5))
    assert [len(list(loader)) for _ in range(4)] == [3, 2, 5, 3]


def test_iter_twice_costs_no_pass():
    source = SelfResetting(50)
    loader = unstall.prefetch(source)
    iter(loader), iter(loader)
    assert (next(iter(loader)), source.passes) == (0, 0)


@pytest.mark.parametrize("count", [3, 9])
@pytest.mark.parametrize("wrap", [lambda batches: batches, lambda batches: Again(lambda: batches)], ids=["own", "held"])
def test_a_used_up_iterator_raises(wrap, count):
    loader = unstall.prefetch(wrap(batch for batch in range(3)))
    assert pull(loader, count) == [0, 1, 2]
    for _ in range(2):
        with pytest.raises(RuntimeError, match="is used up"):
            list(loader)


class Slow(SelfResetting):
    def __next__(self):
        position = self.position
        time.sleep(0.002)
        assert self.position == position, "two threads are inside the source"
        return super().__next__()


@pytest.mark.parametrize("make", [Slow, ResetByIter, CountsDown])
@given(st.lists(st.tuples(st.integers(0, 5), st.sampled_from(["new", "new and closed", 0, 1])), max_size=6))
def test_every_pass_is_whole_whichever_wrapper_read_the_last(make, visits):
    source = make(4)
    kept = [unstall.prefetch(source), unstall.prefetch(source)]
    for count, which in [*visits, (5, "new")]:
        loader = kept[which] if isinstance(which, int) else unstall.prefetch(source)
        assert pull(loader, count) == [0, 1, 2, 3][:count]
        if which == "new and closed":
            loader.close()


def test_a_new_wrapper_ends_the_old_ones_pass_and_keeps_no_source_alive():
    source = SelfResetting(4)
    old, alive = iter(unstall.prefetch(source)), weakref.ref(source)
    assert list(unstall.prefetch(source)) == [0, 1, 2, 3]
    with pytest.raises(RuntimeError, match="newer iterator"):
        next(old)
    del source, old
    wait_until(lambda: alive() is None)


def test_a_new_wrapper_of_an_unsized_iterator_tells_what_is_lost_or_used_up():
    source = Unsized(3)
    batches = iter(unstall.prefetch(source))
    next(batches), wait_until(lambda: source.position == 3)
    with pytest.warns(UserWarning, match="2 more batches from this Unsized") as caught:
        assert list(unstall.prefetch(source)) == [0, 1, 2]
    assert caught[0].filename == __file__
    once = (batch for batch in range(3))
    assert list(unstall.prefetch(once)) == [0, 1, 2]
    with pytest.raises(RuntimeError, match="is used up"):
        list(unstall.prefetch(once))


def test_an_unsized_iterator_that_may_rewind_in_iter_goes_on_with_a_warning():
    class Rewinds(Unsized):
        def __iter__(self):
            self.position = 0
            return self

    loader = unstall.prefetch(Rewinds(3))
    assert [pull(loader, count) for count in (0, 9, 1)] == [[], [0, 1, 2], [0]]
    with pytest.warns(UserWarning, match="goes on where it left this Rewinds"):
        assert list(loader) == [1, 2]


@pytest.mark.filterwarnings("ignore::unstall.DataWarning")
def test_an_empty_source_is_empty():
    loader = unstall.prefetch([])
    assert (list(loader), list(loader), len(loader)) == ([], [], 0)


def test_an_endless_source_with_a_length_raises_instead_of_draining_for_ever():
    loader = unstall.prefetch(SelfResetting(4, 10**9))
    list(loader), pull(loader, 4)
    with pytest.raises(RuntimeError, match="has a length of 4, but has not ended"):
        iter(loader)


@pytest.mark.parametrize("length", [0, -1])
def test_an_iterator_whose_length_is_not_positive_is_unsized(length):
    loader = unstall.prefetch(type("Unknown", (Unsized,), {"__len__": lambda _: length})(3))
    with pytest.raises(TypeError, match="does not know its length"):
        len(loader)
    assert loader
    assert list(loader) == [0, 1, 2]


def test_it_is_sized_only_if_its_source_is():
    assert [isinstance(unstall.prefetch(source), Sized) for source in ([1], iter([1]))] == [True, False]


def test_a_reiterable_serves_several_iterators_and_an_iterator_one():
    loader = unstall.prefetch(range(4))
    assert [(outer, next(iter(loader))) for outer in loader] == [(0, 0), (1, 0), (2, 0), (3, 0)]
    loader = unstall.prefetch(SelfResetting(4))
    old, new = iter(loader), iter(loader)
    with pytest.raises(RuntimeError, match="newer iterator"):
        next(old)
    assert list(new) == [0, 1, 2, 3]


@pytest.mark.parametrize("depth", [1, 3])
def test_it_reads_exactly_depth_batches_ahead(depth):
    source = Unsized(99)
    batches = iter(unstall.prefetch(source, depth))
    for taken in range(3):
        wait_until(lambda: source.calls >= taken + depth)  # noqa: B023
        time.sleep(0.02)
        assert source.calls == taken + depth
        next(batches)


def test_errors_come_in_order_and_iteration_goes_on():
    loader = unstall.prefetch(SelfResetting(5, bad={1, 4}), depth=4)
    pull(loader, 1)  # the errors of an abandoned pass are dropped with its batches
    batches, seen = iter(loader), []
    for _ in range(7):
        try:
            seen.append(next(batches, "end"))
        except KeyError as error:
            seen.append(repr(error))
    assert seen == [0, "KeyError(1)", 2, 3, "KeyError(4)", "end", "end"]


@pytest.mark.parametrize("kind", [OSError, SystemExit, KeyboardInterrupt])
def test_an_error_keeps_its_type_and_traceback(kind):
    def read_shard():
        yield 1
        raise kind("broken")

    batches = iter(unstall.prefetch(read_shard()))
    assert next(batches) == 1
    with pytest.raises(kind, match="broken") as caught:
        next(batches)
    assert caught.traceback[-1].name == "read_shard"


def test_an_error_in_iter_is_raised_by_iter():
    outcomes = iter([0, 1])
    loader = unstall.prefetch(Again(lambda: iter([1 // next(outcomes)])))
    with pytest.raises(ZeroDivisionError):
        iter(loader)
    assert list(loader) == [1]


def test_reused_buffers_and_containers_are_copied():
    class Batch:
        pass

    def source():
        batch = {"array": np.zeros(1), "bytes": bytearray(1), "list": [0], "object": Batch()}
        batch["object"].x = torch.zeros(1)
        for step in range(3):
            batch["array"][0] = batch["bytes"][0] = batch["list"][0] = batch["object"].x[0] = batch["step"] = step
            yield batch

    kept = list(unstall.prefetch(source()))
    seen = [[one["array"][0], one["bytes"][0], one["list"][0], one["object"].x.item(), one["step"]] for one in kept]
    assert seen == [[0] * 5, [1] * 5, [2] * 5]


@pytest.mark.parametrize(
    "make",
    [
        lambda: array.array("i", [0]),
        lambda: memoryview(bytearray(1)),
        lambda: pytest.importorskip("pandas").Series([0]),
    ],
    ids=["array", "memoryview", "pandas"],
)
def test_other_reused_arrays_are_copied(make):
    def source(batch):
        for batch[0] in range(3):
            yield batch

    kept = list(unstall.prefetch(source(original := make())))
    assert [(type(batch), batch[0]) for batch in kept] == [(type(original), step) for step in range(3)]


def test_the_frames_of_an_image_are_copied(tmp_path):
    first, *rest = (Image.new("L", (1, 1), step) for step in range(3))
    first.save(tmp_path / "film.tiff", save_all=True, append_images=rest)
    with Image.open(tmp_path / "film.tiff") as film:
        kept = list(unstall.prefetch(ImageSequence.Iterator(film)))
    assert [(frame.getpixel((0, 0)), frame.format) for frame in kept] == [(step, "TIFF") for step in range(3)]


def test_without_copy_batches_are_the_sources_own():
    batches = [{"x": torch.ones(1)}, None]
    assert all(new is old for new, old in zip(unstall.prefetch(batches, copy=False), batches, strict=True))


def test_batches_arrive_on_the_device():
    batches = list(unstall.prefetch([{"x": torch.ones(2), "name": "a"}] * 5, device="meta"))
    assert [(batch["x"].device.type, batch["name"]) for batch in batches] == [("meta", "a")] * 5


def test_the_source_runs_on_one_thread_from_iter_to_finally():
    seen = []

    def batches():
        try:
            while True:
                yield seen.append(threading.current_thread())
        finally:
            seen.append((threading.current_thread(), "finally"))

    loader = unstall.prefetch(Again(lambda: seen.append(threading.current_thread()) or batches()))
    pull(loader, 2), pull(loader, 2)
    loader.close()
    assert set(seen) == {seen[0], (seen[0], "finally")}
    assert seen[0] is not threading.current_thread()


def test_the_source_has_the_consumers_modes_and_may_set_its_own():
    variable = contextvars.ContextVar("variable")
    variable.set(7)

    def modes():
        yield variable.get(), torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        with torch.no_grad():
            yield from (torch.is_grad_enabled() for _ in range(2))

    loader = unstall.prefetch(Again(modes))
    with torch.inference_mode():
        assert list(loader) == [(7, True, False), False, False]
    assert list(loader) == [(7, False, True), False, False]


def test_seeds_drawn_in_the_sources_iter_are_reproducible():
    def batches(seed):
        yield from torch.randperm(9, generator=torch.Generator().manual_seed(seed)).tolist()

    def train(wrap):
        torch.manual_seed(0)
        loader = wrap(Again(lambda: batches(torch.randint(99, ()).item())))
        return [(batch, torch.rand(1).item()) for _ in range(2) for batch in loader]

    assert train(unstall.prefetch) == train(lambda source: source)


def test_set_epoch_after_iter_takes_effect_through_the_forwarded_sampler():
    class Subclass(data.DataLoader):
        pass

    source = Subclass(range(20), 4, sampler=data.DistributedSampler(range(20), 2, 0))
    loader = unstall.prefetch(source)
    batches = iter(loader)
    time.sleep(0.05)
    loader.sampler.set_epoch(3)
    assert values(batches) == values(source)
    assert not hasattr(unstall.prefetch(torch.nn.Sequential()), "state_dict")


@pytest.mark.parametrize("again", [iter, lambda batches: None], ids=["iter twice", "iter once"])
def test_the_wrappers_set_epoch_reaches_the_batches_that_were_read_ahead(again):
    class Numbered(SelfResetting):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __next__(self):
            return self.epoch + super().__next__()

    loader = unstall.prefetch(source := Numbered(4))
    batches = iter(loader)
    wait_until(lambda: source.calls == 2)
    loader.set_epoch(10)
    assert list(again(loader) or batches) == [10, 11, 12, 13]
    assert not hasattr(unstall.prefetch([]), "set_epoch")


def test_the_report_tells_of_a_slow_source():
    loader = unstall.prefetch(time.sleep(0.02) for _ in range(30))
    assert loader.report().findings == []
    list(loader)
    assert loader.report().wait_share > 0.5
    assert "prefetch" in str(loader.report())


@pytest.mark.parametrize(("sizes", "is_short"), [((20,), False), ((20, 5), True)])
def test_the_report_tells_a_short_epoch_from_a_break(sizes, is_short):
    loader = unstall.prefetch(SelfResetting(*sizes))
    for count in (99, 99, 15, 99, 20, 20, 0, 99):
        pull(loader, count)
    assert ("short-epoch" in [finding.kind for finding in loader.report().findings]) == is_short


def test_the_thread_starts_at_iter_and_ends_at_close():
    before = threads()
    with unstall.prefetch(range(9)) as loader:
        assert threads() <= before
        batches = iter(loader)
        assert len(threads() - before) == 1
    assert threads() <= before
    with pytest.raises(RuntimeError, match="was closed"):
        next(batches)
    assert list(loader) == list(range(9))


@pytest.mark.parametrize("bad", [(), (1,)])
def test_the_thread_ends_when_the_wrapper_is_dropped_and_drains_nothing(bad):
    before, source = threads(), SelfResetting(50, bad=bad)
    gc.disable()
    try:
        batches = iter(unstall.prefetch(source))
        for _ in range(3):
            try:  # noqa: SIM105
                next(batches)
            except KeyError:
                pass
        del batches
        wait_until(lambda: threads() <= before)
    finally:
        gc.enable()
    assert source.calls <= 5


def test_close_does_not_wait_for_a_stuck_source_and_the_next_thread_does(monkeypatch):
    monkeypatch.setattr(state, "GRACE_SECONDS", 0.01)
    inside, go = threading.Event(), threading.Event()
    loader = unstall.prefetch((inside.set(), go.wait(), number)[2] for number in range(4))
    for _ in range(2):
        iter(loader)
        inside.wait()
        loader.close()
    threading.Timer(0.05, go.set).start()
    assert list(loader) == [0, 1, 2, 3]


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_ctrl_c_interrupts_the_wait_and_loses_no_batch():
    go, main = threading.Event(), threading.get_ident()
    batches = iter(unstall.prefetch((go.wait(), number)[1] for number in range(3)))
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        threading.Timer(0.1, signal.pthread_kill, (main, signal.SIGINT)).start()
        next(batches)
    go.set()
    assert list(batches) == [0, 1, 2]


def test_threads_that_share_an_iterator_get_each_batch_once():
    batches, seen = iter(unstall.prefetch(range(500))), []
    readers = [threading.Thread(target=lambda: seen.extend(list(batches))) for _ in range(3)]
    [reader.start() for reader in readers], [reader.join() for reader in readers]
    assert sorted(seen) == list(range(500))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_inherits_no_lock_that_the_source_holds(monkeypatch):
    monkeypatch.setattr(background, "GRACE_SECONDS", 60)
    lock = threading.Lock()  # as the one in torch's generator

    def batches():
        while True:
            with lock:
                time.sleep(0.05)
            yield

    with unstall.prefetch(batches(), depth=1000) as loader:
        iter(loader)
        wait_until(lock.locked)
        if not (child := os.fork()):
            os._exit(lock.locked())
        assert os.waitpid(child, 0)[1] == 0


@pytest.mark.slow
def test_a_program_ends_cleanly_while_sources_are_stuck_or_busy(run):
    done = run("""
        import os, time, torch, unstall
        def stuck():
            yield 1
            time.sleep(1000)
        def busy():
            yield 1
            while True:
                torch.ones(200, 200) @ torch.ones(200, 200)
        torch.set_num_threads(1)
        again = unstall.prefetch(range(3))
        open_passes = [iter(unstall.prefetch(stuck())), iter(unstall.prefetch(busy())), iter(again)]
        [next(batches) for batches in open_passes]
        if hasattr(os, "fork"):
            if not os.fork():
                os._exit(list(again) != [0, 1, 2])
            assert os.wait()[1] == 0
        raise SystemExit(3)
    """, PYTHONWARNINGS="ignore::DeprecationWarning")  # fmt: skip
    assert (done.returncode, done.stderr) == (3, "")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_wrapper_in_use_can_be_pickled(duplicate):
    loader = unstall.prefetch([torch.ones(1)] * 3, device="meta")
    pull(loader, 1)
    assert [batch.is_meta for batch in duplicate(loader)] == [True] * 3


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ((3,), TypeError, "needs an iterable"),
        ((list,), TypeError, "Call it"),
        (([], 0), ValueError, "depth=0"),
        (([], 1.5), ValueError, "depth=1.5"),
        (([], "cuda"), ValueError, "depth='cuda'"),
        (([], 2, None, "no"), ValueError, "copy='no'"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, text):
    with pytest.raises(error, match=text):
        unstall.prefetch(*arguments)


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (range(9), {"batch_size": 2, "shuffle": True, "drop_last": True, "num_workers": 2}),
        (range(9), {"batch_size": None, "shuffle": True}),
        (range(9), {"batch_sampler": [[3, 1], [0]], "collate_fn": tuple}),
        (range(9), {"shuffle": True, "num_workers": 1, "persistent_workers": True, "prefetch_factor": 5}),
        (Shards(3, 2), {"batch_size": 2, "num_workers": 2}),
    ],
)
def test_a_torch_loader_comes_back_as_the_same_loader_on_unstall(dataset, options):
    torchs = data.DataLoader(dataset, **options)
    torchs.note = "mine"
    loader = unstall.prefetch(torchs)
    assert (type(loader), type(torchs), loader.note) == (unstall.DataLoader, data.DataLoader, "mine")
    assert (loader.batch_sampler, loader.prefetch_factor) == (torchs.batch_sampler, torchs.prefetch_factor)
    seen = []
    for one in (torchs, loader):
        torch.manual_seed(0)
        seen.append([epoch(one), epoch(one)])
    assert seen[0] == seen[1]


def test_a_loader_gets_the_device_and_keeps_its_place():
    first, resumed = (unstall.DataLoader(range(5)) for _ in range(2))
    next(batches := iter(first))
    resumed.load_state_dict(first.state_dict())
    assert unstall.prefetch(resumed, device="meta") is resumed
    assert [batch.is_meta for batch in resumed] == [True] * len(list(batches))
    assert next(iter(unstall.prefetch(data.DataLoader(range(2)), device="meta"))).is_meta


class TestLightning:
    @pytest.fixture
    def fit(self):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            lightning = pytest.importorskip("lightning")

            def fit(make_loader, **options):
                class Model(lightning.LightningModule):
                    def training_step(self, batch):
                        epochs[self.current_epoch].append(batch)

                    def train_dataloader(self):
                        return make_loader()

                    def configure_optimizers(self):
                        return None

                epochs = [[], [], []]
                lightning.Trainer(max_epochs=3, accelerator="cpu", barebones=True, **options).fit(Model())
                return epochs

            yield fit

    @pytest.mark.many_cases
    @pytest.mark.parametrize("make", [SelfResetting, ResetByIter, CountsDown, Unsized, range])
    def test_every_step_runs(self, fit, make):
        assert fit(lambda: unstall.prefetch(make(4))) == [[0, 1, 2, 3]] * 3

    def test_a_batch_limit_starts_each_epoch_anew(self, fit):
        assert fit(lambda: unstall.prefetch(SelfResetting(9)), limit_train_batches=2) == [[0, 1]] * 3

    def test_a_converted_loader_keeps_its_device_when_it_is_sharded(self):
        utilities = pytest.importorskip("lightning.fabric.utilities.data")
        with utilities._replace_dunder_methods(data.DataLoader, "dataset"):
            loader = unstall.prefetch(data.DataLoader(range(8), 2, shuffle=True), device="meta")
        sharded = utilities._update_dataloader(loader, data.DistributedSampler(range(8), 2, 0))
        assert [batch.is_meta for batch in sharded] == [True] * 2
