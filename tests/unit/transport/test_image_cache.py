"""The image cache's shared file."""

import multiprocessing
import sys

import pytest
import xxhash

from unstall._transport import image_cache
from unstall._transport.files import SharedFile
from unstall._transport.image_cache import ImageCache, make_image_cache
from unstall._transport.memory import view_of

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no image cache")


def entry(number):
    key = xxhash.xxh3_128_digest(str(number).encode())
    return key, key * (1 + number % 50)


def opened(max_bytes):
    cache = ImageCache(max_bytes)
    assert cache.open() is None
    return cache


def held(cache, count):
    """The numbers of the entries that it has. It checks their pixels."""
    numbers = []
    for number in range(count):
        key, pixels = entry(number)
        address = cache.find(key, len(pixels))
        if address is not None:
            assert view_of(address, len(pixels)) == pixels
            numbers.append(number)
    return numbers


@pytest.mark.parametrize(("max_bytes", "count"), [(1, 0), (100, 1), (10_000, 32)])
def test_it_stops_admitting_when_it_is_full(max_bytes, count):
    cache = opened(max_bytes)
    for number in range(50):
        cache.put(*entry(number))
    assert held(cache, 50) == list(range(count))
    assert cache.why_no_room(800) == "it is full"


def fill(cache, numbers):
    for number in numbers:
        cache.put(*entry(number))


def test_processes_fill_it_at_once():
    cache = opened(4_000_000)
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=fill, args=(cache, range(start, 3000, 2))) for start in (0, 1, 0, 1)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert len(held(cache, 3000)) > 2900  # a race between two writers may lose an entry


@pytest.mark.parametrize("failing_write", range(4))
def test_a_writer_may_stop_at_any_point(monkeypatch, failing_write):
    cache = opened(5000)
    fill(cache, [0])
    writes = iter(range(9))
    write = SharedFile.write

    def stop_once(*given):
        if next(writes) == failing_write:
            raise KeyboardInterrupt
        write(*given)

    monkeypatch.setattr(SharedFile, "write", stop_once)
    with pytest.raises(KeyboardInterrupt):
        fill(cache, [1])
    fill(cache, [2])
    assert held(cache, 3) == [0, 2]


def test_nothing_is_admitted_without_a_lock(monkeypatch):
    monkeypatch.setattr(SharedFile, "_set_lock", lambda *_, locked: None)
    cache = opened(5000)
    fill(cache, [0])
    assert held(cache, 1) == []


def test_it_leaves_the_system_some_memory(monkeypatch):
    monkeypatch.setattr(image_cache, "free_bytes", lambda: 1000)
    monkeypatch.setattr(image_cache, "_MEMORY_CHECK_BYTES", 1024)
    cache = opened(100_000)
    fill(cache, range(50))
    assert held(cache, 50) == list(range(7))
    assert "short of memory" in cache.why_no_room(1)


def test_a_size_that_the_system_refuses_gets_a_warning():
    with pytest.warns(UserWarning, match="has no effect"):
        assert make_image_cache(10**30) is None
