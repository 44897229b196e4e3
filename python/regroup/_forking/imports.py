"""Makes a worker's imports in the fork server, as far as they come out as in a fresh worker."""

from __future__ import annotations

import contextlib
import importlib
import os
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from regroup._forking.description import Description, borrowed, loaded_files
from regroup._forking.prologue import Prologue, Setting, Use

# The launcher gives each worker its own value of these.
_PER_WORKER = (
    "RANK",
    "ROLE_RANK",
    "LOCAL_RANK",
    "TORCHELASTIC_RESTART_COUNT",
    "TORCHELASTIC_ERROR_FILE",
)
_PYTORCHS = ("TORCH_", "PYTORCH_", "ATEN_", "C10_")
# Variables that begin like this are read at import where it cannot be watched: by native code, or
# by a search of the whole environment. CUDA's own are read only when it is initialised.
_READ_UNSEEN = (
    *_PYTORCHS,
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO_", "BLIS_", "DNNL_", "ONEDNN_", "NPY_"),
    *("GLOG_", "KINETO_", "ARROW_", "JE_", "MIMALLOC_", "TQDM_", "FSSPEC_", "REGROUP_LOG_LEVEL"),
)
# Importing Lightning sets it. It chooses how PyTorch counts devices, and changes no answer.
_WITHOUT_EFFECT = "PYTORCH_NVML_BASED_CUDA_CHECK"
# The allocator of PyArrow, which `datasets` imports, does without this thread after a fork.
_HARMLESS_THREAD = "jemalloc_bg_thd\n"


class Unfit(Exception):
    """Only the first `count` steps of the plan can be made on behalf of a worker."""

    def __init__(self, count: int, why: str) -> None:
        super().__init__(why)
        self.count = count


class _Listed(str):
    """A variable's name from a listing of them all. Copying the environment asks for none of them."""


class Imports:
    """The imports that this process has made for the workers, and what they depend on."""

    def __init__(self, worker: Description, prologue: Prologue, count: int) -> None:
        """Makes the first `count` steps of the plan, which is the prologue and then the worker's
        module `on_demand`. After Unfit, start a new process."""
        self._worker, self._prologue = worker, prologue
        self._index = 0
        self._first_reads: dict[str, int] = {}  # By variable: the index of the step that read it.
        self._late_reads: set[str] | None = None  # Those of `on_demand`, if that is imported.
        self._settings: dict[str, str] = {}  # What the server has set for the prologue.
        self._unset: set[str] = set()  # What the prologue sets, and the server cannot.
        self._taken: list[tuple[ModuleType, str, object]] = []  # What the prologue looks up.
        self._searched: set[str] = set()  # Top-level modules, since the last check.
        self._generators: list[random.Random] = []  # Those that the system has seeded.
        self._checked = loaded_files()
        self._stamps = {file: _stamp(file) for file in (*prologue.sources, *self._checked.values())}
        for name, file in self._checked.items():
            if worker.files.get(name, file) != file:
                raise Unfit(0, f"the program has its own module {name}")
        self._descriptors = os.listdir("/proc/self/fd")
        original = dict(os.environ)
        with self._watching():
            for self._index, step in enumerate(prologue.steps[:count]):
                if isinstance(step, Setting):
                    self._set(step)
                elif step.attributes or step.module not in sys.modules:
                    self._use(step)
            self._index = len(prologue.steps)
            if self._index < count:
                self._import_on_demand()
        self._values = dict(os.environ)
        changed = {*worker.environment, *self._values}
        changed = {name for name in changed if self.conflicts(name, worker.environment.get(name))}
        if changed:
            index, name = min((self._first_reader(name), name) for name in changed)
            raise Unfit(index, f"the program sets {name}, which is read at import")
        for name in self._settings:  # A replacement makes these settings again.
            del os.environ[name]
        os.environ.update({name: original[name] for name in self._settings if name in original})

    def conflicts(self, variable: str, value: str | None, *, at_start: bool = False) -> bool:
        """Whether the imports might have come out otherwise if the program had given the variable
        that value, or if the process had had it `at_start`."""
        if variable == _WITHOUT_EFFECT or self._values.get(variable) == value:
            return False
        if at_start or variable in self._unset:
            return self._is_read(variable)
        late = self._late_reads
        return late is not None and (variable in late or variable.startswith(_PYTORCHS))

    def are_stale(self) -> bool:
        """Whether any of the code has changed on disk."""
        return any(_stamp(file) != stamp for file, stamp in self._stamps.items())

    def reseed(self) -> None:
        """Gives a forked process random numbers of its own. Python does that for `random` alone."""
        for generator in self._generators:
            generator.seed()
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()
        if torch := sys.modules.get("torch"):
            torch.default_generator.seed()
        if multiprocessing := sys.modules.get("multiprocessing"):
            multiprocessing.current_process().authkey = os.urandom(32)

    def _is_read(self, variable: str) -> bool:
        return variable in self._first_reads or variable.startswith(_READ_UNSEEN)

    def _first_reader(self, variable: str) -> int:
        """The first step that would have seen the program's value of the variable."""
        if variable not in self._unset:
            return len(self._prologue.steps)
        return 0 if variable.startswith(_READ_UNSEEN) else self._first_reads[variable]

    def _set(self, setting: Setting) -> None:
        name = setting.variable
        # The server has imported Regroup's core before it comes to any setting.
        if setting.value is None or name in _PER_WORKER or name.startswith("REGROUP_"):
            self._unset.add(name)
        elif not setting.is_default or name not in dict(os.environ):
            os.environ[name] = self._settings[name] = setting.value

    def _import_on_demand(self) -> None:
        """The program has run by the time that a fresh worker imports this module. So it must have
        left the module's library as it was, and the variables that the import reads."""
        name = self._worker.on_demand or ""
        library = name.partition(".")[0]
        if name in sys.modules or name not in self._worker.files or library not in sys.modules:
            return
        self._late_reads = set()
        self._use(Use(name))
        for module, own in borrowed(library).items():
            if patches := set(self._worker.borrowed.get(module, ())) - set(own):
                raise Unfit(self._index, f"the program gives {module} {min(patches)}")

    def _use(self, use: Use) -> None:
        try:
            value = importlib.import_module(use.module)
            for name in use.attributes:
                owner = value
                if not isinstance(owner, ModuleType):
                    break
                if not hasattr(owner, name):
                    importlib.import_module(f"{owner.__name__}.{name}")
                value = getattr(owner, name)
                self._taken.append((owner, name, value))
        except Exception as error:
            raise Unfit(self._index, f"importing {use} raises {error!r}") from error
        if why := self._objection():
            raise Unfit(self._index, f"importing {use} {why}")

    def _objection(self) -> str | None:
        """What the last step has done, if no worker may be forked from this process any more."""
        for variable in _PER_WORKER:
            if variable in self._first_reads:
                return f"reads {variable}"
        for variable, _ in self._settings.items() - dict(os.environ).items():
            return f"changes {variable}, which the program has set"
        for owner, name, value in self._taken:
            if vars(owner).get(name, value) is not value:
                return f"replaces {owner.__name__}.{name}, which the program has taken"
        searched, self._searched = self._searched, set()
        for name in filter(self._prologue.is_shadowed, searched):
            return f"looks for {name}, which the program has in its folder"
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            return "initialises CUDA"
        if os.listdir("/proc/self/fd") != self._descriptors:
            return "leaves a file or a device open"
        if _has_threads() and _has_threads_after_fork():
            return "starts a thread"
        files = loaded_files()
        for module in files.keys() - self._checked.keys():
            if self._worker.files.get(module) != files[module]:
                return f"loads {files[module]}, which the workers have not"
            self._stamps[files[module]] = _stamp(files[module])
        self._checked = files
        return None

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """Notes the variables and modules that are looked up, and the generators that get a random
        seed."""
        imports, plain, plain_seed = self, type(os.environ), random.Random.seed

        class Environment(plain):  # type: ignore[valid-type, misc]
            def __getitem__(self, name: str) -> Any:
                if not isinstance(name, _Listed):
                    imports._first_reads.setdefault(name, imports._index)
                    if imports._late_reads is not None:
                        imports._late_reads.add(name)
                return super().__getitem__(name)

            def __iter__(self) -> Iterator[str]:
                return map(_Listed, super().__iter__())

        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            self._generators = [each for each in self._generators if each is not generator]
            if a is None:
                self._generators.append(generator)
            plain_seed(generator, a, version)

        def find_spec(name: str, path: object = None, target: object = None) -> None:
            if path is None:
                self._searched.add(name)

        sys.meta_path.insert(0, finder := SimpleNamespace(find_spec=find_spec))
        os.environ.__class__, random.Random.seed = Environment, seed  # type: ignore[assignment, method-assign]
        try:
            yield
        finally:
            sys.meta_path.remove(finder)
            os.environ.__class__, random.Random.seed = plain, plain_seed  # type: ignore[method-assign]


def _stamp(file: str) -> tuple[int, ...]:
    try:
        status = os.stat(file)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


def thread_names() -> list[str]:
    names = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # The thread has just ended.
            names.append((task / "comm").read_text())
    return names


def _has_threads() -> bool:
    return sum(name != _HARMLESS_THREAD for name in thread_names()) > 1


def _has_threads_after_fork() -> bool:
    """A library that is ready for a fork, as OpenBLAS is, ends its threads before one."""
    if (pid := os.fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)
    return _has_threads()
