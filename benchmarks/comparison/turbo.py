"""TurboLoader. It cannot run a Dataset: it reads a tar archive, and has ImageNet's training augmentation built in."""

import tarfile
from pathlib import Path

from .contenders import Contender
from .data import SIDE


def _loader(folder, job):
    """Writing the archive counts towards its first batch, in the first round."""
    import turboloader

    archive = Path(folder.root).with_suffix(".tar")
    if not archive.exists():
        with tarfile.open(archive, "w", format=tarfile.USTAR_FORMAT) as tar:
            for number, (path, _) in enumerate(folder.samples):
                tar.add(path, f"{number:07d}.jpg")
    return turboloader.DataLoader(
        str(archive),
        job.batch_size,
        num_workers=job.workers,
        shuffle=True,
        image_size=SIDE,
        train_aug=True,
        transform=turboloader.ImageNetNormalize(),
        output_format="pytorch",
    )


SHUFFLED = Contender(_loader, ("turboloader",))
