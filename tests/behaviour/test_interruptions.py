"""Ctrl-C at any line of ``next()``: going on gives every batch, or raises; and a saved state loses nothing."""

import contextlib
import itertools
import linecache
import os
import random
import sys
import threading
import traceback
from unittest import mock

import pytest
import torch
from torch.utils import data

import unstall

from toys import Apply

SOURCE = os.path.dirname(unstall.__file__)
SIZE = 12
# What the collector or a fork calls cannot pass an exception on.
UNRAISABLE = ("__del__", "_before_fork", "_in_parent", "_stop_pool", "_stop_fork_server")

pytestmark = [
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
    pytest.mark.filterwarnings("ignore::ResourceWarning"),
]


class Interrupter:
    """Raises KeyboardInterrupt at one line of the loader's code, by its number among those that run."""

    def __init__(self, number):
        self.left = number
        self.pid = os.getpid()

    def __call__(self, frame, event, _):
        if not frame.f_code.co_filename.startswith(SOURCE) or os.getpid() != self.pid:
            return None
        # A signal's handler does not run while a `with` block is being left, where tracing sees a line.
        is_with = linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with ")
        callers = {one.f_code.co_name for one, _ in traceback.walk_stack(frame)}
        if event == "line" and not is_with and callers.isdisjoint(UNRAISABLE):
            self.left -= 1
            if self.left == -1:
                raise KeyboardInterrupt
        return self


def interrupted_next(batches, number):
    """Whether the call ran long enough to be interrupted, and the batches that it gave."""
    interrupter = Interrupter(number)
    sys.settrace(interrupter)
    try:
        return False, [next(batches)]
    except StopIteration:
        return False, []
    except KeyboardInterrupt:
        return True, []
    finally:
        sys.settrace(None)


class Counted(data.IterableDataset):
    place = 0

    def __iter__(self):
        while self.place < SIZE:
            self.place += 1
            yield self.place - 1

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def seeded():
    return torch.Generator().manual_seed(0)


def resumed():
    loader, earlier = (unstall.DataLoader(Apply(SIZE), 4, sampler=list(range(SIZE))) for _ in range(2))
    list(itertools.islice(earlier, 3))
    loader.load_state_dict(earlier.state_dict())
    return loader


# Each has a step between the lines that are tried, which is larger where a try starts workers.
LOADERS = {
    "no workers": (lambda: unstall.DataLoader(Apply(SIZE), 4, True, generator=seeded()), 1),
    "tensor": (lambda: unstall.DataLoader(torch.arange(SIZE), 4, True), 1),
    "tiny tensor": (lambda: unstall.DataLoader(torch.arange(SIZE), 4, True, num_workers=2), 1),
    "resumed at the end": (resumed, 3),
    "steps": (lambda: unstall.DataLoader(Apply(SIZE // 2), 4, steps_per_epoch=4), 2),
    "threads": (lambda: unstall.DataLoader(Apply(SIZE), 4, threads_per_worker=2), 3),
    "stream": (lambda: unstall.DataLoader(Counted(), 4), 1),
    "workers": (lambda: unstall.DataLoader(Apply(SIZE), 2, num_workers=1), 17),
    "torch's mode": (lambda: unstall.DataLoader(Apply(SIZE), 2, num_workers=1, mode="torch"), 13),
    "stream with workers": (lambda: unstall.DataLoader(Counted(), 2, num_workers=1), 13),
}
START_WORKERS = ("workers", "torch's mode", "stream with workers")


def samples(batches):
    return sorted(torch.cat(batches).tolist())


def assert_resumes(name, loader, state, seen, expected):
    """Only a stream may fail to, and then with a warning."""
    try:
        loader.load_state_dict(state)
    except UserWarning as warning:
        assert (name, "restarts its pass" in str(warning)) == ("stream", True)  # noqa: PT017
    else:
        assert samples(seen + list(loader)) == expected


@pytest.mark.parametrize("taken", [0, 2])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name in START_WORKERS else name for name in LOADERS]
)
def test_no_batch_is_lost_in_silence(name, taken):
    build, step = LOADERS[name]
    expected, went_on = samples(list(build())), 0
    for number in itertools.count(0, step):
        loader = build()
        batches = iter(loader)
        seen = list(itertools.islice(batches, taken))
        was_interrupted, given = interrupted_next(batches, number)
        seen += given
        state = loader.state_dict()
        try:
            assert samples(seen + list(batches)) == expected, number
            went_on += 1
        except RuntimeError as error:
            assert "Iterate over the loader again" in str(error)  # noqa: PT017
        if not was_interrupted:
            break
        assert_resumes(name, build(), state, seen, expected)
    assert number > 0
    assert went_on > (0 if "stream" in name else number / step / 2)


@pytest.mark.many_cases
@pytest.mark.parametrize("taken", [0, 2])
@pytest.mark.parametrize("name", LOADERS)
def test_a_state_from_a_signals_handler_loses_no_batch(name, taken):
    def handler(frame, event, _):
        if not frame.f_code.co_filename.startswith(SOURCE) or os.getpid() != pid:
            return None
        if event == "call":  # where a handler can run
            states.append(loader.state_dict())
        return handler

    build, _ = LOADERS[name]
    expected, loader, states, pid = samples(list(build())), build(), [], os.getpid()
    batches = iter(loader)
    seen = list(itertools.islice(batches, taken))
    sys.settrace(handler)
    try:
        next(batches, None)
    finally:
        sys.settrace(None)
    assert states
    for state in {state["content"]: state for state in states}.values():
        assert_resumes(name, build(), state, seen, expected)


def noisy(**options):
    stored = random.Random(0)
    dataset = Apply(SIZE // 2, lambda index: torch.tensor([index, stored.random(), torch.rand(())]))
    return unstall.DataLoader(dataset, 2, generator=seeded(), **options)


# Each has the number of batches before the interrupted call, and the step between the lines that are tried.
RANDOM_LOADERS = {
    "a new shuffle in mid-epoch": (
        lambda: unstall.DataLoader(Apply(6), 2, True, generator=seeded(), steps_per_epoch=5),
        3,
        1,
    ),
    "the same with workers": (lambda: noisy(shuffle=True, num_workers=1, steps_per_epoch=5), 3, 211),
    "torch's mode": (lambda: noisy(num_workers=2, mode="torch"), 1, 23),
    "fixed noise": (lambda: noisy(num_workers=1), 2, 23),
    "persistent, in mid-epoch": (lambda: noisy(num_workers=2, mode="torch", persistent_workers=True), 1, 23),
    "persistent, at the end": (lambda: noisy(num_workers=2, mode="torch", persistent_workers=True), 3, 11),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RANDOM_LOADERS)
def test_going_on_gives_the_order_and_the_draws_of_an_unbroken_run(name):
    build, taken, step = RANDOM_LOADERS[name]
    unbroken, went_on = build(), 0
    expected = [batch.tolist() for _ in range(2) for batch in unbroken]
    for number in itertools.count(0, step):
        loader = build()
        batches = iter(loader)
        seen = list(itertools.islice(batches, taken))
        was_interrupted, given = interrupted_next(batches, number)
        if not was_interrupted:
            break
        try:
            assert [batch.tolist() for batch in (*seen, *given, *batches, *loader)] == expected, number
            went_on += 1
        except RuntimeError as error:
            assert "Iterate over the loader again" in str(error)  # noqa: PT017
        except UserWarning as warning:  # the sampler was interrupted while it was read ahead, beyond the epoch
            assert "the rest of its pass is left out" in str(warning)  # noqa: PT017
    assert went_on > number / step / 2


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("taken", [0, 2])
def test_prefetch_loses_no_batch(taken, device):
    for number in itertools.count():
        with unstall.prefetch(range(SIZE), device=device) as source:
            batches = iter(source)
            seen = list(itertools.islice(batches, taken))
            was_interrupted, given = interrupted_next(batches, number)
            assert seen + given + list(batches) == list(range(SIZE)), number
        if not was_interrupted:
            break
    assert number > 10


def test_ctrl_c_as_prefetch_begins_to_wait_is_a_keyboard_interrupt():
    def interrupt(frame, event, _):
        if frame.f_code is not threading.Condition.wait.__code__:
            return None
        if event == "line" and "saved_state" in frame.f_locals:  # it has just released the lock
            raise KeyboardInterrupt
        return interrupt

    may_load = threading.Event()
    with unstall.prefetch(may_load.wait(10) for _ in range(2)) as source:
        batches = iter(source)
        sys.settrace(interrupt)
        try:
            with pytest.raises(KeyboardInterrupt):
                next(batches)
        finally:
            sys.settrace(None)
        may_load.set()
        assert list(batches) == [True, True]


def test_a_generator_that_ctrl_c_ended_does_not_pass_for_the_end_of_a_stream():
    class Interrupted(data.IterableDataset):
        def __iter__(self):
            yield 0
            raise KeyboardInterrupt

    batches = iter(unstall.DataLoader(Interrupted(), None))
    with pytest.raises(KeyboardInterrupt):
        list(batches)
    with pytest.raises(RuntimeError, match="cannot go on"):
        next(batches)


def test_the_epoch_after_an_interrupted_sampler_is_whole():
    class Once(data.Sampler):
        raised = False

        def __iter__(self):
            yield 0
            if not self.raised:
                self.raised = True
                raise KeyboardInterrupt
            yield 1

    loader = unstall.DataLoader(Apply(2), None, sampler=Once(), steps_per_epoch=4)
    with contextlib.suppress(KeyboardInterrupt):
        list(loader)
    with pytest.warns(UserWarning, match="the rest of its pass is left out"):
        assert list(loader) == [0, 1, 0, 1]


def test_ctrl_c_does_not_hide_the_exception_that_it_interrupts(monkeypatch):
    batches = iter(unstall.DataLoader(Apply(2, lambda index: 1 // index), None))
    with monkeypatch.context() as patch:
        patch.setattr("unstall._iterator.iterator._is_daemon_at_exit", mock.Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            next(batches)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == [1]


def test_the_epoch_after_an_interrupted_stream_warns_that_it_begins_again():
    class Once(data.IterableDataset):
        raised = False

        def __iter__(self):
            yield 0
            if not self.raised:
                self.raised = True
                raise KeyboardInterrupt
            yield from range(1, 8)

    loader = unstall.DataLoader(Once(), None, steps_per_epoch=3)
    with pytest.raises(KeyboardInterrupt):
        list(loader)
    with pytest.warns(UserWarning, match="the rest of its pass is left out"):
        assert list(loader) == [0, 1, 2]
    assert list(loader) == [3, 4, 5]
