"""Which code computes a result: every function, class and value that some starting points can reach.

It reads what is loaded, not files, so it sees notebooks and patches, and no comment, layout or path.
Installed libraries are known by name alone. An object's state is what pickle would save of it.
"""

import dis
import hashlib
import os
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from importlib import import_module
from inspect import isbuiltin, isclass, iscode, isfunction, ismethod, ismodule, signature, unwrap
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch

PROJECT = Path(__file__).resolve().parents[1]
WRITES = ("append", "extend", "write", "writerow", "add_scalar")  # a log that is only added to is no input
JUMPS = {*dis.hasjrel, *dis.hasjabs}


def digest(data: str | bytes | memoryview) -> str:
    return hashlib.sha256(data.encode(errors="replace") if isinstance(data, str) else data).hexdigest()[:12]


@cache
def is_library(file: str) -> bool:
    path = Path(file).resolve()
    if path.is_relative_to(PROJECT) and {"site-packages", "dist-packages"}.isdisjoint(
        path.relative_to(PROJECT).parts
    ):
        return path.is_relative_to(PROJECT / "plumbing")  # which computes nothing of a result
    installed = {"site-packages", "dist-packages"}.intersection(path.parts)
    return (
        bool(installed)
        or file.startswith("<frozen")
        or path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
    )


def from_library(x: Any) -> bool:
    """Of a function, a class or a module."""
    if isfunction(x):
        return is_library(x.__code__.co_filename)
    name = x.__name__ if ismodule(x) else str(x.__module__)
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
        is_item = operation == "LOAD_CONST" and (
            after[i + 1][0] == "BINARY_SUBSCR" or after[i - 1][1] in ("get", "getenv")
        )
        if is_attribute and ismodule(value):
            of_library = from_library(value)
            name, value = key, os.environ if key == "getenv" else getattr(value, key, None)
        elif is_attribute and not isclass(value) and key in getattr(value, "__dict__", ()):
            name, value = key, vars(value)[key]
        elif is_attribute and key in WRITES and from_library(type(value)):
            return name, None
        elif is_item and isinstance(value, Mapping) and isinstance(key, str) and key in value:
            name, value, of_library = key, value[key], False
        elif operation != "BINARY_SUBSCR" and not (key == "get" and isinstance(value, Mapping)):
            break
    return name, None if of_library or value is os.environ else value


class Survey:
    """`parts` maps a name to a hash. A number stands as itself, so that a message or a table can show it."""

    def __init__(self, settings_of: Any) -> None:
        self.settings_of = settings_of
        self.parts: dict[str, Any] = {}
        self.seen: dict[int, tuple[str, Any]] = {}  # with the object, so that its id is not used again
        self.names = Counter[str]()

    def note(self, owner: str, name: str, value: Any) -> None:
        value = value.item() if isinstance(value, np.generic) else value
        if value is None or (ismodule(value) and from_library(value)):
            return
        key, found = (
            f"{owner}: {name}",
            value
            if isinstance(value, int | float) and np.isfinite(float(value))
            else digest(self.describe(value)),
        )
        while self.parts.setdefault(key, found) != found:  # as for first.beta and second.beta
            key += "'"

    def describe(self, x: Any) -> str:
        if x is None or type(x) in (bool, int, float, complex, str, type(...)):
            return repr(x)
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
        if type(x) in (list, tuple, set, frozenset, dict):
            items = (
                sorted(x, key=repr) if isinstance(x, set | frozenset) else x.items() if type(x) is dict else x
            )
            return digest(",".join(map(self.describe, items)))
        if ismethod(x):
            return self.describe((x.__func__, x.__self__))
        if isfunction(x) and not from_library(x):
            return self.function(x)
        if isclass(x):
            return x.__qualname__ if from_library(x) else self.own_class(x)
        if from_library(x if isfunction(x) else type(x)):  # a decorator's, a property's or Triton's wrapper
            inner = ["__wrapped__", "fget", "fn", "_init_fn"] + ["func"] * isinstance(x, cached_property)
            for found in (getattr(x, name, None) for name in inner if callable(x) or hasattr(x, "__get__")):
                if callable(found):
                    return self.describe(found)
        if isfunction(x) or ismodule(x) or (isbuiltin(x) and not isinstance(x.__self__, Mapping | list)):
            return x.__name__
        return self.instance(x)

    def instance(self, x: Any) -> str:
        name = self.enter(x, type(x).__qualname__)
        state = self.settings_of(x) or (
            x.keywords | {"arguments": x.args, "of": x.func} if isinstance(x, partial) else None
        )
        if state is None and not isinstance(x, torch.device):
            with suppress(TypeError, RuntimeError, AttributeError):  # an open file or a lock has no state
                reduced = x.__reduce_ex__(4)
                _, arguments, state, *items = (
                    (None, reduced, None) if isinstance(reduced, str) else (*reduced, None)
                )
                self.parts[name] = self.describe([type(x), arguments, *(list(one or ()) for one in items)])
        for key, value in state.items() if isinstance(state, dict) else [("state", state)]:
            self.note(name, key, value)
        return name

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
    modules = []
    for i, (operation, name) in enumerate(steps):
        scope = {"LOAD_GLOBAL": x.__globals__, "LOAD_NAME": x.__globals__, "LOAD_DEREF": closed}.get(
            operation, {}
        )
        if scope and name in scope:
            yield (found := narrow(name, scope[name], steps[i + 1 : i + 9]))
            modules += [found[1]] * ismodule(found[1])
        elif operation == "IMPORT_NAME":
            with suppress(ImportError, ValueError):
                modules.append(import_module(name))
    for module in modules:  # used as a whole, so any name in the function may be one of its own
        for name in dict.fromkeys(
            name for _, name in steps if isinstance(name, str) and not from_library(module)
        ):
            if name in vars(module) and not name.startswith("__"):
                yield name, vars(module)[name]
                modules += [vars(module)[name]] * (
                    ismodule(vars(module)[name]) and vars(module)[name] not in modules
                )


def survey(settings_of: Any, **roots: Any) -> dict[str, Any]:
    """`settings_of` gives a `train.Config`'s settings, and None for anything else."""
    found = Survey(settings_of)
    for name, root in roots.items():
        found.note("method", name, root)
    return {"Python": "{}.{}".format(*sys.version_info), **dict(sorted(found.parts.items()))}
