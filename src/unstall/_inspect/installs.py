"""Tells a project that its author installed from a library that came from a package index."""

import functools
import importlib.metadata
import json
import os
import sys


@functools.cache
def is_project(package: str) -> bool:
    """For a package in site-packages: whether it was installed from a folder or a repository, or just put there."""
    folder = _folder_of(package)
    if folder is None:
        return False
    owners = list(importlib.metadata.distributions(name=package, path=[folder]))
    if not owners:  # its distribution has another name, as PIL's has
        owners = [one for one in importlib.metadata.distributions(path=[folder]) if _provides(one, package)]
    return all(map(_is_from_source, owners))


def _folder_of(package: str) -> str | None:
    space = getattr(sys.modules.get(package), "__dict__", {})
    place = next(iter(space.get("__path__") or ()), space.get("__file__"))
    return os.path.dirname(place) if isinstance(place, str) else None


def _provides(distribution: importlib.metadata.Distribution, package: str) -> bool:
    if (top_level := distribution.read_text("top_level.txt")) is not None:
        return package in top_level.split()
    files = f"\n{distribution.read_text('RECORD')}"
    return f"\n{package}/" in files or f"\n{package}." in files


def _is_from_source(distribution: importlib.metadata.Distribution) -> bool:
    if "conda" in (distribution.read_text("INSTALLER") or ""):  # it builds every package from a folder
        return False
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    return "dir_info" in origin or "vcs_info" in origin
