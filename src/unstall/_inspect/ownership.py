"""Tells the user's code from a library's. It imports neither torch nor NumPy.

There are three answers, since the callers know different things and need different things:

- `is_user_module` judges a module by its name: it is the user's unless it is installed.
- `UserCodeScope` is wider, for change detection. It also takes in the user's installed projects.
- `path_in_library` judges a file by its path, for the doctor, which has only stack frames.
"""

import functools
import importlib.metadata
import json
import os
import site
import sys
import sysconfig

from unstall._util.package import FOLDER, package_of

_CORE_PACKAGES = frozenset({"torch", "numpy", "unstall", "typing_extensions"}) | sys.stdlib_module_names
_STANDARD_LIBRARY_FOLDER = os.path.join(sysconfig.get_path("stdlib"), "")
_INSTALL_FOLDER_NAMES = ("site-packages", "dist-packages")
_INSTALL_FOLDERS = tuple(
    os.path.join(os.path.normcase(folder), "")
    for folder in {sysconfig.get_path("purelib"), sysconfig.get_path("platlib"), *site.getsitepackages()}
    if folder != sys.prefix
)


def is_core_module(name: object) -> bool:
    """Whether a module belongs to the standard library, torch, NumPy, typing_extensions or unstall.

    Their classes are taken as constant. Those of other libraries may have attributes that users set.
    """
    package = package_of(name)
    return package in _CORE_PACKAGES and not _shadows_standard_library(package)


def is_user_module(name: object) -> bool:
    """Whether the module of this name is the user's, and not an installed library's.

    `name` is often a ``__module__``, which may be anything. A module with no file, or that is not loaded, counts as
    the user's.
    """
    if name in ("__main__", "__mp_main__"):
        return True
    if not isinstance(name, str) or is_core_module(name):
        return False
    module = sys.modules.get(name)
    if not hasattr(module, "__dict__"):
        return True
    file = vars(module).get("__file__")
    return not (isinstance(file, str) and _is_installed_file(file))


class UserCodeScope:
    """The modules whose code one walk reads as the user's. Each walk owns one, and adjusts it as it goes.

    Users install their own projects too. So beside what `is_user_module` accepts, the scope holds the packages that
    were installed from source, and those that define a dataset, wherever they came from.
    """

    def __init__(self, *, includes_installed: bool) -> None:
        self.includes_installed = includes_installed
        self.dataset_packages: set[str] = set()

    def includes(self, name: object) -> bool:
        """Whether the module of this name is in the scope."""
        if is_user_module(name):
            return True
        if not self.includes_installed or is_core_module(name):
            return False
        package = package_of(name)
        return package in self.dataset_packages or _is_installed_project(package)


@functools.lru_cache(maxsize=1024)
def path_in_library(path: str) -> str | None:
    """A library's file as a short path, such as ``PIL/Image.py``. None if the file is the user's."""
    for folder_name in _INSTALL_FOLDER_NAMES:
        folder = f"{os.sep}{folder_name}{os.sep}"
        if folder in path:
            return path.rpartition(folder)[2]
    if path.startswith(FOLDER):
        return os.path.join("unstall", path.removeprefix(FOLDER))
    if path.startswith((_STANDARD_LIBRARY_FOLDER, "<frozen ")):
        return path.removeprefix(_STANDARD_LIBRARY_FOLDER)
    return None


@functools.cache
def _shadows_standard_library(package: str) -> bool:
    """Whether the user has a module of their own under a standard name, such as ``code.py`` or ``dataclasses.py``."""
    if package not in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(package), "__file__", None)
    return isinstance(file, str) and not file.startswith((sys.base_prefix, sys.base_exec_prefix))


@functools.cache
def _is_installed_file(file: str) -> bool:
    file = os.path.normcase(file)
    if file.startswith(_INSTALL_FOLDERS):
        return True
    return any(f"{folder_name}{os.sep}" in file for folder_name in _INSTALL_FOLDER_NAMES)


@functools.cache
def _is_installed_project(package: str) -> bool:
    """Whether an installed package came from a folder or a repository, or was just put there, and not from an index."""
    folder = _install_folder_of(package)
    if folder is None:
        return False
    distributions = list(importlib.metadata.distributions(name=package, path=[folder]))
    if not distributions:  # its distribution has another name, as PIL's has
        distributions = _providers_of(package, folder)
    return all(map(_was_installed_from_source, distributions))


def _install_folder_of(package: str) -> str | None:
    """The folder that holds a loaded package, or a module of one file."""
    namespace = getattr(sys.modules.get(package), "__dict__", {})
    package_folders = namespace.get("__path__") or ()
    location = next(iter(package_folders), namespace.get("__file__"))
    if not isinstance(location, str):
        return None
    return os.path.dirname(location)


def _providers_of(package: str, folder: str) -> list[importlib.metadata.Distribution]:
    """The distributions that hold a package. Their lists of files are long, and are read only if need be."""
    top_levels = [
        (found, found.read_text("top_level.txt")) for found in importlib.metadata.distributions(path=[folder])
    ]
    named = [found for found, top_level in top_levels if package in (top_level or "").split()]
    if named:
        return named
    return [found for found, top_level in top_levels if top_level is None and _lists_files_of(found, package)]


def _lists_files_of(distribution: importlib.metadata.Distribution, package: str) -> bool:
    files = f"\n{distribution.read_text('RECORD')}"
    return f"\n{package}/" in files or f"\n{package}." in files


def _was_installed_from_source(distribution: importlib.metadata.Distribution) -> bool:
    installer = distribution.read_text("INSTALLER") or ""
    if "conda" in installer:  # it builds every package from a folder
        return False
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    return "dir_info" in origin or "vcs_info" in origin
