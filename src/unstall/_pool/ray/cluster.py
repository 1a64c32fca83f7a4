"""Joins the cluster, and says what it has room for."""

import math
import os
import random
from collections.abc import Iterable, Mapping
from typing import Any

try:
    import ray
except ImportError as error:
    raise ImportError(
        f"backend='ray' needs Ray, which could not be imported ({error}). Install it with `pip install 'unstall[ray]'`."
    ) from error

_OURS = (
    *("concurrency_groups", "get_if_exists", "lifetime", "max_concurrency", "max_pending_calls", "max_restarts"),
    *("max_task_retries", "name"),
)
_COUNTED = {"num_cpus": "CPU", "num_gpus": "GPU", "memory": "memory"}


def join() -> None:
    """Never starts a cluster: one on the trainer's own machine would only be slower than local workers."""
    if ray.is_initialized():
        return
    if not (address := os.environ.get("RAY_ADDRESS")):
        raise RuntimeError(
            "backend='ray' needs a Ray cluster. Call ray.init() before iterating, or set RAY_ADDRESS. To start one, "
            "run `ray start --head` on this machine and `ray start --address=HEAD:6379` on each of the others, "
            "and set RAY_ADDRESS=auto."
        )
    state = random.getstate()
    try:
        ray.init(address=address)
    except ConnectionError as error:
        raise ConnectionError(f"backend='ray' found no cluster at RAY_ADDRESS={address!r}: {error}") from error
    finally:
        random.setstate(state)


class Connection:
    """The present ``ray.init()``. After it, handles mean nothing, and a call of Ray's would start a new cluster."""

    def __init__(self) -> None:
        self._identity = _identity()

    def is_open(self) -> bool:
        return ray.is_initialized() and _identity() == self._identity


def _identity() -> tuple[str, str]:
    context = ray.runtime_context.get_runtime_context()  # unlike ray.get_runtime_context, it starts no cluster
    return context.get_job_id(), context.get_node_id()


class Needs:
    """What each actor asks of the cluster."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        if reserved := [name for name in _OURS if name in given]:
            raise ValueError(f"ray_options cannot set {', '.join(reserved)}: the loader manages its actors' lives.")
        # Spreading also keeps the actors out of the placement group that Ray Train has reserved for the trainers.
        placement = {} if "placement_group" in given else {"scheduling_strategy": "SPREAD"}
        self.options: dict[str, Any] = {"num_cpus": 1, **placement, **given}
        self._given = dict(given)

    def room(self) -> float:
        """How many more actors the cluster's free resources would hold, if none were split between nodes."""
        return self._fit([ray.available_resources()])

    def capacity(self) -> float:
        """How many actors the cluster would hold if it ran nothing else."""
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        return self._fit(node["Resources"] for node in nodes if node["Alive"])

    def _amounts(self) -> dict[str, float]:
        amounts = {name: self.options.get(option) for option, name in _COUNTED.items()}
        return {name: amount for name, amount in {**amounts, **(self.options.get("resources") or {})}.items() if amount}

    def _fit(self, nodes: Iterable[Mapping[str, float]]) -> float:
        if not (amounts := self._amounts()):
            return math.inf
        return sum(min(int(node.get(name, 0) / amount + 1e-6) for name, amount in amounts.items()) for node in nodes)

    def describe(self) -> str:
        free, total, amounts = ray.available_resources(), ray.cluster_resources(), self._amounts()
        each = " and ".join(f"{amount:g} {name}" for name, amount in amounts.items()) or "no resources"
        stock = "".join(f" Of the cluster's {total.get(n, 0):g} {n}, {free.get(n, 0):g} are free." for n in amounts)
        return f"Each actor needs {each}" + (f", with ray_options={self._given!r}." if self._given else ".") + stock
