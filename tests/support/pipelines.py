"""Small pipelines on real libraries, written as their users write them.

Each function takes a folder for its files, and returns a `Pipeline`. Its batches are dictionaries or tuples.
"""

import io
import os
import pickle
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils import data

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

SIZE = 24
WORDS = [f"word{number}" for number in range(200)]


class Pipeline(NamedTuple):
    dataset: Any
    options: dict[str, Any]  # for the loader
    augmented: tuple[Any, ...] = ()  # the keys of the batch's fields that are drawn at random
    are_paired: bool = False  # those fields must be equal, as an image and the mask that was moved with it


def pixels(index, side=48):
    return np.random.default_rng(index).integers(0, 256, (side, side, 3), np.uint8)


def jpeg(index):
    file = io.BytesIO()
    Image.fromarray(pixels(index)).save(file, "JPEG")
    return file.getvalue()


def write_jpegs(folder):
    """Each has a class of its own, so a label tells the sample."""
    for index in range(SIZE):
        (folder / f"{index:02}").mkdir(exist_ok=True)
        (folder / f"{index:02}" / "image.jpg").write_bytes(jpeg(index))
    return folder


def shuffled(**options):
    return {"batch_size": 4, "shuffle": True, **options}


# ---- Images ----


def timm_training(folder):
    import timm.data

    transform = timm.data.create_transform(32, is_training=True, auto_augment="rand-m9-mstd0.5", re_prob=0.5)
    return Pipeline(timm.data.ImageDataset(str(write_jpegs(folder)), transform=transform), shuffled(), augmented=(0,))


def timm_evaluation(folder):
    import timm.data

    transform = timm.data.create_transform(32, use_prefetcher=True)
    dataset = timm.data.ImageDataset(str(write_jpegs(folder)), transform=transform)
    return Pipeline(dataset, {"batch_size": 5, "collate_fn": timm.data.loader.fast_collate})


class Segmentation(data.Dataset):
    """The mask is the image's first channel."""

    def __init__(self, folder, transform):
        self.files = sorted(write_jpegs(folder).glob("*/*.jpg"))
        self.transform = transform

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        import cv2

        image = cv2.imread(str(self.files[index]))
        result = self.transform(image=image, mask=image[:, :, 0].copy())
        return {"index": index, "image": result["image"][0], "mask": result["mask"]}


def albumentations_training(folder):
    import albumentations
    from albumentations.pytorch import ToTensorV2

    steps = [albumentations.RandomCrop(16, 16), albumentations.D4(), albumentations.RandomGridShuffle((2, 2), p=1)]
    transform = albumentations.Compose([*steps, ToTensorV2()], seed=7)
    return Pipeline(Segmentation(folder, transform), shuffled(), ("image", "mask"), are_paired=True)


def albumentations_evaluation(folder):
    import albumentations
    from albumentations.pytorch import ToTensorV2

    transform = albumentations.Compose([albumentations.Resize(16, 16), albumentations.Normalize(), ToTensorV2()])
    return Pipeline(Segmentation(folder, transform), {"batch_size": 5})


def volumes():
    arrays = [np.random.default_rng(index).random((1, 24, 24, 24), np.float32) for index in range(SIZE)]
    return [{"index": index, "image": array, "label": array.copy()} for index, array in enumerate(arrays)]


def monai_training(_folder):
    import monai
    from monai import transforms

    keys = ["image", "label"]
    steps = [
        transforms.RandSpatialCropd(keys, (4, 4, 4)),
        transforms.RandFlipd(keys, prob=0.5, spatial_axis=0),
        transforms.RandRotate90d(keys, prob=0.75),
    ]
    transform = transforms.Compose(steps).set_random_state(7)
    options = shuffled(collate_fn=monai.data.list_data_collate, worker_init_fn=monai.data.worker_init_fn)
    return Pipeline(monai.data.Dataset(volumes(), transform), options, ("image", "label"), are_paired=True)


def monai_evaluation(_folder):
    import monai
    from monai import transforms

    steps = [transforms.ScaleIntensityd("image"), transforms.CenterSpatialCropd(["image", "label"], (4, 4, 4))]
    dataset = monai.data.CacheDataset(volumes(), transforms.Compose(steps), progress=False)
    return Pipeline(dataset, {"batch_size": 5, "collate_fn": monai.data.list_data_collate})


# ---- Graphs ----


def graphs():
    from torch_geometric.data import Data

    made = []
    for index in range(SIZE):
        generator = torch.Generator().manual_seed(index)
        nodes = 3 + index % 5
        edges = torch.randint(nodes, (2, 2 * nodes), generator=generator)
        made.append(Data(x=torch.rand(nodes, 2, generator=generator), edge_index=edges, y=torch.tensor([index])))
    return made


def pyg(_folder):
    from torch_geometric import transforms
    from torch_geometric.data import InMemoryDataset
    from torch_geometric.loader.dataloader import Collater

    dataset = InMemoryDataset(transform=transforms.AddSelfLoops())
    dataset.data, dataset.slices = dataset.collate(graphs())
    return Pipeline(dataset, shuffled(collate_fn=Collater(dataset)))


# ---- Files and databases ----


class Hdf5Rows(data.Dataset):
    def __init__(self, path):
        self.path = path
        self.file = None

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        import h5py

        if self.file is None:
            self.file = h5py.File(self.path, "r")
        return index, self.file["images"][index]


def hdf5_opened_in_workers(folder):
    import h5py

    path = folder / "images.h5"
    if not path.exists():
        with h5py.File(path, "w") as file:
            images = np.stack([pixels(index, 8) for index in range(SIZE)])
            file.create_dataset("images", data=images, chunks=(5, 8, 8, 3), compression="gzip")
    return Pipeline(Hdf5Rows(path), shuffled())


def hdf5_opened_before(folder):
    pipeline = hdf5_opened_in_workers(folder)
    pipeline.dataset[0]
    return pipeline


class LmdbImages(data.Dataset):
    def __init__(self, path):
        self.path = str(path)
        self.environment = None

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        import lmdb

        if self.environment is None:
            self.environment = lmdb.open(self.path, readonly=True, lock=False)
        with self.environment.begin() as transaction:
            label, encoded = pickle.loads(transaction.get(b"%d" % index))
        return label, np.array(Image.open(io.BytesIO(encoded)))


def lmdb_opened_in_workers(folder):
    import lmdb

    path = folder / f"images-{len(list(folder.iterdir()))}.lmdb"  # a process can have a path open only once
    with lmdb.open(str(path), map_size=1 << 30) as environment, environment.begin(write=True) as transaction:
        for index in range(SIZE):
            transaction.put(b"%d" % index, pickle.dumps((index, jpeg(index))))
    return Pipeline(LmdbImages(path), shuffled())


def lmdb_opened_before(folder):
    pipeline = lmdb_opened_in_workers(folder)
    pipeline.dataset[0]
    return pipeline


# ---- Streams ----


def litdata_stream(folder):
    import litdata
    from litdata.streaming import Cache

    if not (folder / "index.json").exists():
        writer = Cache(str(folder), chunk_size=4)
        for index in range(SIZE):
            writer[index] = {"index": index, "row": torch.full((3,), index)}
        writer.done()
        writer.merge()
    return Pipeline(litdata.StreamingDataset(str(folder), shuffle=True), {"batch_size": 4})


def webdataset_stream(folder):
    import webdataset

    shards = [str(folder / f"shard-{number}.tar") for number in range(4)]
    for number, shard in enumerate(shards):
        with webdataset.TarWriter(shard) as writer:
            for index in range(number, SIZE, len(shards)):
                writer.write({"__key__": str(index), "jpg": jpeg(index), "cls": index})
    dataset = webdataset.WebDataset(shards, shardshuffle=4, detshuffle=True, seed=7).shuffle(5, seed=7)
    return Pipeline(dataset.decode("torchrgb8").to_tuple("cls", "jpg"), {"batch_size": 4})


# ---- Text ----


def sentence(index, length=None):
    return " ".join(np.random.default_rng(index).choice(WORDS, length or 3 + index % 7))


def fast_tokenizer():
    import tokenizers
    import transformers

    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[MASK]", *WORDS])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "mask_token": "[MASK]"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)


def table(length=None):
    import datasets

    return datasets.Dataset.from_dict({"index": range(SIZE), "text": [sentence(i, length) for i in range(SIZE)]})


def datasets_table(_folder):
    import datasets

    images = [{"bytes": jpeg(index), "path": None} for index in range(SIZE)]
    dataset = table().add_column("image", images).cast_column("image", datasets.Image())
    return Pipeline(dataset.with_format("torch"), shuffled())


def datasets_stream(_folder):
    dataset = table().to_iterable_dataset(num_shards=4).shuffle(seed=7, buffer_size=5)
    return Pipeline(dataset, {"batch_size": 4})


class Sentences(data.Dataset):
    def __init__(self, tokenizer, length=None):
        self.tokenizer = tokenizer
        self.texts = [sentence(index, length) for index in range(SIZE)]

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, index):
        return {**self.tokenizer(self.texts[index], truncation=True, max_length=80), "index": index}


def padding_collator(_folder):
    import transformers

    tokenizer = fast_tokenizer()
    return Pipeline(Sentences(tokenizer), shuffled(collate_fn=transformers.DataCollatorWithPadding(tokenizer)))


def sequence_to_sequence_collator(_folder):
    import transformers

    tokenizer = fast_tokenizer()
    encoded = table().map(lambda rows: tokenizer(rows["text"], text_target=rows["text"]), batched=True)
    options = shuffled(collate_fn=transformers.DataCollatorForSeq2Seq(tokenizer))
    return Pipeline(encoded.remove_columns("text"), options)


def masking_collator(_folder):
    import transformers

    tokenizer = fast_tokenizer()
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.4)
    return Pipeline(Sentences(tokenizer, 60), shuffled(collate_fn=collator), augmented=("input_ids", "labels"))


PIPELINES = [
    *(timm_training, timm_evaluation, albumentations_training, albumentations_evaluation),
    *(monai_training, monai_evaluation, pyg),
    *(hdf5_opened_in_workers, hdf5_opened_before, lmdb_opened_in_workers, lmdb_opened_before),
    *(litdata_stream, webdataset_stream, datasets_table, datasets_stream),
    *(padding_collator, sequence_to_sequence_collator, masking_collator),
]
