"""Replacements that come from the fork server, against those that start afresh.

Most jobs here import small stand-ins under the names of real libraries, which takes no time.
"""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import BUILD, ROOT, WORKERS, clean_environment, launch

from regroup._forking.prologue import Prologue

KILL = "kill@rank=1,step=2"
DEBUG = {"REGROUP_LOG_LEVEL": "debug"}
LIBRARY = "import os\nimporter = os.getpid()\n"


def run(folder, *program, library="", prologue="", inject=(KILL,), **settings):
    """Runs workers/replaced.py. It imports `scipy`, then its own module with the code `prologue`,
    and then `peft`, whose code ends in `library`. `scipy.late` stands for `torch._dynamo`.
    Returns the outcome, and the reports of the replacements."""
    for name, code in (("scipy", "def solve(): pass\nclass Solver: pass"), ("peft", library)):
        (folder / "site" / name).mkdir(parents=True, exist_ok=True)
        (folder / "site" / name / "__init__.py").write_text(LIBRARY + code)
    late = "from scipy import solve\nvalue = os.getenv('LATE') or solve()"
    (folder / "site/scipy/late.py").write_text(LIBRARY + late)
    (folder / "code").mkdir(exist_ok=True)
    (folder / "code/own.py").write_text("import os\n" + prologue)
    shutil.copy(WORKERS / "replaced.py", folder / "code/__main__.py")
    settings = {"strategies": "recover", "packages": [folder / "site"]} | settings
    outcome = launch(folder, 2, *(program or ["code/__main__.py"]), inject=inject, **settings)
    replacements = [each for each in outcome.reports if each["is_replacement"]]
    for each in folder.glob("[0-9]*.json"):
        each.unlink()
    assert replacements
    return outcome, replacements


@pytest.mark.parametrize(
    "command",
    [
        "code/__main__.py a -b",
        "-u -O -X faulthandler -W error::UserWarning code/__main__.py",
        "-m replaced a -b",
        "-m package a",
        "-c 'import replaced' a",
        "-m regroup.auto code/__main__.py a",
    ],
)
def test_a_forked_worker_finds_what_a_fresh_one_does(tmp_path, command):
    (tmp_path / "package").mkdir()
    (tmp_path / "own.py").touch()
    for name in ("replaced.py", "package/__main__.py"):
        shutil.copy(WORKERS / "replaced.py", tmp_path / name)
    _, [forked] = run(tmp_path, *shlex.split(command))
    _, [fresh] = run(tmp_path, *shlex.split(command), flags=["--no-fork-server"])
    assert (forked["preloaded"], fresh["preloaded"]) == (["scipy", "peft"], [])
    assert forked["process"] == fresh["process"]


def test_forks_share_no_random_numbers(tmp_path):
    library = "import numpy.random, random\ngenerator = random.Random()\nfixed = random.Random(1)"
    prologue = """import numpy, peft, random
found = [numpy.random.rand(), random.random(), peft.generator.random(), peft.fixed.random()]"""
    inject = [KILL, "kill@rank=1,step=3"]
    _, [first, second] = run(tmp_path, library=library, prologue=prologue, inject=inject)
    assert first["preloaded"] == second["preloaded"] == ["scipy", "peft"]
    assert [a == b for a, b in zip(first["found"], second["found"])] == [False, False, False, True]


@pytest.mark.parametrize(
    ("library", "prologue", "found"),
    [
        ("value = os.getenv('RANK')", "", "1"),
        ("value = os.getenv('HF_HOME')", "os.environ['HF_HOME'] = os.getenv('RANK')", "1"),
        ("value = os.environ['A'] = 'theirs'", "os.environ['A'] = 'mine'", "theirs"),
        ("import threading as t; t.Thread(target=t.Event().wait, daemon=True).start()", "", None),
        ("file = open(__file__)", "", None),
        ("import typing; value = typing.added", "import typing; typing.added = 1", 1),
        (
            "from scipy import solve; value = solve()",
            "import scipy; scipy.solve = lambda: 'patched'",
            "patched",
        ),
        (
            "import scipy\nclass Derived(scipy.Solver): pass\nvalue = Derived.__base__.__name__",
            "import scipy\nclass Mine: pass\nscipy.Solver = Mine",
            "Mine",
        ),
        ("value = 'installed'", "import sys; sys.path.insert(0, 'vendored')", "vendored"),
        ("from helper import value", "import sys; sys.path.insert(0, 'vendored')", "vendored"),
        ("import scipy; value = getattr(scipy, 'n', 1)", "import scipy; scipy.n = 2", 2),
        ("value = os.umask(0o22)", "os.umask(0o77)", 0o77),
        ("import random; value = random.getrandbits(8)", "import random; random.seed(1)", 34),
        ("import importlib.util as u; value = bool(u.find_spec('own'))", "", True),
        (
            "import scipy; scipy.solve = None",
            "from scipy import solve\nimport peft\nfound = callable(solve)",
            True,
        ),
    ],
)
def test_an_import_that_would_differ_is_left_to_the_worker(tmp_path, library, prologue, found):
    (tmp_path / "vendored").mkdir()
    (tmp_path / "site").mkdir()
    for place in ("site", "vendored"):
        (tmp_path / place / "helper.py").write_text(f"value = {place!r}")
    if "installed" in library:
        (tmp_path / "vendored/peft.py").write_text(LIBRARY + "value = 'vendored'")
    _, [replacement] = run(tmp_path, library=library, prologue=prologue)
    assert (replacement["preloaded"], replacement["found"]) == (["scipy"], found)


def test_an_ordinary_script_is_forked_with_its_settings(tmp_path):
    prologue = """import logging
from dataclasses import dataclass
found = os.getenv("HF_HOME", "unset")
os.environ["HF_HOME"] = "mine"
os.environ.setdefault("OPENBLAS_NUM_THREADS", "3")
os.environ.setdefault("RANK", "0")
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["LOCAL_RANK"]
log = logging.getLogger(__name__)
@dataclass
class Settings:
    rate: float = 1e-3
import peft
found = [found, peft.value]
os.environ.update(HF_HOME="too late")"""
    library = "value = os.environ['HF_HOME'] + os.environ['OPENBLAS_NUM_THREADS']"
    _, [replacement] = run(tmp_path, library=library, prologue=prologue)
    assert replacement["preloaded"] == ["scipy", "peft"]
    assert replacement["found"] == ["unset", "mine3"]


@pytest.mark.parametrize(
    ("files", "last"),
    [
        ({"main": "import a\nimport csv", "a": "import abc\nprepare()\nimport re"}, "abc"),
        ({"main": "from p import a\nimport csv", "p/a": "from . import b", "p/b": "f()"}, "gc"),
        ({"main": "import a, csv", "a": "import a\nif __name__ == '__main__': f()"}, "csv"),
        ({"main": "def f(x: int = 1) -> None:\n prepare()\nimport csv"}, "csv"),
        ({"main": "def f(x=prepare()): pass\nimport csv"}, "gc"),
        ({"main": "@prepare\ndef f(): pass\nimport csv"}, "gc"),
        ({"main": "class A:\n x = prepare()\nimport csv"}, "gc"),
        ({"main": "class A(metaclass=M): pass\nimport csv"}, "gc"),
        ({"main": "def int(): prepare()\nx = int()\nimport csv"}, "gc"),
        ({"main": "import sys\nx = 'csv' in sys.modules\nimport csv"}, "sys"),
        ({"main": "if x:\n import csv"}, "gc"),
        ({"main": "import absent, csv"}, "gc"),
        ({"main": "import tqdm, csv", "tqdm": "prepare()"}, "gc"),
    ],
)
def test_the_prologue_ends_at_the_first_code_that_could_prepare_an_import(tmp_path, files, last):
    for name, code in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.py").write_text("import gc\n" + code)
    steps = Prologue([str(tmp_path / "main.py")], str(tmp_path), ["tqdm"]).steps
    assert str(steps[-1]) == last


def test_the_libraries_that_lightning_needs_are_imported_in_its_place():
    imported = ["numpy", "torch.nn", "torch", "torchmetrics", "lightning", "peft"]
    steps = Prologue(["-c", "import lightning, csv"], None, imported).steps
    assert list(map(str, steps)) == ["numpy", "torch.nn", "torch", "csv"]


@pytest.mark.parametrize(
    ("preparation", "preloaded", "found"),
    [
        ("print()", ["scipy", "peft", "scipy.late"], None),
        ("scipy.solve = functools.partial(str, 'patched')", ["scipy", "peft"], "patched"),
        ("os.environ.update(LATE='set')", ["scipy", "peft"], "set"),
        ("if 'REGROUP_SPARE' in os.environ: os.environ['LATE'] = 'spare'", [], "spare"),
    ],
)
def test_the_import_on_demand_is_made_unless_the_script_prepares_it(
    tmp_path, preparation, preloaded, found
):
    prologue = f"import functools, peft, scipy\nprint()\n{preparation}\n"
    prologue += "from scipy.late import value as found"
    _, [replacement] = run(tmp_path, prologue=prologue)
    assert (replacement["preloaded"], replacement["found"]) == (preloaded, found)


@pytest.mark.parametrize(
    ("library", "prologue"),
    [
        ("", "os.environ['OMP_NUM_THREADS'] = str(2)"),
        ("os.getenv('A')", "os.environ['A'] = os.getenv('REGROUP_SPARE', '0')"),
        ("os.getenv('REGROUP_SPARE')", ""),
    ],
)
def test_a_worker_starts_afresh_if_its_variables_would_change_the_imports(
    tmp_path, library, prologue
):
    _, [replacement] = run(tmp_path, library=library, prologue=prologue, variables={"A": "0"})
    assert replacement["preloaded"] == []


def test_a_variable_that_no_import_reads_costs_nothing(tmp_path):
    prologue = "os.environ['CUDA_VISIBLE_DEVICES'] = str()"
    _, [replacement] = run(tmp_path, library="dict(os.environ)", prologue=prologue)
    assert replacement["preloaded"] == ["scipy", "peft"]


def test_a_variable_that_is_set_after_the_job_starts_nothing_again(tmp_path):
    prologue = (
        "import atexit, peft; atexit.register(os.environ.update, LATE='2'); import scipy.late"
    )
    _, [replacement] = run(tmp_path, prologue=prologue)
    assert replacement["preloaded"] == ["scipy", "peft", "scipy.late"]


def test_a_command_that_the_server_cannot_share_is_started_afresh(tmp_path):
    shutil.copy(WORKERS / "replaced.py", tmp_path)
    (tmp_path / "own.py").write_text(LIBRARY + "open('runs', 'a').write('x')")
    _, [replacement] = run(tmp_path, "-mreplaced", "argument")
    assert replacement["preloaded"] == [] and (tmp_path / "runs").read_text() == "xxx"


def test_the_server_imports_nothing_from_the_scripts_folder(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/scipy.py").write_text(LIBRARY)
    _, [replacement] = run(tmp_path)
    assert "scipy" not in replacement["preloaded"]


@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), 9)", "os._exit(3)", "time.sleep(600)"])
def test_a_server_that_dies_or_hangs_costs_no_replacement(tmp_path, ending):
    library = f"import sys, time\nif 'own' not in sys.modules: open('fired', 'w'); {ending}"
    _, [replacement] = run(tmp_path, library=library)
    assert replacement["preloaded"] == [] and (tmp_path / "fired").exists()


def test_a_script_that_must_be_first_to_import_a_library_is_first(tmp_path):
    prologue = "import sys\nassert 'peft' not in sys.modules, 'import me before peft'"
    outcome, [replacement] = run(tmp_path, prologue=prologue)
    assert "AssertionError" not in outcome.log and replacement["preloaded"] == ["scipy"]


@pytest.mark.parametrize(
    ("ending", "death"),
    [
        ("raise SystemExit(7)", "exited with status 7"),
        ("raise ValueError", "exited with status 1"),
        ("os.kill(os.getpid(), 15)", "ended by signal 15"),
    ],
)
def test_the_launcher_sees_how_a_forked_worker_ends(tmp_path, ending, death):
    prologue = f"""import peft, sys
importer = os.getpid()
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1" and peft.importer != importer:
    print("output of", importer)
    print("errors of", importer, file=sys.stderr)
    {ending}"""
    outcome, _ = run(tmp_path, prologue=prologue)
    [pid] = re.findall(r"\[spare\] output of (\d+)", outcome.log)
    assert f"[spare] errors of {pid}" in outcome.log and f"process {pid} {death}" in outcome.log


EDITS = """import subprocess, peft, regroup, scipy
from pathlib import Path
def body(step):
    # In step 3, the forked replacement shows that there is a server with the old code.
    if step.number == 3 and scipy.importer != os.getpid():
        for file in (__file__, scipy.__file__):
            Path(file).write_text(Path(file).read_text() + "\\nversion = 2")
        {then}
"""


def test_a_restart_of_all_workers_runs_the_code_on_disk(tmp_path):
    # The steps go on until the restart has come.
    command = [str(BUILD / "bin/regroup"), "ctl", "restart", "run0"]
    prologue = EDITS.format(then=f"subprocess.Popen({command})")
    prologue += "last_step = lambda job: job.step + 1 if 'version' in globals() else 1 << 40"
    outcome, _ = run(tmp_path, prologue=prologue)
    assert sorted(each["versions"] for each in outcome.reports) == 3 * [[1, 1]] + 2 * [[2, 2]]


def test_a_replacement_runs_the_code_on_disk(tmp_path):
    inject = [KILL, "kill@rank=0,step=4"]
    _, replacements = run(tmp_path, prologue=EDITS.format(then="pass"), inject=inject)
    found = sorted((each["versions"], each["preloaded"]) for each in replacements)
    assert found == [([1, 1], ["scipy", "peft"]), ([2, 2], [])]


def test_a_description_that_comes_with_the_servers_refusal_holds_up_no_replacement(tmp_path):
    # The launcher is stopped while the server sends both.
    library = """import signal, socket, sys
from regroup._forking.description import connect
if "own" not in sys.modules:
    os.kill(os.getppid(), signal.SIGSTOP)
    with connect() as launcher:
        socket.send_fds(launcher, [b"description"], [0])
    def leave(status, plain=os._exit):
        open("fired", "w")
        os.kill(os.getppid(), signal.SIGCONT)
        plain(status)
    os._exit = leave"""
    prologue = "os.environ['OMP_NUM_THREADS'] = str(2)"
    _, [replacement] = run(tmp_path, library=library, prologue=prologue)
    assert replacement["preloaded"] == [] and (tmp_path / "fired").exists()


def test_a_frozen_standby_costs_no_restart(tmp_path):
    # The second standby stops once it has called the launcher, and step 3 waits for that.
    library = """import signal, socket
receive, forks = socket.recv_fds, []
os.register_at_fork(after_in_parent=lambda: forks.append(1))
def freeze(*arguments):
    socket.recv_fds = receive
    if len(forks) == 1:
        os.symlink(f"/proc/{os.getpid()}/stat", "frozen")
        os.kill(os.getpid(), signal.SIGSTOP)
    return receive(*arguments)
socket.recv_fds = freeze"""
    prologue = """import time
def body(step):
    while step.number == 3 and not (os.path.exists("frozen") and ") T" in open("frozen").read()):
        time.sleep(0.01)"""
    inject = [KILL, "kill@rank=0,step=4"]
    outcome, replacements = run(tmp_path, library=library, prologue=prologue, inject=inject)
    assert outcome.log.count("ended by signal") == 2
    assert [each["preloaded"] for each in replacements] == 2 * [["scipy", "peft"]]


def test_the_server_and_its_standby_end_with_a_killed_launcher_and_workers_do_not(tmp_path):
    (tmp_path / "train.py").write_text("""import os, time
from regroup._forking.description import describe_to_launcher
describe_to_launcher()
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0": os._exit(1)
os.mkfifo("gate")
print("waits", flush=True)
open("gate").read()
open("survived", "w")""")
    command = ["timeout", "-s", "KILL", "120", BUILD / "bin/regroup", "run", "--"]
    command += [sys.executable, tmp_path / "train.py"]
    environment = clean_environment() | DEBUG | {"PYTHONPATH": str(BUILD / "python")}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, **pipes) as timeout:
        log = ""
        while "waits" not in log or "comes from" not in log:
            line = timeout.stdout.readline()
            assert line, log
            log += line
        [server] = re.findall(r"process (\d+), is ready", log)
        launcher = Path(f"/proc/{server}/stat").read_text().rpartition(")")[2].split()[1]
        subprocess.run(["sh", "-c", f"kill -KILL {launcher}"], check=True)
    # A zombie has ended, whether or not this machine's first process reaps it.
    lives = f"grep -qsE '\\) [^Z] [0-9]+ {server} ' /proc/[0-9]*/stat"
    ending = f"while {lives}; do sleep 0.01; done; echo > gate"
    ending += "; until [ -e survived ]; do sleep 0.01; done"
    subprocess.run(["sh", "-c", ending], cwd=tmp_path, timeout=60, check=True)


@pytest.mark.parametrize("auto", [[], ["-m", "regroup.auto"]])
def test_pytorch_workers_are_forked_with_seeds_of_their_own(tmp_path, auto):
    (tmp_path / "train.py").write_text(f"""import runpy, sys
import torch
print("preloaded", "torch._dynamo" in sys.modules)
print("seed", torch.initial_seed())
runpy.run_path({str(ROOT / "examples/torch/finetune.py")!r}, run_name="__main__")
from torch.distributed._functional_collectives import traceable_collective_remaps as remaps
print("wrapped", [each.__name__ for each in remaps if each is torch.distributed.batch_isend_irecv])
""")
    program = [*auto, "train.py", ROOT / "LICENSE", "--model", "tiny", "--steps", 6]
    inject = [KILL, "kill@rank=1,step=4"] if auto else [KILL]
    log = launch(tmp_path, 2, *program, inject=inject, strategies="recover").log
    assert re.findall(r"preloaded (\w+)", log) == 2 * ["False"] + len(inject) * ["True"]
    assert len(set(re.findall(r"seed (\d+)", log))) == 2 + len(inject)
    weights = re.findall(r"weights (\w+)", log)
    assert len(weights) == 2 and len(set(weights)) == 1
    wrapped = re.findall(r"wrapped (.*)", log)
    assert len(wrapped) == 2 and len(set(wrapped)) == 1
