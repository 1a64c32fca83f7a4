"""An epoch's log of bad samples warns once, and raises past its limit."""

import pytest

from unstall._iterator.bad_samples import BadSample, BadSampleLog

from unit.iterator.builders import settings_of


def log_of(*arguments, steps=None, on_error="skip", **options):
    return BadSampleLog(settings_of(*arguments, on_error=on_error, **options), steps)


def failures(*indices):
    return [(index, ValueError(f"bad {index}\nsecond line")) for index in indices]


@pytest.mark.parametrize(("on_error", "outcome"), [("skip", "skipped"), ("replace", "replaced")])
def test_only_the_first_sample_is_warned_of_and_all_are_listed(on_error, outcome):
    log = log_of(range(8), on_error=on_error, max_errors=3)
    bad = failures(5, 2, 7)
    with pytest.warns(UserWarning, match="A bad sample") as caught:
        log.add(bad[:2])
    log.add(bad[2:])
    assert [str(warning.message) for warning in caught] == [
        f"A bad sample was {outcome}: dataset index 5 raised ValueError: 'bad 5'. "
        "loader.bad_samples lists those of this epoch."
    ]
    assert log.samples == bad
    assert {type(sample) for sample in log.samples} == {BadSample}


def test_too_many_raise_from_the_latest_error_and_are_listed_all_the_same():
    log = log_of(range(8), max_errors=1)
    bad = failures(3, 4)
    with pytest.raises(RuntimeError, match=r"had 2 bad samples, and max_errors is 1\. .* index 4;") as raised:
        log.add(bad)
    assert raised.value.__cause__ is bad[1][1]
    assert log.samples == bad


def test_a_limit_of_zero_admits_none():
    with pytest.raises(RuntimeError, match="max_errors is 0"):
        log_of(range(1000), max_errors=0).add(failures(1))


@pytest.mark.parametrize(
    ("size", "options", "limit"),
    [
        pytest.param(8, {}, 1, id="rounded up"),
        pytest.param(250, {"batch_size": 10}, 3, id="a hundredth of the samples"),
        pytest.param(250, {"batch_size": None}, 3, id="unbatched"),
        pytest.param(50_000, {}, 100, id="at most a hundred"),
        pytest.param(5000, {"sampler": range(400)}, 4, id="of what the sampler gives"),
        pytest.param(500, {"batch_sampler": [[0], [1]]}, 5, id="of the dataset, where only batches are counted"),
        pytest.param(8, {"batch_size": 10, "steps": 60}, 6, id="of an epoch's steps"),
        pytest.param(8, {"sampler": iter(range(8))}, 100, id="no length"),
    ],
)
def test_the_default_limit(size, options, limit):
    with pytest.raises(RuntimeError, match=rf"max_errors is {limit}\."):
        log_of(range(size), **options).add(failures(*range(101)))
