"""Accelerate and ``transformers.Trainer``. The tests of one process also pin the private names that we use."""

import copy
import json
import pickle

import accelerate
import pytest
import torch
from accelerate.utils import DataLoaderConfiguration
from torch.utils import data

import unstall
from unstall.integrations.accelerate import prepare

from rebuilt import CHOICES, options_of
from toys import Apply, Shards, descendants, draws, epoch, pid, plain, values, wait_until


def accelerator(**configuration):
    return accelerate.Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**configuration))


def take(loader, count):
    """Through as many epochs as it takes, without running out the last."""
    taken = []
    while len(taken) < count:
        for batch in loader:
            taken.append(plain(batch))
            if len(taken) == count:
                break
    return taken


@pytest.mark.parametrize("dispatch", [False, True])
@pytest.mark.parametrize("make", [unstall.DataLoader, data.DataLoader])
def test_unstall_is_kept_also_after_skipping(make, dispatch):
    prepared = prepare(accelerator(dispatch_batches=dispatch), make(Apply(8, pid), 2, num_workers=1))
    skipped = accelerate.skip_first_batches(prepared, 3)
    for loader, count in ((prepared, 8), (skipped, 2)):
        first = values(loader)
        assert len(first) == count
        assert len({*first, *values(loader)}) == 1


@pytest.mark.parametrize("options", CHOICES, ids=str)
def test_each_option_is_kept_also_after_skipping(options):
    class Own(unstall.DataLoader):
        pass

    loader = Own(Apply(8), 2, **options)
    prepared = accelerator().prepare(loader)
    for wrapper in (prepared, accelerate.skip_first_batches(prepared, 1)):
        assert isinstance(wrapper, Own)
        assert options_of(wrapper.base_dataloader) == options_of(loader)


def test_the_loaders_device_has_the_last_word():
    prepared = prepare(accelerator(), unstall.DataLoader(Apply(4), 2, device="meta"))
    assert [batch.device.type for batch in prepared] == ["meta", "meta"]


@pytest.mark.parametrize("configuration", [{}, {"use_seedable_sampler": True}, {"dispatch_batches": True}])
@pytest.mark.parametrize("options", [{"dataset": Apply(9), "shuffle": True}, {"dataset": Shards(5, 4)}])
def test_batches_are_those_of_a_prepared_torch_loader(configuration, options):
    def observe(prepare_one, make):
        torch.manual_seed(0)
        loader = prepare_one(accelerator(**configuration), make(batch_size=2, num_workers=2, **options))
        return epoch(loader), epoch(accelerate.skip_first_batches(loader, 2)), epoch(loader), torch.rand(()).item()

    assert observe(prepare, unstall.DataLoader) == observe(accelerate.Accelerator.prepare, data.DataLoader)


def test_a_torch_loader_is_prepared_as_ever():
    prepare(accelerator(), unstall.DataLoader(Apply(2)))
    prepared = accelerator().prepare(data.DataLoader(Apply(2)))
    assert (type(prepared), type(prepared.base_dataloader)) == (accelerate.data_loader.DataLoaderShard, data.DataLoader)


def test_skipping_drops_steps_from_the_one_stream():
    prepared = prepare(accelerator(), unstall.DataLoader(Apply(3), steps_per_epoch=5, num_workers=1))
    skipped = accelerate.skip_first_batches(prepared, 2)
    assert (len(skipped), values(skipped)) == (3, [2, 0, 1])
    assert (len(prepared), values(prepared)) == (5, [2, 0, 1, 2, 0])


def test_metrics_get_the_whole_last_batch_of_an_epoch_that_ends_before_the_dataset():
    owner = accelerator()
    prepared = prepare(owner, unstall.DataLoader(Apply(9), 4, steps_per_epoch=2))
    assert values(map(owner.gather_for_metrics, prepared)) == list(range(8))


@pytest.mark.parametrize("taken", [0, 2, 4, 6])
@pytest.mark.parametrize(
    ("configuration", "options"),
    [
        ({}, {}),
        ({}, {"steps_per_epoch": 3}),
        ({"use_seedable_sampler": True}, {}),
        ({"dispatch_batches": True}, {}),
    ],
)
def test_resume_is_exact(configuration, options, taken):
    def build():
        torch.manual_seed(0)
        generator = None if "use_seedable_sampler" in configuration else torch.Generator().manual_seed(0)
        loader = unstall.DataLoader(Apply(8, draws), 2, True, num_workers=1, generator=generator, **options)
        return prepare(accelerator(**configuration), loader)

    whole, first = take(build(), 11), build()
    before = take(first, taken)
    state, second = json.loads(json.dumps(first.state_dict())), build()
    second.load_state_dict(state)
    assert second.state_dict() == state
    assert before + take(second, 11 - taken) == whole


def test_save_state_and_load_state_resume_it(tmp_path):
    def build():
        owner = accelerator(use_stateful_dataloader=True)
        return owner, prepare(owner, unstall.DataLoader(Apply(8), 2, num_workers=1))

    owner, loader = build()
    take(loader, 3)
    owner.save_state(tmp_path)
    owner, loader = build()
    owner.load_state(tmp_path)
    assert (values(loader), len(values(loader))) == ([6, 7], 8)


def test_a_state_that_was_loaded_before_is_kept():
    first, second = (unstall.DataLoader(Apply(6), 2) for _ in range(2))
    take(first, 1)
    second.load_state_dict(first.state_dict())
    assert values(prepare(accelerator(), second)) == [2, 3, 4, 5]


def test_it_can_be_prepared_twice_copied_and_closed():
    owner = accelerator()
    prepared = prepare(owner, unstall.DataLoader(Apply(4, pid), 2, num_workers=1, steps_per_epoch=3))
    assert prepare(owner, prepared) is prepared
    workers = set(values(prepared))
    for clone in (copy.deepcopy(prepared), pickle.loads(pickle.dumps(prepared))):
        assert len(values(accelerate.skip_first_batches(clone, 1))) == 4
    prepared.close()
    wait_until(lambda: not workers & descendants())


def test_anything_but_a_loader_is_refused():
    with pytest.raises(TypeError, match="the loader is a Linear"):
        prepare(accelerator(), torch.nn.Linear(1, 1))
