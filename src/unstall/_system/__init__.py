"""What the operating system offers this process: kernel features, cores, memory and resource limits."""

from unstall._system.cores import cores_of_this_rank, usable_cores
from unstall._system.features import use_linux_features
from unstall._system.memory import default_buffer_bytes, free_bytes, private_bytes

__all__ = [
    "cores_of_this_rank",
    "default_buffer_bytes",
    "free_bytes",
    "private_bytes",
    "usable_cores",
    "use_linux_features",
]
