"""Ray Train runs the ranks, and each rank's loader has actors of its own on the same cluster.

    RAY_ADDRESS=auto python examples/ray_train.py [--ranks 2] [--loaders 4] [--gpu]

Do not call ``ray.train.torch.prepare_data_loader``. With several ranks it builds torch's loader in place of this one,
and the workers are then local again. ``sampler=`` and ``device=`` below do all that it would.
"""

import argparse
import os
import time

import ray
import ray.train.torch
import torch
from torch.utils.data import Dataset, DistributedSampler

import unstall

FEATURES = 32


class Decoded(Dataset):
    """Stands in for samples that are expensive to decode. Each also says which actor made it."""

    def __len__(self):
        return 512

    def __getitem__(self, index):
        time.sleep(0.002)
        label = index % 2
        return torch.randn(FEATURES) + label, label, ray.get_runtime_context().get_actor_id()


def train(config):
    dataset = Decoded()
    sampler = DistributedSampler(dataset)
    model = ray.train.torch.prepare_model(torch.nn.Linear(FEATURES, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    samples, actors = 0, set()
    with unstall.DataLoader(
        dataset,
        batch_size=32,
        sampler=sampler,
        device=ray.train.torch.get_device(),
        num_workers=config["loaders"],
        backend="ray",
    ) as loader:
        for epoch in range(config["epochs"]):
            sampler.set_epoch(epoch)
            for inputs, labels, makers in loader:
                loss = torch.nn.functional.cross_entropy(model(inputs), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                samples += len(labels)
                actors.update(makers)
            ray.train.report({"loss": loss.item(), "wait_share": loader.report().wait_share})
    rank = ray.train.get_context().get_world_rank()
    actors.discard(ray.get_runtime_context().get_actor_id())
    print(f"rank {rank}: {samples} samples, loaded by {len(actors)} other actors, loss {loss.item():.3f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--loaders", type=int, default=4, help="actors for each rank; each needs a CPU, as a rank does")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--storage", help="where Ray Train keeps its results")
    options = parser.parse_args()
    ray.init(address=os.environ.get("RAY_ADDRESS", "auto"))
    ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"loaders": options.loaders, "epochs": options.epochs},
        scaling_config=ray.train.ScalingConfig(num_workers=options.ranks, use_gpu=options.gpu),
        run_config=ray.train.RunConfig(storage_path=options.storage),
    ).fit()


if __name__ == "__main__":
    main()
