"""The command line: a dataclass's fields as flags, a command's answer, and its errors."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from os.path import expanduser
from typing import Any

import torch

from harness.settings import rules_of, type_of
from harness.team import TEAM
from plumbing.console import say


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
        name, rules = "--" + item.name.replace("_", "-"), rules_of(item)
        default = (defaults or {}).get(item.name, item.default)
        text = rules["help"] + (f": {', '.join(rules['names'])}" if "names" in rules else "")
        text += "" if default is None else f" (default: {default})"
        if item.type is bool:
            parser.add_argument(name, action=argparse.BooleanOptionalAction, help=text)
        else:
            parser.add_argument(name, type=type_of(item), choices=rules.get("choices"), help=text)
    return vars(parser.parse_args(argv))


def take_save_options(flags: dict[str, Any]) -> dict[str, Any]:
    """Take `train.save`'s arguments out of the command's flags. Empty without --save."""
    options: dict[str, Any] = {
        name: flags.pop(name) for name in ("save", "val", "merge", "overwrite") if name in flags
    }
    if "save" not in options:
        if options:
            raise ValueError(f"--{next(iter(options))} needs --save")
        return {}
    if "" in options.values():
        raise ValueError("--save and --val cannot be ''")
    if "shard" in flags:
        raise ValueError("--save is one fit, which --shard cannot share")
    if unused := [f"--{name}" for name in ("ways", "shots", "queries", "episodes", "out") if name in flags]:
        say(f"--save fits on all of the images, so it ignores {', '.join(unused)}")
    return {"folder": options.pop("save"), **options}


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
