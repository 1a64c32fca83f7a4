"""Real streams, and torchdata's samplers, resume exactly."""

import itertools
import os
import signal
import warnings

import pytest
import torch
from torch.utils import data

import unstall

import pipelines
from streams import assert_resumes, batches_of, endless, load, save, share_of
from toys import Apply, epoch

WORKERS = pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str
)
pytestmark = pytest.mark.filterwarnings(
    "ignore:The given buffer is not writable",
    "ignore::ResourceWarning",
    "ignore::pytest.PytestUnraisableExceptionWarning",
)


@WORKERS
@pytest.mark.parametrize("pipeline", [pipelines.litdata_stream, pipelines.webdataset_stream])
def test_a_stream_without_a_usable_state_is_replayed_in_the_epoch_it_had_reached(tmp_path, pipeline, options):
    batches = pipelines.SIZE // 4
    assert_resumes(lambda: unstall.DataLoader(pipeline(tmp_path).dataset, 4, **options), [2, batches, batches - 2])


def table_stream(rows=120):
    import datasets

    return datasets.Dataset.from_dict({"x": list(range(rows))}).to_iterable_dataset(num_shards=4)


@WORKERS
@pytest.mark.parametrize("sharded", [False, True])
def test_datasets_resumes_by_its_state(options, sharded):
    def build():
        stream = table_stream().map(lambda rows: {"x": [2 * x for x in rows["x"]]}, batched=True, batch_size=7)
        return unstall.DataLoader(unstall.shard(stream) if sharded else stream, 10, **options)

    assert_resumes(build, [3, 9, 5])


@WORKERS
def test_a_shuffle_buffer_is_named_and_a_replay_loses_nothing(options):
    def build(**more):
        return unstall.DataLoader(table_stream().shuffle(seed=1, buffer_size=16), 5, **options, **more)

    loader = build(snapshot_every_n_steps=1)
    run = endless(loader, first_epoch=0)
    batches_of(run, 30)
    checkpoint = save(loader)
    with pytest.warns(UserWarning, match=r"16 samples in the shuffle buffer.*resume='replay'"):
        load(build(), checkpoint)
    assert batches_of(endless(load(build(resume="replay"), checkpoint), first_epoch=1), 25) == batches_of(run, 25)


def test_a_shuffle_without_a_seed_is_named():
    loader = unstall.DataLoader(table_stream().shuffle(buffer_size=4), 5)
    next(iter(loader))
    with pytest.warns(UserWarning, match="shuffled with another seed"):
        load(unstall.DataLoader(table_stream().shuffle(buffer_size=4), 5, resume="replay"), save(loader))


def test_a_shuffled_streams_first_epoch_is_not_run_again_in_silence():
    loader, resumed = (unstall.DataLoader(table_stream().shuffle(seed=1, buffer_size=4), 5) for _ in range(2))
    list(loader)
    with pytest.warns(UserWarning, match="save the number of the next epoch"):
        list(load(resumed, save(loader)))


def test_a_dead_worker_with_a_shuffle_buffer_changes_no_batch(tmp_path):
    calls = itertools.count()

    def collate(rows):
        if next(calls) == 5 and data.get_worker_info().id == 0 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return data.default_collate(rows)

    loader = unstall.DataLoader(table_stream().shuffle(seed=1, buffer_size=16), 5, num_workers=2, collate_fn=collate)
    with pytest.warns(UserWarning, match="has been replaced"):
        disturbed = epoch(loader)
    assert disturbed == epoch(loader)


def test_workers_that_were_forked_ahead_follow_set_epoch():
    def run(kind):
        return batches_of(endless(kind(table_stream(40).shuffle(seed=1, buffer_size=8), 10, num_workers=2), 0), 16)

    assert run(unstall.DataLoader) == run(data.DataLoader)


def test_shard_gives_work_to_more_workers_than_the_stream_has_files():
    stream = unstall.shard(table_stream(), lambda row: (row["x"], data.get_worker_info().id))
    rows, workers = zip(*unstall.DataLoader(stream, None, num_workers=5), strict=True)
    assert (sorted(rows), set(workers)) == (list(range(120)), set(range(5)))


class Packer(data.IterableDataset):
    """Cuts the documents of some Parquet files into rows of equal length."""

    def __init__(self, files):
        self.files, self.documents, self.tokens = files, 0, []

    def __iter__(self):
        from pyarrow import parquet

        documents = (row for file in share_of(self.files) for row in parquet.read_table(file)["tokens"].to_pylist())
        for document in itertools.chain([[]], itertools.islice(documents, self.documents, None)):
            self.documents += bool(document)
            self.tokens += document
            while len(self.tokens) >= 16:
                row, self.tokens = self.tokens[:16], self.tokens[16:]
                yield torch.tensor(row)
        self.documents, self.tokens = 0, []

    def state_dict(self):
        return {"documents": self.documents, "tokens": self.tokens}

    def load_state_dict(self, state):
        vars(self).update(state)


@WORKERS
@pytest.mark.parametrize("every", [None, 1, 4])
def test_a_token_packer_over_parquet(tmp_path, options, every):
    import pyarrow
    from pyarrow import parquet

    files = [tmp_path / f"{number}.parquet" for number in range(4)]
    for number, file in enumerate(files):
        documents = [[100 * number + row] * (5 + 7 * row % 40) for row in range(10)]
        parquet.write_table(pyarrow.table({"tokens": documents}), file)
    assert_resumes(lambda: unstall.DataLoader(Packer(files), 3, snapshot_every_n_steps=every, **options), [5, 9, 7])


def test_the_masking_collators_own_generator_goes_on(tmp_path):
    import transformers

    class Sentences(data.IterableDataset):
        def __iter__(self):
            return (tokenizer(pipelines.sentence(index, 12)) for index in range(40))

    def build():
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, seed=1)
        return unstall.DataLoader(Sentences(), 4, num_workers=1, collate_fn=lambda rows: collator(rows)["input_ids"])

    tokenizer = pipelines.fast_tokenizer()
    assert_resumes(build, [4, 3], more=3)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", ["random", "batches", "distributed"])
@pytest.mark.filterwarnings("ignore::unstall.DataWarning")
def test_torchdatas_samplers(name, workers):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torchdata.stateful_dataloader import sampler

    def build():
        if name == "distributed":
            sampling = {"sampler": sampler.StatefulDistributedSampler(range(48), 2, 1), "batch_size": 3}
        elif name == "random":
            sampling = {"sampler": sampler.RandomSampler(range(24)), "batch_size": 3}
        else:
            sampling = {"batch_sampler": sampler.BatchSampler(sampler.RandomSampler(range(24)), 3, False)}
        return unstall.DataLoader(Apply(48), num_workers=workers, **sampling)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This epoch has the same shuffle")  # it is given no new epoch
        assert_resumes(build, [3, 5, 10, 0, 2])
