"""Train under Lightning on JPEGs that NVIDIA DALI decodes, with every step of every epoch.

    pip install lightning nvidia-dali-cuda130
    python examples/dali.py

Lightning stops an epoch at len(), and a batch limit stops it sooner. DALI rewinds only once it has reached its end,
so the epoch after would be short. `unstall.prefetch` takes it to that end. DALI runs on the CPU here: for a GPU, give
the pipeline a `device_id`, and decode with `device="mixed"`.
"""

import tempfile
from pathlib import Path

import lightning
import numpy as np
import torch
from nvidia.dali import fn, pipeline_def, types
from nvidia.dali.plugin.pytorch import DALIGenericIterator
from PIL import Image

import unstall

COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}
PICTURES_PER_COLOUR, BATCH_SIZE, SIDE = 32, 8, 16


def write_pictures(folder):
    noise = np.random.default_rng(0)
    for name, colour in COLOURS.items():
        (folder / name).mkdir()
        for number in range(PICTURES_PER_COLOUR):
            pixels = noise.normal(colour, 30, (2 * SIDE, 2 * SIDE, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{number}.jpg")


@pipeline_def(batch_size=BATCH_SIZE, num_threads=2, device_id=None, seed=0)
def pictures(folder):
    files, labels = fn.readers.file(file_root=str(folder), random_shuffle=True, name="files")
    images = fn.random_resized_crop(fn.decoders.image(files, device="cpu"), size=SIDE)
    return fn.crop_mirror_normalize(images, mean=128, std=64, mirror=fn.random.coin_flip(), dtype=types.FLOAT), labels


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * SIDE * SIDE, len(COLOURS)))
        self.hits = []

    def training_step(self, batch):
        (outputs,) = batch  # DALI gives one dictionary for each pipeline
        scores, labels = self.net(outputs["image"]), outputs["label"].squeeze(1).long()
        self.hits.append((scores.argmax(1) == labels).float().mean().item())
        return torch.nn.functional.cross_entropy(scores, labels)

    def on_train_epoch_end(self):
        print(f"epoch {self.current_epoch}: {len(self.hits)} steps, accuracy {np.mean(self.hits):.2f}")
        self.hits.clear()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def main():
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        write_pictures(Path(folder))
        source = DALIGenericIterator(pictures(folder), ["image", "label"], reader_name="files", auto_reset=True)
        trainer = lightning.Trainer(
            max_epochs=4,
            limit_train_batches=10,  # of 12
            devices=1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        with unstall.prefetch(source) as loader:
            trainer.fit(Classifier(), loader)


if __name__ == "__main__":
    main()
