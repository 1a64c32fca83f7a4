"""A drop-in PyTorch ``DataLoader`` that keeps training fed, on exactly the right data."""

from unstall._loader import DataLoader

__all__ = ["DataLoader"]
