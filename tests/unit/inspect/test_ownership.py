"""The three answers to whether code is the user's or a library's."""

import json
import os
import sys
import types

import pytest

from unstall._inspect import ownership
from unstall._inspect.ownership import UserCodeScope, is_core_module, is_user_module, path_in_library

FROM_FOLDER = json.dumps({"dir_info": {}})
FROM_REPOSITORY = json.dumps({"vcs_info": {}})
FROM_ARCHIVE = json.dumps({"archive_info": {}})


@pytest.fixture
def load(monkeypatch):
    """Pretends that a module was loaded from a file. Answers are cached by name, so they are forgotten around it."""

    def forget():
        ownership._is_installed_project.cache_clear()
        ownership._shadows_standard_library.cache_clear()

    def load(name, file):
        module = types.ModuleType(name)
        module.__file__ = str(file)
        monkeypatch.setitem(sys.modules, name, module)

    forget()
    yield load
    forget()


@pytest.fixture
def install(load, tmp_path):
    """Pretends that the module ``gadgets`` is installed, by a distribution with these metadata files."""

    def install(distribution, files):
        folder = tmp_path / "site-packages"
        load("gadgets", folder / "gadgets.py")
        metadata = folder / f"{distribution}-1.0.dist-info"
        metadata.mkdir(parents=True)
        for name, text in files.items():
            (metadata / name).write_text(text)

    return install


@pytest.mark.parametrize("name", ["os.path", "torch.nn", "numpy", "unstall._loader"])
def test_core_modules_are_never_the_users(name):
    assert is_core_module(name)
    assert not is_user_module(name)
    assert not UserCodeScope(includes_installed=True).includes(name)


@pytest.mark.parametrize("name", ["__main__", "__mp_main__", "a_module_that_is_not_loaded"])
def test_the_script_and_unknown_modules_are_the_users(name):
    assert is_user_module(name)
    assert UserCodeScope(includes_installed=False).includes(name)


def test_a_name_that_is_no_string_is_nobodys():
    assert not is_user_module(None)
    assert not is_core_module(None)


@pytest.mark.parametrize(("folder", "expected"), [("src", True), ("site-packages", False), ("dist-packages", False)])
def test_a_module_is_the_users_unless_it_is_installed(load, tmp_path, folder, expected):
    load("gadgets", tmp_path / folder / "gadgets.py")
    assert is_user_module("gadgets") is expected


def test_a_users_module_may_have_a_standard_name(load):
    load("colorsys", os.path.join(os.sep, "project", "colorsys.py"))
    assert not is_core_module("colorsys")
    assert is_user_module("colorsys")


@pytest.mark.parametrize(
    ("distribution", "files", "expected"),
    [
        pytest.param("gadgets", {}, False, id="index"),
        pytest.param("gadgets", {"direct_url.json": FROM_FOLDER}, True, id="folder"),
        pytest.param("gadgets", {"direct_url.json": FROM_REPOSITORY}, True, id="repository"),
        pytest.param("gadgets", {"direct_url.json": FROM_ARCHIVE}, False, id="archive"),
        pytest.param("gadgets", {"direct_url.json": FROM_FOLDER, "INSTALLER": "conda"}, False, id="conda"),
        pytest.param("kit", {"top_level.txt": "gadgets\n"}, False, id="index, named in top_level"),
        pytest.param("kit", {"RECORD": "gadgets.py,,\n"}, False, id="index, named in RECORD"),
        pytest.param("kit", {"RECORD": "more_gadgets.py,,\n"}, True, id="just put there"),
    ],
)
def test_the_scope_takes_in_projects_that_were_installed_from_source(install, distribution, files, expected):
    install(distribution, files)
    assert UserCodeScope(includes_installed=True).includes("gadgets") is expected
    assert not UserCodeScope(includes_installed=False).includes("gadgets")
    assert not is_user_module("gadgets")


def test_the_scope_takes_in_a_package_that_defines_a_dataset(install):
    install("gadgets", {})
    scope = UserCodeScope(includes_installed=True)
    scope.dataset_packages.add("gadgets")
    assert scope.includes("gadgets")
    scope.includes_installed = False
    assert not scope.includes("gadgets")


@pytest.mark.parametrize("folder", ["site-packages", "dist-packages"])
def test_an_installed_file_is_named_from_its_package(folder):
    assert path_in_library(os.path.join(os.sep, "env", folder, "PIL", "Image.py")) == os.path.join("PIL", "Image.py")


def test_files_of_unstall_and_python_have_short_paths():
    assert path_in_library(ownership.__file__) == os.path.join("unstall", "_inspect", "ownership.py")
    assert path_in_library(json.__file__) == os.path.join("json", "__init__.py")
    assert path_in_library("<frozen runpy>") == "<frozen runpy>"


@pytest.mark.parametrize("path", [os.path.join(os.sep, "project", "train.py"), "<stdin>"])
def test_the_users_files_have_no_path_in_a_library(path):
    assert path_in_library(path) is None
