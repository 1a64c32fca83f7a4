"""What a fetcher makes of bad samples, and of positions at which workers have died."""

import pytest

from unstall._errors import Raised, UserCodeError
from unstall._transport.messages import BatchSpec
from unstall._transport.status import AT_ONCE, BATCH, POSITION
from unstall._worker.fetching.fetcher import Fetcher


class Tens:
    """Each sample is ten times its key. Negative keys are bad."""

    def __init__(self, error_type=ValueError):
        self.error_type = error_type
        self.calls = []

    def __getitem__(self, key):
        self.calls.append(key)
        if key < 0:
            raise self.error_type(f"no sample {key}")
        return 10 * key


class TensAtOnce(Tens):
    def __getitems__(self, keys):
        self.calls.append(keys)
        if min(keys) < 0:
            raise self.error_type("a bad batch")
        return [10 * key for key in keys]


def load(fetcher, keys, replacements=(), seed=0, batch=0, preloaded=None):
    """The samples, their keys, and the keys of the bad ones."""
    bad = []
    samples, used_keys = fetcher.load(BatchSpec(3, 100, keys, replacements, seed), batch, preloaded, bad)
    return samples, used_keys, [key for key, _ in bad]


def test_raise_stops_at_the_first_bad_sample_and_names_it():
    dataset = Tens()
    with pytest.raises(UserCodeError) as raised:
        load(Fetcher(dataset, True, "raise"), [1, -2, 3])
    assert (str(raised.value.error), raised.value.doing) == ("no sample -2", "loading dataset index -2")
    assert dataset.calls == [1, -2]


def test_without_batching_the_key_and_the_sample_are_bare():
    assert load(Fetcher(Tens(), False, "raise"), 4) == (40, 4, [])


def test_skip_leaves_bad_samples_out():
    assert load(Fetcher(Tens(), True, "skip"), [1, -2, 3], replacements=[7]) == ([10, 30], [1, 3], [-2])


def test_skip_fills_a_batch_that_has_no_good_sample():
    assert load(Fetcher(Tens(), True, "skip"), [-1, -2], replacements=[7]) == ([70, 70], [7, 7], [-1, -2])


def test_replace_puts_a_sample_of_another_batch_in_the_same_position():
    assert load(Fetcher(Tens(), True, "replace"), [1, -2, 3], replacements=[7]) == ([10, 70, 30], [1, 7, 3], [-2])


def test_replace_falls_back_on_the_batchs_own_samples():
    assert load(Fetcher(Tens(), True, "replace"), [1, -2], replacements=[-7, -8]) == ([10, 10], [1, 1], [-2])


def test_the_seed_chooses_the_replacement():
    def choices():
        fetcher = Fetcher(Tens(), True, "replace")
        return [load(fetcher, [-1], replacements=[5, 6, 7], seed=seed)[1][0] for seed in range(20)]

    assert choices() == choices()
    assert set(choices()) == {5, 6, 7}


def test_having_no_replacement_is_an_error_that_names_the_first_bad_sample():
    with pytest.raises(UserCodeError) as raised:
        load(Fetcher(Tens(), True, "replace"), [-1, -2], replacements=[-7])
    assert "No good sample was found to replace dataset index -1" in str(raised.value.error)
    assert str(raised.value.error.__cause__) == "no sample -1"


@pytest.mark.parametrize("dataset_type", [Tens, TensAtOnce])
def test_a_lack_of_memory_is_never_skipped(dataset_type):
    with pytest.raises(UserCodeError) as raised:
        load(Fetcher(dataset_type(MemoryError), True, "skip"), [1, -2])
    assert type(raised.value.error) is MemoryError


def test_getitems_is_called_for_single_samples_only_to_find_the_bad_ones():
    dataset = TensAtOnce()
    assert load(Fetcher(dataset, True, "skip"), [1, -2, 3]) == ([10, 30], [1, 3], [-2])
    assert dataset.calls == [[1, -2, 3], [1], [-2], [3], [1, 3]]


def test_only_a_replacement_is_loaded_when_the_samples_were_loaded_elsewhere():
    dataset = Tens()
    preloaded = ["one", Raised(UserCodeError(ValueError(), "loading"))]
    loaded = load(Fetcher(dataset, True, "replace"), [1, 2], replacements=[7], preloaded=preloaded)
    assert loaded == (["one", 70], [1, 7], [2])
    assert dataset.calls == [7]


def test_each_call_is_prepared_with_its_purpose_and_its_position_in_the_pass():
    prepared = []
    fetcher = Fetcher(Tens(), True, "replace", prepare_call=lambda *arguments: prepared.append(arguments))
    load(fetcher, [1, -2], replacements=[7])
    first, second, (purpose, _, key) = prepared
    assert (first, second) == (("sample", 100, 1), ("sample", 101, -2))
    assert (purpose, key) == ("spare", 7)


def test_the_thread_status_shows_the_sample_that_failed():
    thread_status = [0, 0, 0]
    with pytest.raises(UserCodeError):
        load(Fetcher(Tens(), True, "raise", thread_status=thread_status), [1, 2, -3, 4], batch=5)
    assert (thread_status[BATCH], thread_status[POSITION]) == (5, 2)


def test_a_poisoned_position_raises_without_calling_the_dataset():
    dataset = Tens()
    with pytest.raises(UserCodeError) as raised:
        load(Fetcher(dataset, True, "raise", poisoned={(0, 1): "it killed two workers"}), [1, 2, 3])
    assert (str(raised.value.error), raised.value.doing) == ("it killed two workers", "loading dataset index 2")
    assert dataset.calls == [1]


def test_a_poisoned_position_is_skipped_in_its_own_batch_only():
    fetcher = Fetcher(Tens(), True, "skip", poisoned={(1, 0): "it killed two workers"})
    assert load(fetcher, [1, 2], batch=0) == ([10, 20], [1, 2], [])
    assert load(fetcher, [1, 2], batch=1) == ([20], [2], [1])


def test_a_poisoned_replacement_gives_way_to_the_next():
    dataset = Tens()
    fetcher = Fetcher(dataset, True, "replace", poisoned={(0, 2): "it killed two workers"})
    assert load(fetcher, [1, -2], replacements=[7]) == ([10, 10], [1, 1], [-2])
    assert 7 not in dataset.calls


def test_a_poisoned_call_of_getitems_is_made_again_sample_by_sample():
    dataset = TensAtOnce()
    fetcher = Fetcher(dataset, True, "skip", poisoned={(0, AT_ONCE): "it crashed", (0, 1): "it crashed"})
    assert load(fetcher, [1, 2, 3]) == ([10, 30], [1, 3], [2])
    assert dataset.calls == [[1], [3], [1, 3]]
