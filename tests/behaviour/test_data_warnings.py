"""Wrong data gets one ``DataWarning`` of each kind, with the cure, and right data gets none."""

import datetime
import json
import os
import pathlib
import random
import time

import pytest
import torch
import wrong_data
from torch import distributed
from torch.utils import data
from wrong_data import RIGHT, WRONG, Noise, Split, Whole, read, said, sized

import unstall

from ranks import on_ranks
from rebuilt import launch
from toys import Apply, draws

WAITS = {"epoch-start", "cpu-bound", "io-bound", "oversubscribed", "stragglers", "slow-collate", "slow-sampler"}


def faults(findings):
    return [finding["kind"] for finding in findings if finding["kind"] not in WAITS]


@pytest.mark.parametrize("case", WRONG)
def test_wrong_data_gets_one_warning_and_a_finding(case):
    build, kind, cure = WRONG[case]
    loader = build(unstall.DataLoader)
    (text,) = said(lambda: read(loader, 4))
    assert cure in text
    assert faults(loader.report().to_dict()["findings"]) == [kind]


@pytest.mark.parametrize("case", RIGHT)
def test_right_data_gets_none(case):
    assert said(lambda: read(RIGHT[case](unstall.DataLoader), 4)) == []


def test_the_doctor_finds_the_same_in_torchs_loader_and_gives_no_warning(tmp_path):
    source = """
        import warnings, torch, unstall, wrong_data
        warnings.simplefilter("error", unstall.DataWarning)
        builds = [build for build, _, _ in wrong_data.WRONG.values()] + list(wrong_data.RIGHT.values())
        for number, build in enumerate(builds):
            exec(compile("wrong_data.read(build(torch.utils.data.DataLoader), 4)", f"case{number}.py", "exec"))
    """
    launcher = ("-m", "unstall", "doctor", "--json", "report.json")
    launch(tmp_path, source, launcher=launcher, PYTHONPATH=os.path.dirname(wrong_data.__file__))
    reports = json.loads((tmp_path / "report.json").read_text())["loaders"]
    found = {case: faults(report["findings"]) for case, report in zip([*WRONG, *RIGHT], reports, strict=True)}
    assert found == {case: [kind] for case, (_, kind, _) in WRONG.items()} | {case: [] for case in RIGHT}


def test_it_points_at_the_users_line_under_install():
    unstall.install()
    try:
        with pytest.warns(unstall.DataWarning, match="shard") as caught:
            list(data.DataLoader(Whole(), 10, num_workers=2))
    finally:
        unstall.uninstall()
    assert [one.filename for one in caught if one.category is unstall.DataWarning] == [__file__]


def test_an_endless_stream_is_named_within_its_first_batches():
    assert len(said(lambda: read(unstall.DataLoader(Whole(10**12), 8, num_workers=2), 1, limit=12))) == 1


@pytest.mark.parametrize("dataset", [Apply(40), torch.arange(40)], ids=["any", "in memory"])
@pytest.mark.parametrize("options", [{"batch_size": 1}, {"batch_size": 20, "num_workers": 1}])
@pytest.mark.parametrize(("epochs", "trains", "count"), [(3, False, 1), (2, True, 1), (2, False, 0)])
def test_a_seed_in_the_loop_repeats_the_shuffle(dataset, options, epochs, trains, count):
    loader = unstall.DataLoader(dataset, shuffle=True, **options)
    texts = said(lambda: read(loader, epochs, trains, before_epoch=lambda _: torch.manual_seed(0)))
    assert ["Seed once" in text for text in texts] == [True] * count


def test_a_look_and_a_pass_for_statistics_are_no_repeat():
    sampler = data.DistributedSampler(range(40), 1, 0)
    loader = unstall.DataLoader(Apply(40), 4, sampler=sampler)

    def run():
        read(loader, 2, limit=1)
        read(loader, 2)
        read(loader, 1, trains=True, limit=4)
        read(loader, 3, trains=True, before_epoch=sampler.set_epoch)

    assert said(run) == []
    assert faults(loader.report().to_dict()["findings"]) == []


def test_a_loop_that_computes_no_gradients_between_epochs_that_do_is_evaluation():
    loader = unstall.DataLoader(Apply(40), 4, sampler=data.DistributedSampler(range(40), 1, 0))
    assert said(lambda: read(loader, 4, before_epoch=lambda _: read([0], trains=True))) == []


def test_an_empty_validation_set_gives_none():
    with torch.no_grad():
        assert said(lambda: read(unstall.DataLoader([]))) == []


@pytest.mark.parametrize("extra", [[1] * 1024, pathlib.Path("a.jpg"), datetime.date(2020, 1, 1)])
def test_duplicates_are_found_whatever_else_a_sample_holds(extra):
    def warnings_of(stream):
        dataset = stream(40, lambda index: {"tokens": [index] * 1024, "extra": extra, "label": index // 2 % 10})
        return said(lambda: read(unstall.DataLoader(dataset, 4, num_workers=2, collate_fn=len), 1))

    assert (len(warnings_of(Whole)), len(warnings_of(Split))) == (1, 0)


@pytest.mark.parametrize("trains", [False, True])
def test_fixed_noise_is_wrong_only_for_training(trains):
    loader = unstall.DataLoader(Apply(48, Noise(random.Random(0))), 4, num_workers=2)
    assert len(said(lambda: read(loader, trains=trains))) == trains


def test_a_stored_generator_is_seeded_in_the_default_mode():
    loader = unstall.DataLoader(Apply(48, Noise(random.Random(0))), 4, True, num_workers=2)
    assert said(lambda: read(loader, trains=True)) == []


class ByEpoch(data.IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(40), 40))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("sets_epoch", "trains", "count"), [(False, True, 1), (True, True, 0), (False, False, 0)])
def test_a_stream_whose_set_epoch_is_never_called(workers, sets_epoch, trains, count):
    loader = unstall.DataLoader(ByEpoch(), 4, num_workers=workers)
    texts = said(lambda: read(loader, trains=trains, before_epoch=loader.dataset.set_epoch if sets_epoch else int))
    assert ["dataset.set_epoch" in text for text in texts] == [True] * count


def test_the_samples_that_a_stream_without_a_length_drops_are_counted():
    (text,) = said(lambda: read(unstall.DataLoader(Split(), 16, num_workers=4, drop_last=True)))
    assert "loses 36 samples, which is 36%" in text


def test_short_batches_matter_only_to_a_program_that_goes_by_the_length():
    def warnings_of(use):
        return said(lambda: use(unstall.DataLoader(sized(Split(), 100), 16, num_workers=4)))

    assert warnings_of(read) == []
    assert "gave 8 batches, where len() is 7" in warnings_of(lambda loader: (len(loader), read(loader)))[0]

    def stop_at_length(loader):
        for _ in range(2):
            for _ in zip(range(len(loader)), loader, strict=False):
                time.sleep(0.05)

    assert "stopped at len()" in warnings_of(stop_at_length)[0]


def test_a_warning_that_is_an_error_comes_once_and_the_loader_goes_on():
    loader = unstall.DataLoader(Apply(3), 4, drop_last=True)
    with pytest.raises(unstall.DataWarning):
        list(loader)
    assert list(loader) == []


def test_names_that_would_steer_a_terminal_are_escaped():
    (text,) = said(lambda: read(unstall.DataLoader(type("Rows\x1b[2J", (Apply,), {})(0))))
    assert "\x1b" not in text


# ---- Several ranks ----


def said_on_ranks(build, count=2, **options):
    def body(rank):
        torch.manual_seed(0)
        loader = build(rank)

        def before_epoch(number):
            getattr(loader.sampler, "set_epoch", int)(number)
            distributed.barrier()

        return said(lambda: read(loader, before_epoch=before_epoch, **options))

    return on_ranks(count, body)


def with_sampler(dataset, *arguments, **options):
    return unstall.DataLoader(dataset, 4, sampler=data.DistributedSampler(dataset, *arguments), **options)


def own_share(rank, size=40):
    return Apply(size, lambda index: 1000 * rank + index)


def own_stream(rank, size):
    return Whole(size, lambda index: 1000 * rank + index)


class SameIndices(data.DistributedSampler):
    def __init__(self, rank):
        super().__init__(range(40), 2, rank)

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(40), 20))


WRONG_ON_RANKS = {
    "no sampler": (lambda _: unstall.DataLoader(Apply(40), 4, True), "DistributedSampler(dataset)"),
    "no sampler, with augmentation": (
        lambda _: unstall.DataLoader(Apply(40, draws), 4, True, num_workers=1),
        "DistributedSampler(dataset)",
    ),
    "one rank in both samplers": (lambda _: with_sampler(Apply(40), 2, 0), "its own rank"),
    "a seed for each rank": (lambda rank: with_sampler(Apply(40), 2, rank, True, rank), "the same seed"),
    "a whole stream": (lambda _: unstall.DataLoader(Whole(), 4, num_workers=1), "unstall.shard"),
    "unequal datasets": (lambda rank: unstall.DataLoader(own_share(rank, 40 + 4 * rank), 4, True), 'uneven="stop"'),
    "a share of a share": (lambda rank: with_sampler(data.Subset(Apply(80), range(rank, 80, 2))), "Shard only once"),
    "a share of a list": (lambda rank: with_sampler([f"{n}.jpg" for n in range(rank, 80, 2)]), "Shard only once"),
}
RIGHT_ON_RANKS = {
    "a sampler": lambda _: with_sampler(Apply(41, draws), num_workers=1),
    "own datasets": lambda rank: unstall.DataLoader(own_share(rank), 4, True),
    "own tensors": lambda rank: unstall.DataLoader(torch.arange(40) + 40 * rank, 4, True),
    "data by get_rank": lambda _: unstall.DataLoader(Apply(40, lambda i: i + 99 * distributed.get_rank()), 4, True),
    "own sparse data": lambda rank: unstall.DataLoader(torch.eye(100)[rank::2].flip(1), 4, True),
    "repeated augmentation": lambda rank: unstall.DataLoader(Apply(40, draws), 4, sampler=SameIndices(rank)),
    "unequal shares for inference": lambda rank: unstall.DataLoader(range(rank, 97, 2), 4),
    "made-up data": lambda rank: with_sampler(data.TensorDataset(torch.rand(40) + rank)),
    "a shard": lambda _: unstall.DataLoader(unstall.shard(Whole(96)), 4, num_workers=2),
    "validation on every rank": lambda _: unstall.DataLoader(Apply(40), 4),
    "ranks that end together": lambda rank: unstall.DataLoader(own_stream(rank, 40 + 9 * rank), 4, uneven="stop"),
    "no padding": lambda _: with_sampler(Apply(9), uneven="allow"),
    "groups of one": lambda rank: unstall.DataLoader(
        Apply(40), 4, True, process_group=[distributed.new_group([member]) for member in range(2)][rank]
    ),
}


@pytest.mark.parametrize("case", WRONG_ON_RANKS)
def test_wrong_data_between_ranks_is_named_on_each(case):
    build, cure = WRONG_ON_RANKS[case]
    assert [[cure in text for text in texts] for texts in said_on_ranks(build)] == [[True], [True]]


@pytest.mark.parametrize("case", RIGHT_ON_RANKS)
def test_right_data_between_ranks_gets_none(case):
    assert said_on_ranks(RIGHT_ON_RANKS[case]) == [[], []]


def test_peers_that_a_sampler_gives_the_same_share_are_right():
    assert said_on_ranks(lambda rank: with_sampler(Apply(40), 2, rank // 2), count=4) == [[]] * 4


def test_an_unshuffled_loader_on_every_rank_is_wrong_if_it_trains():
    assert all(said_on_ranks(RIGHT_ON_RANKS["validation on every rank"], trains=True))


def test_a_stream_on_every_rank_is_right_beside_a_loader_that_trains():
    def body(_):
        training = with_sampler(Apply(40))
        read(training, 1, trains=True)
        return said(lambda: read(unstall.DataLoader(Whole(), 4), before_epoch=lambda _: distributed.barrier()))

    assert on_ranks(2, body) == [[], []]


@pytest.mark.parametrize("workers", [0, 2])
def test_unequal_streams_are_named(workers):
    def build(rank):
        stream = (Split if workers else Whole)(40 + 16 * rank, lambda index: 1000 * rank + index)
        return unstall.DataLoader(stream, 4, num_workers=workers)

    texts = [text for of_rank in said_on_ranks(build) for text in of_rank]
    assert 1 <= len(texts) <= 2
    assert all('uneven="stop"' in text for text in texts)


def test_the_longer_stream_warns_before_the_step_that_would_hang():
    def body(rank):
        loader = unstall.DataLoader(own_stream(rank, 8 + 20 * rank), 1, num_workers=1, prefetch_factor=4)

        def train():
            for step, _ in enumerate(loader):
                if step == 8:
                    return
                time.sleep(0.3)
                distributed.barrier()

        return said(train)

    assert "8 on rank 0" in on_ranks(2, body)[1][0]


def test_one_rank_may_use_loaders_alone_and_outlive_the_group():
    def body(rank):
        def run():
            for _ in range(3):
                torch.manual_seed(0)
                read(unstall.DataLoader(Apply(40), 4, True), 1)
                read(unstall.DataLoader(Whole(), 4))

        texts = said(run) if rank else []
        batches = iter(unstall.DataLoader(own_stream(rank, 40), 4))
        next(batches)
        distributed.barrier()
        distributed.destroy_process_group()
        return texts, len(list(batches))

    assert on_ranks(2, body, dying=[None]) == [([], 9), ([], 9)]
