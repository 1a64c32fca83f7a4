"""A plain training loop that is stopped in mid-epoch, and resumed to the very same weights.

    python examples/plain_loop.py

The dataset adds noise to each sample. The resumed run gets the same noise, even with another number of workers.
"""

import io

import torch
from torch import nn

import unstall

STEPS, STOP = 40, 13


class NoisyPoints(torch.utils.data.Dataset):
    def __init__(self):
        self.points = torch.randn(256, 8, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        point = self.points[index]
        return point + 0.1 * torch.randn(8), point.sum(0, keepdim=True)


def train(until, workers, checkpoint=None):
    """Returns a checkpoint, and the last loss."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Linear(8, 1).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    # With a generator of its own, the loader's state covers the shuffles of later epochs too.
    generator = torch.Generator().manual_seed(0)
    loader = unstall.DataLoader(
        NoisyPoints(), 32, shuffle=True, num_workers=workers, generator=generator, device=device
    )

    parts, step = {"model": model, "optimizer": optimizer, "loader": loader}, 0
    if checkpoint is not None:
        step = checkpoint["step"]
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])

    while step < until:
        for inputs, targets in loader:
            loss = nn.functional.mse_loss(model(inputs), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if step == until:
                break
    return {"step": step, **{name: part.state_dict() for name, part in parts.items()}}, loss.item()


if __name__ == "__main__":
    unbroken, loss = train(STEPS, workers=2)
    print(f"unbroken: {STEPS} steps, loss {loss:.4f}")

    file = io.BytesIO()
    torch.save(train(STOP, workers=2)[0], file)
    file.seek(0)
    resumed, loss = train(STEPS, workers=1, checkpoint=torch.load(file))
    print(f"resumed after {STOP}: {STEPS} steps, loss {loss:.4f}")
    print("same weights:", torch.equal(unbroken["model"]["weight"], resumed["model"]["weight"]))
