"""Reads a program's prologue, without running it.

The prologue is the statements at the start that cannot prepare an import: imports, definitions,
constants and settings of `os.environ`. It leads through the modules that the program imports, and
ends at the first statement that is not known to be of that kind. So a process that makes the
prologue's settings and imports of libraries, in order, has them as a fresh worker would.
"""

from __future__ import annotations

import ast
import importlib.util
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

# The packages that the server may import, beside the standard library. Of any other, nothing says
# that its import is the same for every worker.
LIBRARIES = (
    *("numpy", "torch", "scipy", "pandas", "torchvision", "torchdata", "accelerate", "datasets"),
    *("transformers", "peft", "diffusers", "trl", "megatron.core"),
)
# These prepare no other import. Each worker imports them itself, and the server imports the
# libraries that they need. Lightning and TorchMetrics read the rank.
_BYSTANDERS = (
    *("lightning", "pytorch_lightning", "torchmetrics", "torchaudio", "timm", "einops", "sklearn"),
    *("huggingface_hub", "safetensors", "tokenizers", "tiktoken", "evaluate", "PIL", "matplotlib"),
    *("wandb", "tensorboard", "tqdm", "rich", "click", "hydra", "omegaconf", "yaml", "psutil"),
    *("packaging", "requests", "typing_extensions"),
)
# Calling these, or decorating with them, changes nothing that an import could see.
_PURE = {
    *("builtins.int", "builtins.float", "builtins.str", "builtins.bool", "builtins.property"),
    *("builtins.staticmethod", "builtins.classmethod", "abc.abstractmethod", "typing.TypeVar"),
    *("os.getenv", "os.environ.get", "os.path.join", "os.path.dirname", "os.path.abspath"),
    *("dataclasses.dataclass", "dataclasses.field", "contextlib.contextmanager", "pathlib.Path"),
    *("functools.cache", "functools.lru_cache", "functools.cached_property", "datetime.timedelta"),
    *("logging.getLogger", "torch.no_grad", "torch.inference_mode"),
}
_OPERATIONS = (
    *(ast.Constant, ast.Tuple, ast.List, ast.Set, ast.Dict, ast.JoinedStr, ast.FormattedValue),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Subscript, ast.Attribute),
)
# Python calls these without a call in the source.
_HOOKS = ("__new__", "__init_subclass__", "__class_getitem__")


@dataclass(frozen=True)
class Use:
    """The import of a module, and then a look-up in it, which may import more."""

    module: str
    attributes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return ".".join((self.module, *self.attributes))


@dataclass(frozen=True)
class Setting:
    variable: str
    value: str | None
    """None if it is not a constant."""
    is_default: bool


class _End(Exception):
    """The prologue ends here."""


@dataclass
class _Scope:
    module: str
    package: str
    names: dict[str, Use | None]
    """What each name has been imported from. None if the program has defined it."""

    def meaning(self, node: ast.expr) -> Use | None:
        if isinstance(node, ast.Name):
            return self.names.get(node.id, Use("builtins", (node.id,)))
        if isinstance(node, ast.Attribute) and (owner := self.meaning(node.value)):
            return Use(owner.module, (*owner.attributes, node.attr))
        return None


class Prologue:
    def __init__(self, program: list[str], folder: str | None, imported: Iterable[str]) -> None:
        """`program` is a script, `-m MODULE` or `-c CODE`, and `folder` is first on its path.
        `imported` has a worker's modules, in the order in which their imports ended."""
        self.steps: list[Use | Setting] = []
        self.sources: list[str] = []
        """The files that have been read."""
        self.end = program[0]
        """Where the prologue ends."""
        self._path = sys.path if folder is None else [folder, *sys.path]
        self._imported = list(imported)
        self._specs: dict[str, ModuleSpec] = {}
        self._computed: set[str] = set()  # The variables whose values are not constants.
        with suppress(_End, ImportError, OSError, SyntaxError, ValueError, RecursionError):
            self._start(program)

    def is_shadowed(self, name: str) -> bool:
        """Whether the program's folder changes what a search for a top-level module finds."""
        specs = [PathFinder.find_spec(name, path) for path in (self._path, sys.path)]
        return len({spec and (spec.origin,) for spec in specs}) > 1

    def _start(self, program: list[str]) -> None:
        if program[0] == "-c":
            return self._read_body(ast.parse(program[1]).body, "-c", _Scope("__main__", "", {}))
        if program[0] != "-m":
            return self._read_file(program[0], _Scope("__main__", "", {}))
        name = program[1]
        if (spec := self._find(name)).submodule_search_locations is not None:
            self._import(name)
            spec = self._find(name := f"{name}.__main__")
        return self._read_file(spec.origin or "", _Scope("__main__", name.rpartition(".")[0], {}))

    def _is_in(self, name: str, packages: Iterable[str]) -> bool:
        is_listed = any(f"{name}.".startswith(f"{each}.") for each in packages)
        return is_listed and not self.is_shadowed(name.partition(".")[0])

    def _is_shared(self, name: str) -> bool:
        """Whether the server imports that module."""
        return self._is_in(name, (*LIBRARIES, "regroup", *sys.stdlib_module_names))

    def _find(self, name: str) -> ModuleSpec:
        parent, _, last = name.rpartition(".")
        if parent:
            self._import(parent)
            path = list(self._find(parent).submodule_search_locations or ())
            spec = PathFinder.find_spec(last, path)
        else:
            spec = PathFinder.find_spec(name, self._path) or importlib.util.find_spec(name)
        if spec is None:
            raise ModuleNotFoundError(name)
        return spec

    def _import(self, name: str) -> None:
        if self._is_shared(name):
            self.steps.append(Use(name))
        elif self._is_in(name, _BYSTANDERS):
            earlier = self._imported[: self._imported.index(name)]
            packages = tuple(f"{each}." for each in LIBRARIES if self._is_shared(each))
            self.steps += [Use(each) for each in earlier if f"{each}.".startswith(packages)]
        elif name not in self._specs:
            spec = self._find(name)
            if self._specs.setdefault(name, spec) is spec and spec.origin is not None:
                is_package = spec.submodule_search_locations is not None
                package = name if is_package else name.rpartition(".")[0]
                self._read_file(spec.origin, _Scope(name, package, {}))

    def _take(self, module: str, name: str) -> None:
        """Follows `from module import name`."""
        if name == "*":
            raise _End
        if self._is_shared(module):
            self.steps.append(Use(module, (name,)))
        elif f"{module}.{name}" in self._imported or self._is_submodule(module, name):
            self._import(f"{module}.{name}")

    def _is_submodule(self, module: str, name: str) -> bool:
        path = module in self._specs and self._specs[module].submodule_search_locations
        return bool(path and PathFinder.find_spec(name, list(path)))

    def _read_file(self, file: str, scope: _Scope) -> None:
        if not file.endswith(".py"):
            raise _End
        self.sources.append(file)
        self._read_body(ast.parse(Path(file).read_bytes()).body, file, scope)

    def _read_body(self, body: list[ast.stmt], file: str, scope: _Scope) -> None:
        for statement in body:
            self.end = f"{file}:{statement.lineno}"
            if getattr(statement, "name", None) == "__getattr__":  # It runs at a look-up.
                raise _End
            self._read(statement, scope)

    def _read(self, statement: ast.stmt, scope: _Scope) -> None:
        match statement:
            case ast.Import(aliases):
                for each in aliases:
                    self._import(each.name)
                    bound = each.name if each.asname else each.name.partition(".")[0]
                    scope.names[each.asname or bound] = Use(bound)
            case ast.ImportFrom(module, aliases, level):
                module = importlib.util.resolve_name("." * level + (module or ""), scope.package)
                self._import(module)
                for each in aliases:
                    self._take(module, each.name)
                    scope.names[each.asname or each.name] = Use(module, (each.name,))
            case ast.Assign([ast.Subscript(owner, ast.Constant(str(variable)))], value) if (
                str(scope.meaning(owner)) == "os.environ"
            ):
                self._set(variable, value, scope, is_default=False)
            case ast.Expr(ast.Call(function, [ast.Constant(str(variable)), value], [])) if (
                str(scope.meaning(function)) == "os.environ.setdefault"
            ):
                self._set(variable, value, scope, is_default=True)
            case ast.Assign([ast.Name(name)], value):
                self._evaluate([value], scope)
                scope.names[name] = None
            case ast.AnnAssign(ast.Name(name), annotation, optional):
                self._annotate([annotation], scope)
                self._evaluate([optional], scope)
                scope.names[name] = None
            case ast.FunctionDef(name=name, args=given) if name not in _HOOKS:
                self._decorate(statement.decorator_list, scope)
                self._evaluate([*given.defaults, *given.kw_defaults], scope)
                types = [each.annotation for each in ast.walk(given) if isinstance(each, ast.arg)]
                self._annotate([*types, statement.returns], scope)
                scope.names[name] = None
            case ast.ClassDef(name=name, keywords=[]):
                self._decorate(statement.decorator_list, scope)
                self._evaluate(statement.bases, scope)
                inner = _Scope(scope.module, scope.package, dict(scope.names))
                for member in statement.body:
                    self._read(member, inner)
                scope.names[name] = None
            case ast.If(test, _, []) if str(scope.meaning(test)) == "typing.TYPE_CHECKING" or (
                scope.module != "__main__" and ast.unparse(test) == "__name__ == '__main__'"
            ):
                pass
            case ast.Pass() | ast.Expr(ast.Constant()):
                pass
            case _:
                raise _End

    def _set(self, variable: str, value: ast.expr, scope: _Scope, *, is_default: bool) -> None:
        self._evaluate([value], scope)
        if variable in self._computed:
            raise _End
        constant = value.value if isinstance(value, ast.Constant) else None
        if not isinstance(constant, str):
            constant = None
            self._computed.add(variable)
        self.steps.append(Setting(variable, constant, is_default))

    def _annotate(self, annotations: Iterable[ast.expr | None], scope: _Scope) -> None:
        if str(scope.names.get("annotations")) != "__future__.annotations":
            self._evaluate(annotations, scope)

    def _decorate(self, decorators: list[ast.expr], scope: _Scope) -> None:
        calls = (e if isinstance(e, ast.Call) else ast.Call(e, [], []) for e in decorators)
        self._evaluate(calls, scope)

    def _evaluate(self, nodes: Iterable[ast.expr | None], scope: _Scope) -> None:
        """Ends the prologue unless these expressions change nothing."""
        for node in filter(None, nodes):
            if use := scope.meaning(node):
                if use.module == "sys":  # It tells what has been imported.
                    raise _End
                if use.module != "builtins" and self._is_shared(use.module):
                    self.steps.append(use)
            elif isinstance(node, ast.Call) and str(scope.meaning(node.func)) in _PURE:
                self._evaluate([*node.args, *(each.value for each in node.keywords)], scope)
            elif isinstance(node, (ast.Name, *_OPERATIONS)):
                parts = ast.iter_child_nodes(node)
                self._evaluate((each for each in parts if isinstance(each, ast.expr)), scope)
            else:
                raise _End
