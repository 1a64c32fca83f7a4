"""Where this process stands among the ranks of a distributed run."""

import os
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

# Launchers say in one of these how many ranks they have started on this machine.
_LOCAL_RANKS_VARIABLES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")


class Topology(NamedTuple):
    """The ranks that divide the data between them, as they were at one moment.

    Do not keep one from epoch to epoch: a program may make its process group after it has made its loader.
    """

    rank: int = 0
    world_size: int = 1


def current_topology(group: Any = None) -> Topology:
    """The topology of a process group. Without one, that of the default group, or else of a single process."""
    if group is not None:
        return Topology(group.rank(), group.size())
    if dist.is_available() and dist.is_initialized():
        return Topology(dist.get_rank(), dist.get_world_size())
    return Topology()


def local_ranks() -> int:
    """How many ranks share this machine."""
    for name in _LOCAL_RANKS_VARIABLES:
        value = os.environ.get(name, "")
        if value.isdecimal():
            return max(1, int(value))
    world_size = current_topology().world_size
    if world_size == 1:
        return 1
    # Lightning and mp.spawn set none of the variables. There is at most one rank for each GPU.
    gpus = torch.cuda.device_count()
    if gpus == 0:
        return world_size
    return min(world_size, gpus)
