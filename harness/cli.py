"""A dataclass as a command line: its fields are the flags, checked the same way from Python."""

import argparse
import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import Field, field, fields
from operator import ge, gt, le, lt
from os.path import expanduser
from pathlib import Path
from typing import Any, TypeVar, get_args

import torch

from harness.team import TEAM

T = TypeVar("T")
BOUNDS = [("least", "at least", ge), ("most", "at most", le), ("above", "above", gt), ("below", "below", lt)]


def flag(default: T, help: str, **rules: Any) -> T:
    """A field with its help. `rules`: `path`, `choices`, and those of BOUNDS."""
    return field(default=default, metadata={"help": help, **rules})


def type_of(item: Field[Any]) -> Any:
    return (get_args(item.type) or [item.type])[0]  # of `int | None`, int


def plain(value: Any, item: Field[Any]) -> Any:
    """A setting as the flag would give it: a Python caller may pass a NumPy number, a Path or "2e-4"."""
    kind, rules = type_of(item), item.metadata
    if isinstance(value, os.PathLike):
        here = os.path.isdir(value) and len(Path(value).parts) == 1  # so Path("clip") is no published model
        value = os.path.join(".", value) if here else os.fspath(value)
    if hasattr(value, "item"):
        value = value.item()
    if kind is bool and isinstance(value, str):
        raise ValueError(value)
    if rules.keys() & {"least", "above"} and kind in (int, float) and not isinstance(value, int):
        value = float(value)
        if kind is int and not value.is_integer():
            raise ValueError(value)
        return kind(value)
    return expanduser(value) if rules.get("path") else value


def check(config: Any) -> None:
    for item in fields(config):
        value, rules, name = getattr(config, item.name), item.metadata, item.name.replace("_", "-")
        if value is None:
            continue
        try:
            value = plain(value, item) if "help" in rules else value
        except (TypeError, ValueError, RuntimeError):
            raise ValueError(f"--{name} must be of type {type_of(item).__name__}, not {value!r}") from None
        object.__setattr__(config, item.name, value)  # it is frozen
        if "choices" in rules and value not in rules["choices"]:
            raise ValueError(f"--{name} must be one of {', '.join(rules['choices'])}, not {value}")
        if value == "" or (isinstance(value, float) and not math.isfinite(value)):
            raise ValueError(f"--{name} cannot be {value!r}")
        for rule, words, holds in BOUNDS:
            if rule in rules and not holds(value, rules[rule]):
                raise ValueError(f"--{name} must be {words} {rules[rule]:,}, not {value}")


def new_parser(description: str | None, **options: Any) -> argparse.ArgumentParser:
    options["allow_abbrev"] = False  # a new flag would break an abbreviation
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter, **options
    )


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, not {text!r}")
    return int(text)


def path(text: str) -> str:
    if not text:  # as from an unset shell variable; it would mean the current folder
        raise argparse.ArgumentTypeError("cannot be empty")
    return expanduser(text)


def parse(
    config: type,
    presets: Sequence[str],
    description: str,
    argv: Sequence[str] | None,
    defaults: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Only the flags that were given, so that they can override a preset. `defaults` correct the help."""
    parser = new_parser(description, argument_default=argparse.SUPPRESS)
    parser.add_argument("--preset", choices=presets, help=f"other flags override it (default: {presets[0]})")
    for item in fields(config):
        name, choices = "--" + item.name.replace("_", "-"), item.metadata.get("choices")
        default = (defaults or {}).get(item.name, item.default)
        text = item.metadata["help"] + ("" if default is None else f" (default: {default})")
        if item.type is bool:
            parser.add_argument(name, action=argparse.BooleanOptionalAction, help=text)
        else:
            parser.add_argument(name, type=type_of(item), choices=choices, help=text)
    return vars(parser.parse_args(argv))


def answer(text: str) -> None:
    """A command's result: on standard output, and once however many workers there are."""
    if TEAM.get().rank == 0:
        encoding = sys.stdout.encoding or "utf-8"  # a class's name need not fit it
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


@contextmanager
def plain_errors(interrupted: str = "interrupted; the same command resumes the run") -> Iterator[None]:
    """What a user can put right ends the program with a message, not a traceback."""
    try:
        yield
    except (ValueError, OSError, FloatingPointError) as error:
        sys.exit(f"error: {error}")
    except torch.OutOfMemoryError:
        sys.exit("error: the device ran out of memory; lower --batch-size")
    except KeyboardInterrupt:
        print(interrupted, file=sys.stderr)
        sys.exit(130)
