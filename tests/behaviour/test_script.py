"""``unstall run``: the script behaves as under Python itself, and the setup reaches each process."""

import os
import py_compile
import sys
import textwrap
import venv
import zipapp

import pytest

from rebuilt import launch, python

RUN = ("-m", "unstall", "run")
ABOUT = """
import atexit, sys, threading, time, __main__
print(sys.argv, sys.path, __name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__))
print(vars(__main__) is globals(), __builtins__, "torch" in sys.modules)
threading.Thread(target=lambda: (time.sleep(0.1), print("late", __main__.time))).start()
atexit.register(lambda: print("at exit", sys.modules["__main__"] is __main__))
"""
SPAWN = """
import multiprocessing, pickle
class Point: pass
def echo(point): return point, __name__
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        point, name = pool.apply(echo, [Point()])
    print(type(point) is Point, name, pickle.dumps(point))
"""


def assert_as_python(folder, *arguments):
    ours, plain = (python(*launcher, *arguments, folder=folder) for launcher in (RUN, ()))
    assert (ours.returncode, ours.stdout, ours.stderr) == (plain.returncode, plain.stdout, plain.stderr)
    return ours


@pytest.mark.parametrize(
    ("source", "status"),
    [
        (ABOUT, 0),
        (SPAWN, 0),
        ("raise SystemExit(3)", 3),
        ("raise SystemExit(-2)", 254),
        ("raise SystemExit('no data')", 1),
        ("def fail():\n    raise KeyError('x') from ValueError()\nfail()", 1),
        ("import sys\nsys.excepthook = lambda *error: print('hooked')\n1 / 0", 1),
        ("import atexit\natexit.register(print, 'bye')\nraise KeyboardInterrupt", -2),
        ("x = (", 1),
        ("# coding: latin-1\nprint(ascii('\xe9'))", 0),
    ],
    ids=range(10),
)
@pytest.mark.skipif(os.name != "posix", reason="the statuses are POSIX's")
def test_output_and_status_are_pythons(tmp_path, source, status):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/train.py").write_text(source, encoding="latin-1")
    assert assert_as_python(tmp_path, "code/train.py", "--", "-h", "--version", "--ver", "a b").returncode == status


@pytest.mark.parametrize("name", ["app", "app.pyz", "app.pyc", "link.py"])
def test_a_folder_an_archive_bytecode_and_a_link_run(tmp_path, name):
    (tmp_path / "app").mkdir()
    (main := tmp_path / "app/__main__.py").write_text(ABOUT)
    zipapp.create_archive(main.parent)
    py_compile.compile(main, tmp_path / "app.pyc")
    (tmp_path / "link.py").symlink_to(main)
    assert assert_as_python(tmp_path, name).returncode == 0


@pytest.mark.parametrize(
    ("name", "why"),
    [("lost.py", "there is no such file"), (".", "it is a folder with no __main__"), ("sh", "it is a program")],
)
def test_what_cannot_run_is_named(tmp_path, name, why):
    done = python(*RUN, name, folder=tmp_path)
    assert done.returncode == 2
    assert f"cannot run {name!r}: {why}" in done.stderr


@pytest.mark.parametrize("module", ["job", "package", "package.inner"])
@pytest.mark.parametrize("source", [ABOUT, SPAWN], ids=["about", "spawn"])
def test_a_module_runs_as_with_python(tmp_path, module, source):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__init__.py").write_text("import sys; print('package', sys.argv[0] == '-m')")
    for name in ("job.py", "package/__main__.py", "package/inner.py"):
        (tmp_path / name).write_text(source)
    if (module, source) == ("package", SPAWN):  # Python itself cannot spawn from there
        (tmp_path / "package/__main__.py").write_text("raise SystemExit(0)")
    assert assert_as_python(tmp_path, "-m", module, "-m", "--set", "x").returncode == 0


@pytest.mark.parametrize(
    ("module", "words"),
    [("lost", "no module named 'lost'"), ("lost.inner", "no module named 'lost.inner'"), ("job.py", "leave out -m")],
)
def test_a_module_that_cannot_run_is_named(tmp_path, module, words):
    done = python(*RUN, "-m", module, folder=tmp_path)
    assert (done.returncode > 0, words in done.stderr, "Traceback" in done.stderr) == (True, True, False)


@pytest.mark.skipif(os.name != "posix", reason="writes a program with a first line that names its interpreter")
@pytest.mark.parametrize("command", ["run", "doctor"])
def test_a_console_program_runs_unless_it_is_another_pythons(tmp_path, command):
    (folder := tmp_path / "bin").mkdir()
    for name, interpreter in {"yolo": sys.executable, "foreign": "/elsewhere/bin/python3"}.items():
        (folder / name).write_text(f"#!{interpreter}\nimport sys\nprint(sys.argv)\nsys.exit(3)")
        (folder / name).chmod(0o755)
    (tmp_path / "yolo").mkdir()  # a folder of results with the program's name
    path = f"{folder}{os.pathsep}{os.environ['PATH']}"
    done = python("-m", "unstall", command, "yolo", "epochs=1", folder=tmp_path, PATH=path)
    assert (done.returncode, done.stdout) == (3, f"{[str(folder / 'yolo'), 'epochs=1']}\n")
    assert "belongs to another Python" in python("-m", "unstall", command, "foreign", folder=tmp_path, PATH=path).stderr


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["on_eror=skip"], "Did you mean on_error?"),
        (["on_error=ignore"], "on_error should be 'raise', 'skip' or 'replace'"),
        (["threads_per_worker"], "should be NAME=VALUE"),
        (["image_cache_bytes=2GB"], "image_cache_bytes should be a whole number"),
        (["mode=torch", "threads_per_worker=4"], "cannot be used with mode='torch'"),
        (["num_workers=4"], "Give any other value where the loader is built"),
        (["device=cdua"], "device='cdua' names no device"),
    ],
)
def test_a_bad_option_is_an_error_before_the_script_starts(tmp_path, settings, words):
    (tmp_path / "train.py").write_text("print('started')")
    done = python(*RUN, *(f"--set={setting}" for setting in settings), "train.py", folder=tmp_path)
    assert (done.returncode, done.stdout, words in done.stderr) == (2, "", True)


@pytest.mark.slow
def test_options_reach_the_script_and_its_children_and_import_no_torch(tmp_path):
    source = """
        import subprocess, sys
        print("torch" in sys.modules, flush=True)
        import torch, unstall
        unstall.install(fuse=False)
        print(len(list(torch.utils.data.DataLoader(range(9), 2))), flush=True)
        if not sys.argv[1:]:
            subprocess.run([sys.executable, __file__, "child"], check=True)
    """
    settings = ("--set", "steps-per-epoch=7", "--set", "max_errors=none", "--set", "max_buffer_bytes=2e9")
    assert launch(tmp_path, source, launcher=(*RUN, *settings)).split() == ["False", "7"] * 2


def test_the_setup_waits_for_torch_in_each_process_and_harms_none(tmp_path):
    """With a stand-in for torch, which starts quickly."""
    venv.create(tmp_path / "other", symlinks=True)
    files = {
        "site/sitecustomize.py": "import builtins; builtins.customised = True",
        "site/torch.py": "import os; threads = os.environ['THREADS']",
        "site/probe.py": "import torch\ndef setup(): print('setup', torch.threads, flush=True)",
        "child.py": """
            import importlib.util, os, sys
            assert customised and not any('_startup' in entry for entry in sys.path)
            assert importlib.util.find_spec('torch').origin.endswith('torch.py') and 'torch' not in sys.modules
            os.environ['THREADS'] = sys.argv[1]
            import torch
            print('imported', type(torch.__loader__).__name__, flush=True)
        """,
        "parent.py": """
            import os, subprocess, sys
            os.environ['THREADS'] = 'parent'
            for python, name in (sys.executable, 'child'), ('other/bin/python', 'other'):
                subprocess.run([python, 'child.py', name], check=True)
            import torch
        """,
    }
    (tmp_path / "site").mkdir()
    for name, source in files.items():
        (tmp_path / name).write_text(textwrap.dedent(source))
    source = (
        "from unstall._startup.script import run_script; raise SystemExit(run_script('parent.py', setup='probe:setup'))"
    )
    done = python("-c", source, folder=tmp_path, PYTHONPATH=str(tmp_path / "site"))
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == ["setup child", *["imported SourceFileLoader"] * 2, "setup parent"]


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_does_not_return_to_the_caller(tmp_path):
    (tmp_path / "forks.py").write_text("import os\nif os.fork(): os.wait()")
    assert launch(tmp_path, "from unstall._startup.script import run_script; print(run_script('forks.py'))") == "0\n"


@pytest.mark.slow
def test_a_script_may_itself_use_unstall_before_it_imports_torch(tmp_path):
    source = """
        import os, sys
        os.environ["OMP_NUM_THREADS"] = "1"
        import unstall
        ours = unstall.DataLoader
        unstall.install()
        import torch
        loader = torch.utils.data.DataLoader(range(2), num_workers=1, collate_fn=lambda _: os.getpid())
        print(torch.get_num_threads(), len({*loader, *loader}), {"accelerate", "lightning"} & set(sys.modules))
    """
    assert launch(tmp_path, source, launcher=RUN, OMP_NUM_THREADS="2") == "1 1 set()\n"
