"""Real libraries' datasets, transforms and collators, beside torch's loader."""

import contextlib
import itertools
import sys
import time
from collections.abc import Mapping

import pytest
import torch
from torch.utils import data
from wrong_data import read, said

import unstall
from unstall.integrations._install import delegate_of

import pipelines
from ranks import on_ranks
from toys import Apply, decisions, plain, starts

EPOCHS = 3
# Only unstall's own warnings are errors here.
pytestmark = pytest.mark.filterwarnings("ignore", "error:::unstall", "ignore:This DataLoader will create")
every_pipeline = pytest.mark.parametrize("build", pipelines.PIPELINES, ids=lambda build: build.__name__)


@contextlib.contextmanager
def installed():
    unstall.install()
    try:
        yield
    finally:
        unstall.uninstall()


def fields(batch):
    """A batch as a dictionary of built-in data."""
    batch = batch.to_dict() if hasattr(batch, "to_dict") else batch
    return {key: plain(value) for key, value in (batch.items() if isinstance(batch, Mapping) else enumerate(batch))}


def history(make, pipeline, workers=2, **options):
    """The batches of each epoch, and the loader."""
    torch.manual_seed(0)
    loader = make(pipeline.dataset, num_workers=workers, timeout=60 * bool(workers), **pipeline.options, **options)
    # No pipeline has more batches than samples, unless it never ends.
    epochs = [list(map(fields, itertools.islice(loader, pipelines.SIZE + 1))) for _ in range(EPOCHS)]
    return epochs, loader


def without(keys, epochs):
    return [[{key: batch[key] for key in batch if key not in keys} for batch in epoch] for epoch in epochs]


def rows(key, epochs):
    return [str(row) for epoch in epochs for batch in epoch for row in batch[key][-1]]


@pytest.mark.parametrize("way", ["import", "install"])
@every_pipeline
def test_three_epochs_are_torchs_but_for_fresh_augmentations(build, way, tmp_path):
    expected, _ = history(data.DataLoader, build(tmp_path))
    pipeline = build(tmp_path)
    if way == "import":
        epochs, _ = history(unstall.DataLoader, pipeline)
    else:
        with installed():
            epochs, loader = history(data.DataLoader, pipeline)
            assert delegate_of(loader) is not None
    assert all(5 <= len(epoch) <= 8 for epoch in expected)
    assert without(pipeline.augmented, epochs) == without(pipeline.augmented, expected)
    for key in pipeline.augmented:
        assert len(set(rows(key, epochs))) == EPOCHS * pipelines.SIZE
        assert epochs[0][0][key][:3] == expected[0][0][key][:3]  # the type, the dtype and the shape
    if pipeline.are_paired:
        assert rows(pipeline.augmented[0], epochs) == rows(pipeline.augmented[1], epochs)


RANDOM = [pipelines.timm_training, pipelines.albumentations_training, pipelines.monai_training]


@pytest.mark.parametrize("build", [*RANDOM, pipelines.masking_collator], ids=lambda build: build.__name__)
def test_augmentations_repeat_for_any_number_of_workers_and_are_torchs_in_its_mode(build, tmp_path):
    assert history(unstall.DataLoader, build(tmp_path), 1)[0] == history(unstall.DataLoader, build(tmp_path), 3)[0]
    expected, _ = history(data.DataLoader, build(tmp_path))
    assert history(unstall.DataLoader, build(tmp_path), mode="torch")[0] == expected


@pytest.mark.parametrize("build", [pipelines.litdata_stream, pipelines.webdataset_stream, pipelines.datasets_stream])
def test_streams_without_workers(build, tmp_path):
    assert history(unstall.DataLoader, build(tmp_path), 0)[0] == history(data.DataLoader, build(tmp_path), 0)[0]


SHUFFLED = [
    *(pipelines.timm_training, pipelines.albumentations_training, pipelines.monai_training, pipelines.pyg),
    *(pipelines.hdf5_opened_before, pipelines.lmdb_opened_before, pipelines.lmdb_opened_in_workers),
    *(pipelines.datasets_table, pipelines.padding_collator, pipelines.masking_collator),
]


@pytest.mark.parametrize("build", SHUFFLED, ids=lambda build: build.__name__)
def test_scratch_values_and_handles_keep_the_workers_and_the_sharing(build, tmp_path):
    _, loader = history(unstall.DataLoader, build(tmp_path))
    assert decisions(loader, "assignment") == ["loading changes nothing, so any worker loads any sample"]
    assert starts(loader) == 1


@pytest.mark.parametrize("build", [pipelines.albumentations_training, pipelines.monai_training])
def test_threads_keep_an_image_and_its_mask_together_and_keep_the_workers(build, tmp_path):
    pipeline = build(tmp_path)
    epochs, loader = history(unstall.DataLoader, pipeline, threads_per_worker=8)
    assert rows(pipeline.augmented[0], epochs) == rows(pipeline.augmented[1], epochs)
    assert starts(loader) == 1


def test_a_seeded_masking_collator_gives_torchs_masks():
    import transformers

    def build():
        tokenizer = pipelines.fast_tokenizer()
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, seed=7)
        return pipelines.Pipeline(pipelines.Sentences(tokenizer, 60), pipelines.shuffled(collate_fn=collator))

    assert history(unstall.DataLoader, build())[0] == history(data.DataLoader, build())[0]


@pytest.mark.parametrize(
    "change",
    [
        lambda tokenizer: tokenizer.add_tokens(["word1 word2"]),
        lambda tokenizer: setattr(tokenizer, "normalizer", pytest.importorskip("tokenizers").normalizers.Lowercase()),
        lambda tokenizer: tokenizer.enable_truncation(2),
    ],
)
def test_a_change_to_a_compiled_tokenizer_is_seen(change):
    tokenizer = pipelines.fast_tokenizer().backend_tokenizer
    dataset = Apply(1, lambda _: tokenizer.encode("WORD0 word1 word2").ids)
    loader = unstall.DataLoader(dataset, None, num_workers=1)
    before = list(loader)
    change(tokenizer)
    assert before != list(loader) == [dataset[0]]


def test_a_padding_collator_never_deadlocks():
    import transformers

    encoded = [{"input_ids": [5] * (1 + index % 7)} for index in range(128)]
    for _ in range(10):
        collator = transformers.DataCollatorWithPadding(pipelines.fast_tokenizer())
        loader = unstall.DataLoader(encoded, 8, num_workers=2, collate_fn=collator, timeout=60)
        assert [len(list(loader)) for _ in range(2)] == [16, 16]


def test_the_generator_of_monais_classes_is_seeded():
    from monai.transforms import RandGaussianNoise

    noise = RandGaussianNoise(1.0)
    assert "R" not in vars(noise)
    pipeline = pipelines.Pipeline(Apply(pipelines.SIZE, lambda _: [noise(torch.zeros(1, 2))]), pipelines.shuffled())
    assert len(set(rows(0, history(unstall.DataLoader, pipeline)[0]))) == EPOCHS * pipelines.SIZE


def test_a_bare_tokenizer_whose_padding_loading_sets_is_a_change():
    def lengths(make):
        def load(index):
            if index % 8 == 1:
                tokenizer.enable_padding(length=10 + index)
            return len(tokenizer.encode("word1"))

        tokenizer = pipelines.fast_tokenizer().backend_tokenizer
        loader = make(Apply(32, load), 4, num_workers=2)
        return [batch.tolist() for _ in range(EPOCHS) for batch in loader]

    assert lengths(unstall.DataLoader) == lengths(data.DataLoader)


def test_threads_keep_their_own_truncation_at_a_tokenizer():
    def load(_index):
        return [len(tokenizer(text, truncation=True, max_length=length)["input_ids"]) for length in (16, 8)]

    def switch_often(_worker):
        sys.setswitchinterval(1e-6)

    tokenizer, text = pipelines.fast_tokenizer(), pipelines.sentence(0, 40)
    options = {"collate_fn": list, "threads_per_worker": 4, "worker_init_fn": switch_often}
    loader = unstall.DataLoader(Apply(2000, load), 100, num_workers=1, **options)
    assert {tuple(lengths) for batch in loader for lengths in batch} == {(16, 8)}


# ---- Loaders that the libraries build ----


def timms_loader(folder):
    import timm.data

    dataset = timm.data.ImageDataset(str(pipelines.write_jpegs(folder)))
    options = {"use_prefetcher": False, "num_workers": 2, "pin_memory": False}
    return timm.data.create_loader(dataset, 32, 4, is_training=True, no_aug=True, **options)


def monais_loader(folder):
    import monai

    return monai.data.DataLoader(pipelines.monai_evaluation(folder).dataset, batch_size=4, shuffle=True, num_workers=2)


def pygs_loader(_folder):
    from torch_geometric.loader import DataLoader

    return DataLoader(pipelines.graphs(), 4, shuffle=True, num_workers=2)


def litdatas_loader(folder):
    import litdata

    return litdata.StreamingDataLoader(pipelines.litdata_stream(folder).dataset, batch_size=4, num_workers=2)


def webdatasets_loader(folder):
    import webdataset

    return webdataset.WebLoader(pipelines.webdataset_stream(folder).dataset, batch_size=4, num_workers=2)


@pytest.mark.parametrize("build", [timms_loader, monais_loader, pygs_loader, litdatas_loader, webdatasets_loader])
def test_a_librarys_own_loader_gives_the_same_under_install(build, tmp_path):
    def epochs():
        torch.manual_seed(0)
        loader = build(tmp_path)
        return [list(map(fields, itertools.islice(loader, pipelines.SIZE + 1))) for _ in range(EPOCHS)]

    expected = epochs()
    with installed():
        assert epochs() == expected


def test_a_transformers_pipeline_ends_under_install():
    import transformers

    config = transformers.BertConfig(vocab_size=256, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    model = transformers.BertForSequenceClassification(config).eval()
    classify = transformers.pipeline("text-classification", model, tokenizer=pipelines.fast_tokenizer(), device="cpu")

    def results():
        texts = (pipelines.sentence(index) for index in range(5))
        return list(itertools.islice(classify(texts, batch_size=2), 9))

    expected = results()
    assert len(expected) == 5
    with installed():
        assert results() == expected
        modules = len(sys.modules)
        assert classify(list(map(pipelines.sentence, range(5))), batch_size=2, num_workers=1) == expected
    assert len(sys.modules) - modules < 100  # its lazy table of models imports thousands if it is read


# ---- Wrong data ----


@pytest.mark.parametrize("mode", ["shared", "torch"])
@every_pipeline
def test_no_pipeline_gets_a_data_warning_unless_its_draws_repeat(build, mode, tmp_path):
    texts = said(lambda: history(unstall.DataLoader, build(tmp_path), mode=mode))
    repeats = mode == "torch" and build is pipelines.albumentations_training
    assert ["dataset.transform" in text for text in texts] == [True] * repeats


def test_workers_that_resample_shards_may_overlap(tmp_path):
    import webdataset

    pipelines.webdataset_stream(tmp_path)
    dataset = webdataset.WebDataset(str(tmp_path / "shard-0.tar"), resampled=True, shardshuffle=False)
    assert said(lambda: read(unstall.DataLoader(dataset.with_epoch(6), None, num_workers=2), 1)) == []


def test_a_shuffled_stream_that_trains_without_set_epoch_is_named(tmp_path):
    loader = unstall.DataLoader(pipelines.datasets_stream(tmp_path).dataset, 4, num_workers=2)
    assert ["set_epoch" in text for text in said(lambda: read(loader, trains=True))] == [True]


@pytest.mark.parametrize("kind", ["sampler", "stream", "table", "once"])
def test_data_that_accelerate_shards_again_is_named(kind):
    from accelerate.data_loader import prepare_data_loader
    from datasets.distributed import split_dataset_by_node

    def wait_for_all(_epoch):
        torch.distributed.barrier()

    def body(rank):
        dataset, sampler = Apply(40), None
        if kind == "stream":
            dataset = split_dataset_by_node(pipelines.table().to_iterable_dataset(4), rank, 2)
            dataset = dataset.remove_columns("text")
        elif kind == "table":
            dataset = split_dataset_by_node(pipelines.table(), rank, 2)
        elif kind == "sampler":
            sampler = data.DistributedSampler(dataset)
        with installed():
            options = {"num_processes": 2, "process_index": rank, "dispatch_batches": False, "rng_types": None}
            loader = prepare_data_loader(data.DataLoader(dataset, 2, sampler=sampler), **options)
            return ["Shard only once" in text for text in said(lambda: read(loader, 2, before_epoch=wait_for_all))]

    assert on_ranks(2, body) == [[True] * (kind != "once")] * 2


def test_threads_are_not_advised_for_monai(tmp_path):
    pipeline = pipelines.monai_training(tmp_path)
    pipeline.dataset.transform.transforms += (lambda sample: time.sleep(0.05) or sample,)
    (finding,) = history(unstall.DataLoader, pipeline)[1].report().findings
    assert (finding.kind, "threads_per_worker" in finding.advice) == ("io-bound", False)


def test_a_stream_of_one_shard_is_told_to_have_more(tmp_path):
    dataset = pipelines.table().to_iterable_dataset(1).map(lambda row: time.sleep(0.02) or row)
    (finding,) = history(unstall.DataLoader, pipelines.Pipeline(dataset, {}), workers=1)[1].report().findings
    assert ("only 1 shard" in finding.advice, finding.predicted_rate) == (True, None)


def test_fixed_steps_do_not_repeat_what_is_left_after_skipped_batches(caplog):
    from accelerate import skip_first_batches

    with installed():
        unstall.install(steps_per_epoch=6)
        rest = skip_first_batches(data.DataLoader(range(4)), 2)
        assert [batch.item() for batch in rest] == [2, 3]
    assert "does not give steps_per_epoch" in caplog.text
