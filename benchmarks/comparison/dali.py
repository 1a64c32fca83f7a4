"""NVIDIA DALI's CPU pipeline. It cannot run a Dataset: this rewrites `data.photos` in its operators."""

import functools

import unstall

from .contenders import Contender
from .data import MEAN, SIDE, STD


def _iterator(folder, job, *, numbered):
    """If `numbered`, the files are read in order and each one's label is its place, so that batches can be checked."""
    from nvidia.dali import fn, pipeline_def, types
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    paths, labels = map(list, zip(*folder.samples, strict=True))

    @pipeline_def(batch_size=job.batch_size, num_threads=job.workers, device_id=None, seed=0)
    def augmented():
        files, targets = fn.readers.file(
            files=paths,
            labels=list(range(len(paths))) if numbered else labels,
            shuffle_after_epoch=not numbered,
            name="files",
        )
        crops = fn.decoders.image_random_crop(files, device="cpu", random_area=(0.08, 1.0))  # decodes only the crop
        images = fn.crop_mirror_normalize(
            fn.resize(crops, size=(SIDE, SIDE)),
            mean=[255 * value for value in MEAN],
            std=[255 * value for value in STD],
            mirror=fn.random.coin_flip(),
            dtype=types.FLOAT,
        )
        return images, targets

    return DALIGenericIterator(augmented(), ["image", "label"], reader_name="files", auto_reset=True)


_MODULES = ("nvidia.dali.plugin.pytorch",)
SHUFFLED = Contender(functools.partial(_iterator, numbered=False), _MODULES)
NUMBERED = Contender(functools.partial(_iterator, numbered=True), _MODULES)
PREFETCHED = Contender(lambda folder, job: unstall.prefetch(NUMBERED.make(folder, job)), _MODULES)


def places(batch):
    """Of a numbered batch's samples."""
    return batch[0]["label"].flatten().tolist()
