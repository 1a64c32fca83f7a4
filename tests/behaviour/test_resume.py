"""A run that is saved and resumed is the unbroken run."""

import contextlib
import copy
import io
import itertools
import json
import random
from collections import OrderedDict, deque

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed import checkpoint
from torch.utils import data

import unstall
from unstall._util import typed_json as _text

import streams
from paths import SAVED
from toys import Apply, Diary, draws, plain, slowly


class NumPyShuffle(data.Sampler):
    """Of a type that the loader does not know, and with a generator that runs on from epoch to epoch."""

    def __init__(self, size, seed):
        self.size, self.rng = size, np.random.default_rng(seed)

    def __iter__(self):
        return iter(self.rng.permutation(self.size).tolist())


class Counting(data.Sampler):
    """Advances its own epoch when it runs out, as Accelerate's does."""

    def __init__(self, size):
        self.size, self.epoch = size, 0

    def __len__(self):
        return self.size

    def __iter__(self):
        yield from random.Random(self.epoch).sample(range(self.size), self.size)
        self.epoch += 1


class Jitter(data.Dataset):
    def __init__(self, size):
        self.size, self.rng = size, np.random.default_rng(5)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index + self.rng.random()


def seeded(seed):
    return torch.Generator().manual_seed(seed)


ORDERS = {
    "sequential": lambda size, seed: {},
    "shuffle": lambda size, seed: {"shuffle": True},
    "generator": lambda size, seed: {"shuffle": True, "generator": seeded(seed)},
    "replacement": lambda size, seed: {"sampler": data.RandomSampler(range(size), True, 70, seeded(seed))},
    "weighted": lambda size, seed: {"sampler": data.WeightedRandomSampler([1.0] * size, size)},
    "distributed": lambda size, seed: {"sampler": data.DistributedSampler(range(size), 2, 1)},
    "unknown": lambda size, seed: {"sampler": NumPyShuffle(size, seed)},
    "counting": lambda size, seed: {"sampler": Counting(size)},
}
DATASETS = {"draws": lambda size: Apply(size, draws), "tensor": torch.arange, "stored": Jitter}


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def global_states():
    return torch.get_rng_state(), random.getstate(), np.random.get_state()


def restore(states):
    torch.set_rng_state(states[0])
    random.setstate(states[1])
    np.random.set_state(states[2])


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def train(loader, first_epoch=0):
    """Yields the epoch, whether it is over, and each batch with a draw such as dropout makes."""
    for number in itertools.count(first_epoch):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(number)
        steps = 0
        for steps, batch in enumerate(loader, 1):  # noqa: B007
            yield number, (plain(batch), torch.rand(()).item())
        assert steps, "an empty epoch"


def check_resume(build, resume, taken, more):
    seed_all(0)
    loader = build(0)
    run = train(loader)
    before = list(itertools.islice(run, taken))
    state, states = through_a_file(loader.state_dict()), global_states()
    expected = list(itertools.islice(run, more))
    seed_all(1)
    resumed = resume(99)
    resumed.load_state_dict(state)
    assert resumed.state_dict() == state
    restore(states)
    first_epoch = expected[0][0] if hasattr(loader.sampler, "set_epoch") or not before else 0
    assert [step for _, step in itertools.islice(train(resumed, first_epoch), more)] == [step for _, step in expected]


@given(
    order=st.sampled_from(sorted(ORDERS)),
    dataset=st.sampled_from(sorted(DATASETS)),
    size=st.sampled_from([7, 8, 24]),
    taken=st.integers(0, 14),
    workers=st.sampled_from([(0, 0), (1, 2), (2, 1), (2, 2)]),
    persistent=st.sampled_from([None, True, False]),
    steps=st.sampled_from([None, None, 2, 5]),
    torch_mode=st.booleans(),
)
@pytest.mark.filterwarnings("ignore::unstall.DataWarning")
def test_the_rest_of_the_run_is_exact(order, dataset, size, taken, workers, persistent, steps, torch_mode):
    if torch_mode or (dataset, order) == ("stored", "sequential"):  # each worker has a random state of its own
        workers = workers[0], workers[0]
    if order == "counting" and steps:
        steps = None

    def builder(count):
        return lambda seed: unstall.DataLoader(
            DATASETS[dataset](size),
            4,
            num_workers=count,
            persistent_workers=persistent if count else None,
            steps_per_epoch=steps,
            mode="torch" if torch_mode else "shared",
            **ORDERS[order](size, seed),
        )

    check_resume(*map(builder, workers), taken, 14)


@pytest.mark.many_cases
@pytest.mark.parametrize("taken", [0, 1, 6, 7])
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("workers", [0, 2])
def test_each_order_resumes_at_each_kind_of_place(order, taken, workers):
    def build(seed):
        return unstall.DataLoader(Apply(24, draws), 4, num_workers=workers, **ORDERS[order](24, seed))

    check_resume(build, build, taken, 14)


def shuffled(dataset=None, workers=2, seed=0, batch_size=4, **options):
    dataset = Apply(24, draws) if dataset is None else dataset
    return unstall.DataLoader(dataset, batch_size, True, num_workers=workers, generator=seeded(seed), **options)


def saved_after(loader, count):
    """The state after so many batches, and the rest of that epoch."""
    epoch = iter(loader)
    for _ in range(count):
        next(epoch)
    return loader.state_dict(), [plain(batch) for batch in epoch]


def loaded(loader, state):
    loader.load_state_dict(state)
    return loader


def rest(loader):
    return [plain(batch) for batch in loader]


def test_no_consumed_sample_is_loaded_again(tmp_path):
    state, expected = saved_after(shuffled(Apply(24)), 4)
    diary = Diary(tmp_path / "loads")
    assert rest(loaded(shuffled(Apply(24, diary.write), persistent_workers=False), state)) == expected
    assert sorted(diary.read()) == sorted(index for batch in expected for index in batch[3])


def test_the_global_generator_is_left_to_the_user():
    state, expected = saved_after(unstall.DataLoader(Apply(24, draws), 4, True, num_workers=2), 2)
    before = torch.get_rng_state()
    assert rest(loaded(unstall.DataLoader(Apply(24, draws), 4, True, num_workers=3), state)) == expected
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("taken", [2, 6])
def test_an_iterator_that_is_never_used_costs_nothing(taken):
    first = shuffled()
    state, expected = saved_after(first, taken)
    second = loaded(shuffled(seed=9), state)
    iter(second)
    assert rest(second) == (expected or rest(first))


def test_a_resumed_run_can_be_saved_and_resumed():
    state, expected = saved_after(shuffled(), 1)
    for taken in (0, 2, 1):
        state, remaining = saved_after(loaded(shuffled(seed=taken), state), taken)
        expected = expected[taken:]
        assert remaining == expected


def test_loading_rewinds_a_loader_that_is_running():
    loader = shuffled()
    state, expected = saved_after(loader, 3)
    following = rest(loader)
    next(iter(loader))
    assert (rest(loaded(loader, state)), rest(loader)) == (expected, following)


def test_a_peek_through_another_iterator_does_not_move_the_place():
    loader = shuffled()
    epoch = iter(loader)
    next(epoch), next(iter(loader)), next(epoch)
    assert rest(loaded(shuffled(), loader.state_dict())) == rest(epoch)


@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": 6}, {"threads_per_worker": 2}])
def test_a_batch_that_ctrl_c_interrupts_is_not_counted(options):
    def interrupt(index):
        if index == 9:
            raise KeyboardInterrupt
        return index

    loader, seen = unstall.DataLoader(Apply(24, interrupt), 4, **options), []
    with pytest.raises(KeyboardInterrupt):
        seen.extend(loader)
    seen += loaded(unstall.DataLoader(Apply(24), 4, **options), loader.state_dict())
    assert torch.cat(seen).tolist() == list(range(24))


@pytest.mark.parametrize("mode", ["shared", "torch"])
def test_ctrl_c_after_a_batch_was_counted_loses_none(monkeypatch, mode):
    def interrupt(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    loader = unstall.DataLoader(Apply(40), 4, num_workers=2, mode=mode)
    epoch = iter(loader)
    seen = [next(epoch)]
    monkeypatch.setattr("unstall._executor.delivery.Delivery.open", interrupt)
    with pytest.raises(KeyboardInterrupt):
        next(epoch)
    resumed = loaded(unstall.DataLoader(Apply(40), 4, num_workers=2, mode=mode), loader.state_dict())
    assert torch.cat([*seen, *epoch]).tolist() == torch.cat([*seen, *resumed]).tolist() == list(range(40))


def test_ctrl_c_in_the_sampler_never_passes_for_the_end_of_the_epoch():
    def indices():
        yield 0
        raise KeyboardInterrupt

    epoch = iter(unstall.DataLoader(Apply(4), None, sampler=indices()))
    with pytest.raises(KeyboardInterrupt):
        list(epoch)
    with pytest.raises(RuntimeError, match="interrupted the sampler"):
        next(epoch)


def test_torchs_mode_with_other_workers_keeps_the_order_and_warns():
    state, expected = saved_after(shuffled(Apply(24), mode="torch"), 3)
    with pytest.warns(UserWarning, match="random draws differ"):
        assert rest(loaded(shuffled(Apply(24), workers=1, mode="torch"), state)) == expected


def sharded(rank=0, replicas=2):
    sampler = data.DistributedSampler(range(24), replicas, rank)
    return unstall.DataLoader(Apply(24, draws), 2, sampler=sampler, num_workers=1, generator=seeded(0))


def in_epoch(loader, epoch):
    loader.sampler.set_epoch(epoch)
    return loader


def test_one_state_serves_every_rank():
    (state, _), (other, expected) = (saved_after(in_epoch(sharded(rank), 3), 2) for rank in (0, 1))
    assert rest(loaded(sharded(1), state)) == expected == rest(loaded(sharded(1), other))


@pytest.mark.parametrize("late", [False, True], ids=["before iter", "after iter"])
@pytest.mark.parametrize(("epoch", "batches"), [(3, 4), (4, 6)])
def test_set_epoch_decides_whether_the_pass_goes_on(late, epoch, batches):
    first = in_epoch(sharded(), 3)
    state, remaining = saved_after(first, 2)
    second = loaded(sharded(), state)
    iterator = iter(second) if late else second
    second.sampler.set_epoch(epoch)
    found = rest(iterator)
    assert (len(found), found) == (batches, remaining if epoch == 3 else rest(in_epoch(first, 4)))


def test_a_sampler_with_another_seed_is_warned_of():
    state, _ = saved_after(sharded(), 2)
    loader = loaded(sharded(), state)
    loader.sampler.seed = 1
    with pytest.warns(UserWarning, match="did not give the saved pass again"):
        iter(loader)


def test_an_earlier_epoch_is_warned_of():
    state, _ = saved_after(in_epoch(sharded(), 3), 2)
    with pytest.warns(UserWarning, match=r"epoch 3, but set_epoch\(0\)"):
        assert len(rest(in_epoch(loaded(sharded(), state), 0))) == 6


def test_batches_out_of_order_are_neither_lost_nor_repeated():
    def build():
        late = slowly(seconds=0.1)
        return unstall.DataLoader(Apply(12, lambda i: i or late(i)), None, num_workers=2, in_order=False)

    first = build()
    before = list(itertools.islice(first, 3))
    assert sorted(before + list(loaded(build(), first.state_dict()))) == list(range(12))


def test_a_sampler_that_cannot_be_replayed_is_warned_of():
    class InPlace(data.Sampler):
        def __init__(self):
            self.indices = list(range(24))

        def __iter__(self):
            random.shuffle(self.indices)
            return iter(self.indices)

    first = unstall.DataLoader(Apply(24), 4, sampler=InPlace())
    rest(first)
    second = loaded(unstall.DataLoader(Apply(24), 4, sampler=InPlace()), saved_after(first, 2)[0])
    with pytest.warns(UserWarning, match="did not give the saved pass again"):
        assert len(rest(second)) == 4


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (lambda: shuffled(Apply(25)), "dataset length was 24 and is 25"),
        (lambda: shuffled(batch_size=3), "batch size was 4 and is 3"),
        (lambda: unstall.DataLoader(Apply(24), 4), "sampler was RandomSampler and is SequentialSampler"),
        (sharded, "world size was 1 and is 2"),
    ],
)
def test_another_shape_is_refused_in_mid_pass_only(other, words):
    with pytest.raises(ValueError, match=words):
        other().load_state_dict(saved_after(shuffled(), 2)[0])
    loader = loaded(other(), saved_after(shuffled(), 6)[0])
    assert len(rest(loader)) == len(loader)


@pytest.mark.many_cases
@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda state: None, "not the state.*NoneType"),
        (lambda state: {"_num_yielded": 3}, "not the state.*_num_yielded"),
        (lambda state: state | {"version": 4}, "version 4, from a newer unstall"),
        (lambda state: state | {"version": torch.ones(2)}, "damaged"),
        (lambda state: state | {"content": state["content"][:-9]}, "damaged"),
        (lambda state: state | {"content": state["content"].replace('"delivered",2', '"delivered",3')}, "damaged"),
        (lambda state: {key: state[key] for key in ("format", "version")}, "damaged"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(spoil, words):
    state, _ = saved_after(shuffled(seed=4), 2)
    loader = shuffled()
    with pytest.raises(ValueError, match=words):
        loader.load_state_dict(spoil(state))
    assert rest(loader) == rest(shuffled())


class Lines(data.IterableDataset):
    """Each worker reads its own lines, in an order that it draws. It rewinds itself at the end."""

    def __init__(self):
        self.place = self.passes = 0

    def __iter__(self):
        info = data.get_worker_info()
        lines = [100 * info.id + line for line in range(3 + 4 * info.id)] if info else list(range(8))
        if info:
            random.shuffle(lines)
        while self.place < len(lines):
            self.place += 1
            yield lines[self.place - 1] + 1000 * self.passes
        self.place, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"place": np.int64(self.place), "passes": self.passes}

    def load_state_dict(self, state):
        self.place, self.passes = int(state["place"]), state["passes"]


def arrow_stream():
    datasets = pytest.importorskip("datasets")
    return datasets.Dataset.from_dict({"x": list(range(21))}).to_iterable_dataset(num_shards=3)


def shuffled_arrow_stream():
    return arrow_stream().shuffle(seed=1, buffer_size=1)


@pytest.mark.many_cases
@pytest.mark.parametrize("taken", [0, 1, 3, 4, 6, 9])
@pytest.mark.parametrize(
    ("stream", "size", "options"),
    [
        (Lines, 2, {}),
        (Lines, 2, {"num_workers": 2}),
        (Lines, 2, {"num_workers": 2, "persistent_workers": True}),
        (Lines, 2, {"num_workers": 2, "steps_per_epoch": 4}),
        (arrow_stream, 4, {}),
        (shuffled_arrow_stream, 4, {"num_workers": 2}),
        (arrow_stream, 4, {"num_workers": 2, "persistent_workers": True}),
    ],
)
def test_a_stream_resumes_through_its_own_state(stream, size, options, taken):
    def build(seed):
        return unstall.DataLoader(stream(), size, generator=seeded(seed), **options)

    repeats_first_shuffle = (stream, taken) == (shuffled_arrow_stream, 6)  # nothing calls its set_epoch
    with pytest.warns(UserWarning, match="same shuffle") if repeats_first_shuffle else contextlib.nullcontext():
        check_resume(build, build, taken, 14)


class StoredNoise:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.generator.integers(1000)


@pytest.mark.parametrize("rewinds", [False, True])
@pytest.mark.parametrize("opened", [False, True])
@pytest.mark.parametrize("epochs", [0, 1])
@pytest.mark.parametrize("dataset", [Lines, arrow_stream, StoredNoise])
def test_a_state_from_before_a_first_batch_gives_that_whole_pass_without_workers(dataset, epochs, opened, rewinds):
    unbroken, loader = (unstall.DataLoader(dataset(), 2) for _ in range(2))
    for _ in range(epochs):
        assert rest(loader) == rest(unbroken)
    epoch = iter(loader) if opened else None
    state = loader.state_dict()
    next(epoch if opened else iter(loader))
    loader = loader if rewinds else unstall.DataLoader(dataset(), 2)
    loader.load_state_dict(state)
    assert rest(loader) == rest(unbroken)


def test_a_peek_before_the_first_state_costs_a_new_loader_no_sample():
    next(iter(stream := arrow_stream()))
    loader = unstall.DataLoader(arrow_stream(), 2)
    loader.load_state_dict(unstall.DataLoader(stream, 2).state_dict())
    assert rest(loader) == rest(unstall.DataLoader(arrow_stream(), 2))


def test_a_stream_restarts_with_a_warning_on_another_number_of_workers():
    state, _ = saved_after(unstall.DataLoader(Lines(), 2, num_workers=2), 2)
    loader = unstall.DataLoader(Lines(), 2, num_workers=1)
    with pytest.warns(UserWarning, match="restarts its pass.*num_workers=2"):
        loader.load_state_dict(state)
    assert len(rest(loader)) == 2


def test_nested_data_keeps_its_types():
    value = {
        1: (2**100, -1.5, None, "é\ud800", b"\xff", {True}),
        (1, 2): [deque([1], 3), OrderedDict(b=1), tuple(range(100)), tuple(range(-1, 100))],
        "arrays": [np.eye(2).T, np.float32(2), torch.ones(2, 1, dtype=torch.bfloat16), torch.tensor(3), torch.ones(0)],
    }
    assert repr(_text.read(_text.write(copy.deepcopy(value)))) == repr(value)


def sample_loaders():
    return {
        "shuffle": lambda: unstall.DataLoader(Apply(24, draws), 4, True, num_workers=2),
        "generator": lambda: shuffled(steps_per_epoch=4),
        "tensor": lambda: unstall.DataLoader(torch.arange(24), 4, True),
        "stream": lambda: unstall.DataLoader(Lines(), 2, num_workers=2),
        "stored": lambda: unstall.DataLoader(Jitter(24), 4, True, num_workers=2),
        "replay": lambda: unstall.DataLoader(streams.Shuffled(), 4, num_workers=2),
        "snapshot": lambda: unstall.DataLoader(streams.ShufflesAndAugments(), 4, num_workers=1),
        "carried": lambda: unstall.DataLoader(streams.CarriesPlainAttributes(), 4),
        "shard": lambda: unstall.DataLoader(unstall.shard(streams.Shuffled()), 4, num_workers=2),
        "sampler": lambda: unstall.DataLoader(range(26), 4, sampler=streams.HasResumedFlag()),
        "other ranks": lambda: unstall.DataLoader(range(48), 2, sampler=data.DistributedSampler(range(48), 3, 1)),
    }


def rest_after(name, state):
    return [batch.tolist() for batch in loaded(sample_loaders()[name](), state)]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_saved_states_still_resume(version):
    for name, sample in json.loads((SAVED / f"state-{version}.json").read_text()).items():
        assert sample["state"]["version"] == version
        assert rest_after(name, sample["state"]) == sample["rest"]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_version_1_resumes_from_a_distributed_checkpoint(tmp_path):
    """It reads only the keys that a state has today, which leaves out the checksum."""
    sample = json.loads((SAVED / "state-1.json").read_text())["shuffle"]
    checkpoint.save({"loader": sample["state"]}, checkpoint_id=tmp_path, no_dist=True)
    loader = sample_loaders()["shuffle"]()
    checkpoint.load({"loader": loader}, checkpoint_id=tmp_path, no_dist=True)
    assert [batch.tolist() for batch in loader] == sample["rest"]


def test_saving_leaves_no_trace_of_a_sampler_that_shuffles_to_count():
    class Buckets(data.Sampler):
        def __iter__(self):
            return iter([[index] for index in random.sample(range(6), 6)])

        def __len__(self):
            return sum(1 for _ in self)

    def history(saves):
        random.seed(0)
        loader = unstall.DataLoader(range(6), batch_sampler=Buckets())
        return [(batch.item(), saves and not loader.state_dict()) for _ in range(3) for batch in loader]

    assert history(saves=True) == history(saves=False)
