"""Lightning on two processes. Lightning shards the loader, and each rank keeps its workers for the whole run.

    pip install lightning
    python examples/lightning_ddp.py [--strategy ddp_spawn]

It runs on the CPU, so that it needs no GPU. The only line that is unstall's is the one that makes the loader.
"""

import argparse
import os

import lightning
import torch
from torch import nn

import unstall


class Points(torch.utils.data.Dataset):
    def __init__(self):
        self.points = torch.randn(256, 8, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        point = self.points[index]
        return {"input": point + 0.1 * torch.randn(8), "target": point.sum(0, keepdim=True), "worker": os.getpid()}


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(8, 1)
        self.workers, self.loss = set(), None

    def train_dataloader(self):
        # Give `shuffle` by name: Lightning cannot rebuild any loader that got it by position.
        return unstall.DataLoader(Points(), batch_size=16, shuffle=True, num_workers=1)

    def training_step(self, batch):
        loss = nn.functional.mse_loss(self.net(batch["input"]), batch["target"])
        self.workers.update(batch["worker"].tolist())
        self.loss = loss.item()
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)

    def on_train_end(self):
        summary = f"{self.global_step} steps, {len(self.workers)} worker, loss {self.loss:.2f}"
        print(f"rank {self.global_rank}: {summary}\n", end="", flush=True)  # one write, or the ranks' lines mix


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--strategy", choices=["ddp", "ddp_spawn"], default="ddp")
    strategy = parser.parse_args().strategy
    lightning.seed_everything(0)
    lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=5, barebones=True).fit(Regression())
