"""Chooses which of ``install()``'s options one loader gets. They are defaults, and not each suits every loader."""

import logging
from collections.abc import Mapping
from typing import Any

from torch.utils import data

from unstall._config.arguments import read_workers
from unstall._config.checks import check_added_arguments
from unstall._config.install_options import NAMES, with_defaults
from unstall._doctor.recording.trainers import is_dispatched
from unstall._sampling import samplers
from unstall.integrations._torch_loaders import name_loader

_LOG = logging.getLogger("unstall")
_NEED_WORKERS = ("image_cache_bytes", "num_workers")
_CHANGE_LENGTH = ("steps_per_epoch", "uneven")


def suitable_options(loader: Any, options: Mapping[str, Any], logged: set[str]) -> dict[str, Any]:
    """Return the options that suit a loader. Each other one is logged, unless its name is in `logged` already."""
    suitable: dict[str, Any] = {}
    for name in sorted(options, key=NAMES.index):
        reason = _why_unsuitable(loader, name, {**suitable, name: options[name]})
        if reason is None:
            suitable[name] = options[name]
        elif name not in logged:
            logged.add(name)
            _LOG.warning("unstall.install() does not give %s to %s: %s", name, name_loader(loader), reason)
    return suitable


def may_change_length(options: Mapping[str, Any]) -> bool:
    return any(options.get(name) is not None for name in _CHANGE_LENGTH)


def _why_unsuitable(loader: Any, name: str, options: dict[str, Any]) -> str | None:
    """Say why the loader cannot have this option, which is the last of `options`."""
    value = options[name]
    if name in _NEED_WORKERS and value and not loader.num_workers:
        return "it has no workers."
    if name == "persistent_workers" and loader.persistent_workers:
        return "it was built with persistent_workers=True."
    if name in _CHANGE_LENGTH and value is not None and type(loader).__len__ is not data.DataLoader.__len__:
        return "its class has a __len__ of its own."
    if name == "steps_per_epoch" and value is not None and _skips_batches(loader):
        return "it skips the batches before a resume, so it gives the rest of that pass once."
    if name == "uneven" and value is not None and _is_evened_by_accelerate(loader, value):
        return "Accelerate decides how many batches each rank gets."
    workers = read_workers(options.get("num_workers", loader.num_workers))
    try:
        check_added_arguments(with_defaults(options | {"device": None}), loader.dataset, workers)
    except ValueError as error:
        return str(error)
    return None


def _skips_batches(loader: Any) -> bool:
    """Whether it comes from Accelerate's ``skip_first_batches``. Each further pass would skip them too."""
    return any(hasattr(sampler, "skip_batches") for sampler in (loader.sampler, loader.batch_sampler))


def _is_evened_by_accelerate(loader: Any, uneven: str) -> bool:
    if uneven != "allow":
        return is_dispatched(loader)  # only one rank would iterate, and it would wait for the others
    layers = samplers.layers(loader.batch_sampler or loader.sampler)
    return any(getattr(layer, "even_batches", False) is True for layer in layers)
