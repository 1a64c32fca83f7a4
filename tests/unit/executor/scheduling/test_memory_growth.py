"""When a worker's memory counts as growing, and when replacing it pays."""

from unstall._executor.scheduling.memory_growth import MemoryGrowth

MB = 1 << 20


def first_replacement(growth, size_at, start_seconds=0.1, batch_bytes=0, samples_at=lambda _: 10):
    """The age at which a worker is replaced, with a reading each quarter of a second. None if it never is."""
    growth.observe_task(0, 10, 1.0, is_first=True)
    for quarter in range(1, 4000):
        age = quarter / 4
        growth.observe_task(0, samples_at(age), 0.25, is_first=False)
        if growth.observe(0, age, size_at(age), batch_bytes) and growth.is_worth_replacing(0, age, start_seconds):
            growth.note_replacement(0)
            return age
    return None


def test_a_leak_is_ended_as_soon_as_that_costs_little():
    growth = MemoryGrowth()
    assert [first_replacement(growth, lambda age: 40 * MB * age) for _ in range(3)] == [5, 5, 5]
    assert first_replacement(growth, lambda age: 40 * MB * age, start_seconds=2) == 100


def test_a_slow_leak_is_ended_once_it_is_large():
    assert 45 <= first_replacement(MemoryGrowth(), lambda age: MB * age) < 60


def test_memory_that_is_needed_at_once_is_no_growth():
    assert first_replacement(MemoryGrowth(), lambda age: 900 * MB * min(age, 1)) is None


def test_a_large_batch_in_hand_is_no_growth():
    assert first_replacement(MemoryGrowth(), lambda age: 100 * MB * (age > 20), batch_bytes=40 * MB) is None


def test_a_worker_that_gets_quicker_as_it_grows_is_filling_a_cache():
    assert first_replacement(MemoryGrowth(), lambda age: 40 * MB * age, samples_at=lambda age: int(40 * age)) is None


def test_replacing_waits_longer_once_a_new_worker_has_regrown_at_once():
    growth = MemoryGrowth()
    assert first_replacement(growth, lambda age: 40 * MB * age) == 5
    assert first_replacement(growth, lambda age: 200 * MB + 40 * MB * age) == 10


def test_growth_is_steady_only_if_it_comes_in_several_steps():
    def is_steady(megabytes):
        growth = MemoryGrowth()
        for age, size in enumerate(megabytes, start=1):
            growth.observe(0, age, size * MB, batch_bytes=0)
        return growth.has_grown_steadily(0)

    assert not is_steady([100, 250, 410, 412, 411, 415])  # an import
    assert not is_steady([100, 300, 100, 300, 100, 300, 100, 300])
    assert is_steady(range(100, 250, 10))
