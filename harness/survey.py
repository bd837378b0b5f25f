"""Which code computes a result: every function, class and value that some starting points can reach.

It reads what is loaded, not files, so it sees notebooks and patches, and no comment, layout or path.
Installed libraries are known by name alone. An object's state is what pickle would save of it.
"""

import dis
import hashlib
import math
import os
import random
import re
import sys
import sysconfig
from collections import Counter, deque
from collections.abc import ItemsView, Iterator, KeysView, Mapping, Sequence, ValuesView
from contextlib import suppress
from functools import cache, cached_property, partial
from importlib import import_module
from importlib.util import find_spec
from inspect import isbuiltin, isclass, iscode, isfunction, isgenerator, ismethod, ismodule, signature, unwrap
from pathlib import Path
from pickle import PickleError
from types import CodeType, FunctionType, MappingProxyType
from typing import Any

import numpy as np
import torch

PROJECT = Path(__file__).resolve().parents[1]
LOGS: dict[int, Any] = {}  # by id: containers that were empty until a run filled them, and so are no input
EMPTY: list[Any] = []  # those that the last survey found empty
WRITES = ("append", "extend", "write", "writerow", "add_scalar")  # a log that is only added to is no input
JUMPS = {*dis.hasjrel, *dis.hasjabs}
INSTALLED = {"site-packages", "dist-packages"}
GENERATORS = [vars(random)["_inst"], vars(np.random.mtrand)["_rand"]]  # the global ones, which no run keeps
STANDARD = Path(sysconfig.get_path("stdlib")).resolve()
WRAPPED = ("__wrapped__", "fget", "fn", "_init_fn")  # where decorators, properties and Triton keep a function


def digest(data: str | bytes | memoryview) -> str:
    return hashlib.sha256(data.encode(errors="replace") if isinstance(data, str) else data).hexdigest()[:12]


@cache
def is_library(file: str) -> bool:
    path = Path(file).resolve()
    if path.is_relative_to(PROJECT) and INSTALLED.isdisjoint(path.relative_to(PROJECT).parts):
        return path.is_relative_to(PROJECT / "plumbing")  # which computes nothing of a result
    return not INSTALLED.isdisjoint(path.parts) or file.startswith("<frozen") or path.is_relative_to(STANDARD)


def from_library(x: Any) -> bool:
    """Of a function, a class or a module."""
    if isfunction(x):
        return is_library(x.__code__.co_filename)
    name = x.__name__ if ismodule(x) else str(x.__module__)
    if name == "__main__":  # whose file may be that of a profiler or a debugger
        return False
    file = getattr(sys.modules.get(name), "__file__", None)
    if isclass(x) and name == "builtins":  # exec gives a user's class this module too
        return not any(map(isfunction, vars(x).values()))
    return is_library(file) if file else name.partition(".")[0] in {*sys.stdlib_module_names, "torch"}


@cache
def instructions(code: CodeType) -> list[tuple[str, Any]]:
    """Without what a docstring or another layout of the lines changes. Nested functions' follow."""
    kept = [x for x in dis.get_instructions(code) if x.opname not in ("NOP", "EXTENDED_ARG", "PUSH_NULL")]
    found = []
    for x in kept:
        value = sum(y.offset < x.argval for y in kept) if x.opcode in JUMPS else x.argval
        if x.opname == "KW_NAMES":
            value = code.co_consts[x.arg or 0]
        found.append(("BINARY_SUBSCR" if x.argrepr == "[]" else x.opname.replace("_METHOD", "_ATTR"), value))
    found.append(("ARGUMENTS", code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]))
    nested = [step for _, value in found if iscode(value) for step in instructions(value)]
    return [(name, None if iscode(value) else value) for name, value in found] + nested


def narrow(name: str, value: Any, after: Sequence[tuple[str, Any]]) -> tuple[str, Any]:
    """Of `args.beta` or `table["beta"]`, only that part counts. None if nothing of the value does."""
    of_library = False
    for i, (operation, key) in enumerate(after[:-1]):
        is_attribute = operation == "LOAD_ATTR"
        looks_up = after[i + 1][0] == "BINARY_SUBSCR" or (i > 0 and after[i - 1][1] == "get")
        keys = range(len(value)) if value is sys.argv else value if isinstance(value, Mapping) else ()
        if is_attribute and ismodule(value):
            of_library = from_library(value)
            name, value = key, getattr(value, key, None)
        elif value is os.environ or id(value) in LOGS:
            break
        elif is_attribute and not isclass(value) and key in getattr(value, "__dict__", ()):
            name, value = key, vars(value)[key]
        elif is_attribute and key in WRITES and from_library(type(value)):
            return name, None
        elif operation == "LOAD_CONST" and looks_up and key in keys:
            name = key if isinstance(key, str) else f"{name}[{key}]"
            value, of_library = value[key], False
        elif operation != "BINARY_SUBSCR" and not (key == "get" and isinstance(value, Mapping)):
            break
    return name, None if of_library and value is not os.environ and value is not os.getenv else value


def constants(x: Any) -> dict[Any, Any]:
    """The members of a small dict, tuple or list of numbers and strings. Of anything else, none."""
    if not isinstance(x, dict | tuple | list) or len(x) > 16 or id(x) in LOGS:
        return {}
    members = (
        dict(x) if isinstance(x, dict) else dict(zip(getattr(x, "_fields", range(len(x))), x, strict=True))
    )
    plain = all(isinstance(one, int | float | str) for pair in members.items() for one in pair)
    return members if plain and not all(isinstance(one, str) for one in members.values()) else {}


class Survey:
    """`parts` maps a name to a hash. A number stands as itself, so that a message or a table can show it."""

    def __init__(self, settings_of: Any) -> None:
        self.settings_of = settings_of
        self.parts: dict[str, Any] = {}
        self.seen: dict[int, tuple[str, Any]] = {}  # with the object, so that its id is not used again
        self.names = Counter[str]()
        self.words: set[str] = set()  # every name and string met
        self.tables: dict[str, Mapping[str, Any]] = {}  # the environment and modules, if used as a whole

    def note(self, owner: str, name: str, value: Any) -> None:
        if isinstance(value, np.generic) or (isinstance(value, torch.Tensor) and not value.ndim):
            value = value.item()
        if value is None or (ismodule(value) and from_library(value)):
            return
        if ismodule(value) or value is os.environ or value is os.getenv:
            table = (value.__name__, vars(value)) if ismodule(value) else ("environment", os.environ)
            self.tables.setdefault(*table)
            return
        if members := constants(value):  # one by one, so that a table can show the one that is swept
            for key, member in members.items():
                self.note(owner, f"{name}[{key}]", member)
            value = type(value), list(members)
        is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
        found = value if is_number else digest(self.describe(value))
        key = f"{owner}: {name}"
        while self.parts.setdefault(key, found) != found:  # as for first.beta and second.beta
            key += "'"

    def describe(self, x: Any) -> str:
        if x is None or type(x) in (bool, int, float, complex, str, type(...)):
            self.words.update([x] * isinstance(x, str))
            return repr(x)
        if isinstance(x, list | dict | set | deque) and (not x or id(x) in LOGS):
            EMPTY.append(x)
            return "empty"
        if id(x) not in self.seen:
            self.seen[id(x)] = "itself", x
            self.seen[id(x)] = self.describe_once(x), x
        return self.seen[id(x)][0]

    def enter(self, x: Any, name: str) -> str:
        """A name of its own for what has parts of its own."""
        self.names[name] += 1
        name += f" {self.names[name]}" * (self.names[name] > 1)
        self.seen[id(x)] = name, x
        return name

    def describe_once(self, x: Any) -> str:
        if isinstance(x, bytes):
            return digest(x)
        if isinstance(x, torch.Tensor):
            data = x.detach().to_dense().cpu().contiguous().flatten().view(torch.uint8).numpy().data
            return f"{x.dtype} {tuple(x.shape)} {digest(data)}"
        if type(x) in (set, frozenset):
            return self.describe(sorted(x, key=repr))
        if type(x) in (list, tuple, dict):
            return digest(",".join(map(self.describe, x.items() if type(x) is dict else x)))
        if isinstance(x, MappingProxyType | KeysView | ValuesView | ItemsView):
            return self.describe(list(x.items() if isinstance(x, Mapping) else x))
        if isgenerator(x):
            return self.describe([instructions(x.gi_code), dict(getattr(x.gi_frame, "f_locals", {}))])
        if isfunction(x) and not from_library(x):
            return self.function(x)
        if isclass(x):
            return x.__qualname__ if from_library(x) else self.own_class(x)
        if ismethod(x) or isbuiltin(x):
            owner = x.__self__
            is_global = owner is None or ismodule(owner) or any(owner is one for one in GENERATORS)
            return x.__name__ if is_global else self.describe((getattr(x, "__func__", x.__name__), owner))
        if isinstance(x, cached_property):
            return self.describe(x.func)
        may_wrap = callable(x) or isinstance(x, property | classmethod)
        if may_wrap and from_library(x if isfunction(x) else type(x)):
            for inner in (getattr(x, name, None) for name in WRAPPED):
                if callable(inner):
                    return self.describe(inner)
        return x.__name__ if isfunction(x) or ismodule(x) else self.instance(x)

    def instance(self, x: Any) -> str:
        name = self.enter(x, type(x).__qualname__)
        built_from, state = self.reduced(x)
        self.parts[name] = self.describe(built_from)
        for key, value in state.items() if isinstance(state, dict) else [("state", state)]:
            self.note(name, key, value)
        return name

    def reduced(self, x: Any) -> tuple[Any, Any]:
        """What makes an object, and the state that it is then given."""
        if (settings := self.settings_of(x)) is not None:
            return None, settings
        if isinstance(x, partial):
            return x.func, x.keywords | {f"argument {i}": one for i, one in enumerate(x.args, 1)}
        if isinstance(x, torch.device):  # which is the machine's
            return None, None
        if isinstance(x, torch.jit.ScriptFunction | torch.jit.ScriptModule):
            script: Any = x
            graph = re.sub("#.*", "", str(script.inlined_graph))  # without the places in the source
            return graph, dict(getattr(x, "state_dict", dict)())
        try:
            found = x.__reduce_ex__(4)
        except (TypeError, RuntimeError, AttributeError, PickleError):  # as for an open file or a lock
            return type(x), None
        if isinstance(found, str):
            return found, None
        arguments, state, items, pairs = [*found, None, None, None][1:5]
        return [type(x), arguments, list(items or ()), list(pairs or ())], state

    def own_class(self, x: type) -> str:
        name = self.enter(x, x.__qualname__)
        self.parts[name] = self.describe(x.__bases__)
        for key, value in sorted(vars(x).items()):
            code = getattr(unwrap(value), "__code__", None)
            if code and code.co_qualname.startswith("__create_fn__"):  # written by `dataclass`
                continue
            if callable(value) or not key.startswith(("__", "_abc")):
                self.note(name, key, value)
        return name

    def function(self, x: FunctionType) -> str:
        name = self.enter(x, x.__code__.co_qualname)
        steps = instructions(x.__code__)
        self.parts[name] = self.describe([[operation, value] for operation, value in steps])
        for key, value in (*inputs(x, steps), *vars(x).items()):
            self.note(name, key, value)
        return name


def inputs(x: FunctionType, steps: list[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """What a function reads from outside: defaults, globals, what it closes over and what it imports."""
    for parameter in signature(x, follow_wrapped=False).parameters.values():
        if parameter.default is not parameter.empty:
            yield parameter.name, parameter.default
    closed = {}
    for name, cell in zip(x.__code__.co_freevars, x.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet assigned
            closed[name] = cell.cell_contents
    scopes = {"LOAD_GLOBAL": x.__globals__, "LOAD_NAME": x.__globals__, "LOAD_DEREF": closed}
    for i, (operation, name) in enumerate(steps):
        if operation in scopes and name in scopes[operation]:
            yield narrow(name, scopes[operation][name], steps[i + 1 : i + 9])
        elif operation == "IMPORT_NAME":
            yield name, own_module(name)


def own_module(name: str) -> Any:
    """A library is not imported, since that can take seconds."""
    with suppress(ImportError, ValueError):
        spec = find_spec(name.partition(".")[0])
        if spec and not (spec.origin and is_library(spec.origin)):
            return import_module(name)
    return None


def survey(settings_of: Any, **roots: Any) -> dict[str, Any]:
    """`settings_of` gives a `train.Config`'s settings, and None for anything else."""
    EMPTY.clear()
    found = Survey(settings_of)
    for name, root in roots.items():
        found.note("method", name, root)
    # Of a table that is used as a whole, each entry counts that a name or string in the code can ask for.
    done: set[tuple[str, str]] = set()
    while new := {(name, key) for name, x in found.tables.items() for key in found.words & x.keys()} - done:
        done |= new
        for name, key in sorted(pair for pair in new if not pair[1].startswith("__")):
            found.note(name, key, found.tables[name][key])
    return {"Python": "{}.{}".format(*sys.version_info), **dict(sorted(found.parts.items()))}


def remember_logs() -> None:
    """After a run. A log is kept only as long as the program keeps it too."""
    LOGS.update((id(x), x) for x in EMPTY if x)
    EMPTY.clear()
    for key in [key for key in LOGS if sys.getrefcount(LOGS[key]) <= 2]:
        del LOGS[key]
