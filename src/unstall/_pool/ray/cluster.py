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

_RESERVED_OPTIONS = (
    "concurrency_groups",
    "get_if_exists",
    "lifetime",
    "max_concurrency",
    "max_pending_calls",
    "max_restarts",
    "max_task_retries",
    "name",
)
_RESOURCE_OF_OPTION = {"num_cpus": "CPU", "num_gpus": "GPU", "memory": "memory"}
_ROUNDING_SLACK = 1e-6  # amounts may be fractions, and 0.3 / 0.1 is just under 3


def connect() -> None:
    """Connect to the cluster at ``RAY_ADDRESS``, unless the program has connected to one already.

    It never starts a cluster: one on the main process's own machine would only be slower than local workers.
    """
    if ray.is_initialized():
        return
    address = os.environ.get("RAY_ADDRESS")
    if not address:
        raise RuntimeError(
            "backend='ray' needs a Ray cluster. Call ray.init() before iterating, or set RAY_ADDRESS. To start one, "
            "run `ray start --head` on this machine and `ray start --address=HEAD:6379` on each of the others, "
            "and set RAY_ADDRESS=auto."
        )
    random_state = random.getstate()  # connecting must not change the user's draws
    try:
        ray.init(address=address)
    except ConnectionError as error:
        raise ConnectionError(f"backend='ray' found no cluster at RAY_ADDRESS={address!r}: {error}") from error
    finally:
        random.setstate(random_state)


class RaySession:
    """Stands for the ``ray.init()`` that was in force when this was made. It owns nothing.

    Once that has been shut down, its handles mean nothing, and a call of Ray's would start a new cluster. So whatever
    may outlive it checks `is_open` before it calls Ray.
    """

    def __init__(self) -> None:
        self._identity = _session_identity()

    def is_open(self) -> bool:
        """False after ``ray.shutdown()``, even if the program has called ``ray.init()`` again."""
        return ray.is_initialized() and _session_identity() == self._identity


def _session_identity() -> tuple[str, str]:
    context = ray.runtime_context.get_runtime_context()  # unlike ray.get_runtime_context, it starts no cluster
    return context.get_job_id(), context.get_node_id()


class ActorRequirements:
    """What each actor asks of the cluster, from the user's ``ray_options``. A launcher and its pools share one.

    Attributes:
        options: The user's options over unstall's defaults, to be passed to Ray.
    """

    def __init__(self, user_options: Mapping[str, Any]) -> None:
        reserved = [name for name in _RESERVED_OPTIONS if name in user_options]
        if reserved:
            raise ValueError(f"ray_options cannot set {', '.join(reserved)}: the loader manages its actors' lives.")
        defaults: dict[str, Any] = {"num_cpus": 1}
        if "placement_group" not in user_options:
            # Spreading also keeps the actors out of the placement group that Ray Train has reserved for training.
            defaults["scheduling_strategy"] = "SPREAD"
        self.options = {**defaults, **user_options}
        self._user_options = dict(user_options)

    def room(self) -> float:
        """How many more actors the cluster's free resources would hold, if none were split between nodes."""
        return self._count_fitting([ray.available_resources()])

    def capacity(self) -> float:
        """How many actors the cluster would hold if it ran nothing else."""
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        return self._count_fitting(node["Resources"] for node in nodes if node["Alive"])

    def describe(self) -> str:
        """Sentences for an error message: what each actor needs, and how much of that the cluster has."""
        free = ray.available_resources()
        total = ray.cluster_resources()
        amounts = self._amounts()
        needs = " and ".join(f"{amount:g} {name}" for name, amount in amounts.items())
        text = f"Each actor needs {needs or 'no resources'}"
        if self._user_options:
            text += f", with ray_options={self._user_options!r}"
        text += "."
        for name in amounts:
            text += f" Of the cluster's {total.get(name, 0):g} {name}, {free.get(name, 0):g} are free."
        return text

    def _amounts(self) -> dict[str, float]:
        """How much an actor takes of each resource that it needs at all."""
        amounts = {name: self.options.get(option) for option, name in _RESOURCE_OF_OPTION.items()}
        amounts.update(self.options.get("resources") or {})
        return {name: amount for name, amount in amounts.items() if amount}

    def _count_fitting(self, nodes: Iterable[Mapping[str, float]]) -> float:
        """How many actors fit on nodes with these resources. It is infinite if an actor needs none."""
        amounts = self._amounts()
        if not amounts:
            return math.inf
        count = 0
        for resources in nodes:
            count += min(int(resources.get(name, 0) / amount + _ROUNDING_SLACK) for name, amount in amounts.items())
        return count
