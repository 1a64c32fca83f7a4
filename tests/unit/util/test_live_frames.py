"""Reading another thread's frames runs no finalizer or collection, which could let that thread return meanwhile."""

import contextlib
import gc
import queue
import threading
import traceback
import weakref

import pytest

from unstall._util.live_frames import LocalsReader, current_stacks


class Value:
    pass


@contextlib.contextmanager
def holding_thread():
    """Yields the id of a thread, and a function that gives a new value to its variable `held`."""
    values = queue.Queue()

    def hold():
        while (held := values.get()) is not None:  # noqa: F841
            values.task_done()

    def give(value):
        values.put(value)
        values.join()

    thread = threading.Thread(target=hold)
    thread.start()
    try:
        give(0)
        yield thread.ident, give
    finally:
        values.put(None)
        thread.join()


def frame_of_hold(thread):
    return next(frame for frame in current_stacks()[thread] if frame.f_code.co_name == "hold")


def test_stacks_are_those_of_the_other_threads_innermost_first():
    with holding_thread() as (thread, _):
        stacks = current_stacks()
    names = [frame.f_code.co_name for frame in stacks[thread]]
    assert names.index("hold") < names.index("run")
    assert threading.get_ident() not in stacks


def test_a_read_frees_no_value_of_the_read_before():
    reader = LocalsReader()
    freed_in = []
    with holding_thread() as (thread, give):
        give(Value())
        first = weakref.ref(reader.read(frame_of_hold(thread), "held"))
        weakref.finalize(first(), lambda: freed_in.extend(frame.name for frame in traceback.extract_stack()))
        give(2)
        reader.keep_only(current_stacks().values())
        assert reader.read(frame_of_hold(thread), "held") == 2
    assert "read" in freed_in
    assert "_without_collection" not in freed_in


def test_the_values_of_a_frame_that_has_returned_are_released():
    reader = LocalsReader()
    with holding_thread() as (thread, give):
        give(Value())
        value = weakref.ref(reader.read(frame_of_hold(thread), "held"))
    assert value() is not None
    reader.keep_only(current_stacks().values())
    assert value() is None


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_collector_is_left_as_it_was(is_enabled):
    if not is_enabled:
        gc.disable()
    try:
        current_stacks()
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()


@pytest.mark.slow
def test_busy_threads_can_be_read_while_collections_release_the_gil(run):
    program = """
        import gc, sys, threading, time
        from unstall._util.live_frames import LocalsReader, current_stacks

        class Slow:
            def __del__(self):
                time.sleep(0)

        def recurse(depth):
            for _ in range(2):
                value = Slow()
            return depth and recurse(depth - 1)

        def work():
            while not done.is_set():
                recurse(5)

        gc.callbacks.append(lambda *_: time.sleep(0))
        gc.set_threshold(5)
        sys.setswitchinterval(1e-5)
        done, reader = threading.Event(), LocalsReader()
        threading.Thread(target=work).start()
        for _ in range(3000):
            stacks = current_stacks()
            reader.keep_only(stacks.values())
            for stack in stacks.values():
                for frame in stack:
                    reader.read(frame, "depth")
        done.set()
    """
    assert run(program).returncode == 0
