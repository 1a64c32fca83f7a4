"""A small language model on a sharded stream and two ranks. It is stopped by SIGTERM, and resumes to the same weights.

    python examples/language_model.py

That starts this file three times under torchrun: once unbroken, once to be stopped, and once to resume.
"""

import os
import pydoc_data.topics
import random
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed import checkpoint

import unstall

CONTEXT, EPOCHS, STOP_AFTER_STEPS = 32, 2, 25


class Paragraphs(torch.utils.data.IterableDataset):
    """Paragraphs of Python's language reference. It knows nothing of ranks, workers or states."""

    def __init__(self):
        text = "\n\n".join(text for _, text in sorted(pydoc_data.topics.topics.items()))
        self.paragraphs = [paragraph for paragraph in text.split("\n\n") if len(paragraph) > CONTEXT][:1201]

    def __iter__(self):
        return iter(random.sample(self.paragraphs, len(self.paragraphs)))


def random_window(paragraph):
    start = random.randrange(len(paragraph) - CONTEXT)
    return torch.tensor([min(ord(character), 127) for character in paragraph[start : start + CONTEXT + 1]])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(128, 32)
        self.recurrent = nn.GRU(32, 64, batch_first=True)
        self.output = nn.Linear(64, 128)

    def forward(self, tokens):
        return self.output(self.recurrent(self.embedding(tokens))[0])


def train(folder):
    """One rank's training. It goes on from the checkpoint in `folder`, if there is one."""
    stop_asked = torch.zeros(1)
    signal.signal(signal.SIGTERM, lambda *_: stop_asked.fill_(1))
    distributed.init_process_group("gloo")
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Model())
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    stream = unstall.shard(Paragraphs(), transform=random_window)
    generator = torch.Generator().manual_seed(distributed.get_rank())
    loader = unstall.DataLoader(stream, 10, num_workers=1, generator=generator, uneven="stop")

    state = {"model": model, "loader": loader, "epoch": 0, "step": 0}
    if (folder / "checkpoint").exists():
        checkpoint.load(state, checkpoint_id=folder / "checkpoint")

    while state["epoch"] < EPOCHS:
        for tokens in loader:
            loss = nn.functional.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            state["step"] += 1
            if distributed.get_rank() == 0:
                print(f"step {state['step']}, loss {loss.item():.3f}", flush=True)
            # The signal may reach the ranks at different steps, and they must stop at the same one.
            should_stop = stop_asked.clone()
            distributed.all_reduce(should_stop)
            if should_stop:
                checkpoint.save(state, checkpoint_id=folder / "checkpoint")
                return
        state["epoch"] += 1
    if distributed.get_rank() == 0:
        torch.save(model.state_dict(), folder / "weights.pt")


def launch(folder, stop_after=None):
    """Runs two ranks, and returns the last line that they print. They get SIGTERM after `stop_after` steps."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    folder.mkdir(exist_ok=True)
    with (
        open(folder / "errors.txt", "w") as errors,
        subprocess.Popen([sys.executable, *torchrun, __file__, folder], stdout=subprocess.PIPE, stderr=errors) as job,
    ):
        lines = []
        for line in job.stdout:
            lines.append(line.decode().strip())
            if len(lines) == stop_after:
                job.terminate()
    if not (folder / ("checkpoint" if stop_after else "weights.pt")).exists():
        sys.exit((folder / "errors.txt").read_text())
    return lines[-1]


if __name__ == "__main__" and "RANK" in os.environ:
    train(Path(sys.argv[1]))
    distributed.destroy_process_group()
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        unbroken, broken = Path(name, "unbroken"), Path(name, "broken")
        print("unbroken:", launch(unbroken))
        print("stopped:", launch(broken, STOP_AFTER_STEPS))
        print("resumed:", launch(broken))
        first, second = (torch.load(folder / "weights.pt") for folder in (unbroken, broken))
        print("same weights:", all(torch.equal(first[key], second[key]) for key in first))
