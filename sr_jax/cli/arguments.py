"""Reads a command line. Nothing here imports JAX, so help and usage errors are instant."""

import argparse
import difflib
from collections.abc import Sequence
from typing import NoReturn

from sr_jax import __version__
from sr_jax.cli import attack, evaluate, explain, interop, sweep, train
from sr_jax.cli.command import Command
from sr_jax.config.field_types import FLAG
from sr_jax.config.fields import ARITHMETIC, FIELDS, OF_A_TEST_SET, WHEN_EVALUATING
from sr_jax.config.model_names import PRETRAINED_MODELS
from sr_jax.errors import UserError

_PREFIX = "--config."
COMMANDS = {
    command.name: command
    for module in (train, evaluate, explain, attack, sweep, interop)
    for command in module.COMMANDS
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """The parsed flags.

    `verb` is the command's name, and `changes` is a dict of the --config.FIELD=VALUE flags.
    """
    changes, rest = _take_changes(list(argv))
    if rest and not rest[0].startswith("-") and rest[0] not in COMMANDS:
        near = difflib.get_close_matches(rest[0], COMMANDS, n=1)
        raise UserError(
            f"There is no command {rest[0]!r}. "
            + (f"Did you mean {near[0]}?" if near else f"Use one of: {', '.join(COMMANDS)}.")
        )
    if not rest or rest[0] not in (*COMMANDS, "-h", "--help", "--version"):
        rest.insert(0, "train")
    arguments = _parser().parse_args(rest)
    if changes and COMMANDS[arguments.verb].takes == "folder":
        raise UserError(
            f"`{arguments.verb}` only reads run folders, so it takes no --config flags."
        )
    arguments.changes = changes
    return arguments


def needs_accelerator(arguments: argparse.Namespace) -> bool:
    """Whether the command runs a model.

    The others only read and write files, or count from shapes.
    """
    reads_only = COMMANDS[arguments.verb].takes == "folder" or arguments.verb == "convert"
    return not (reads_only or (getattr(arguments, "dry_run", False) and not arguments.measure))


def _take_changes(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """Separates the --config.FIELD flags from the other words."""
    changes, rest = {}, []
    while words:
        word = words.pop(0)
        if not word.startswith(_PREFIX):
            rest.append(word)
            continue
        name, equals, value = word.removeprefix(_PREFIX).partition("=")
        if not equals:
            is_flag = name in FIELDS and FIELDS[name].kind is FLAG
            following = words[0] if words else "--"
            has_value = (
                following.lower() in ("true", "false")
                if is_flag
                else not following.startswith("--")
            )
            if not (has_value or is_flag):
                raise UserError(f"{word} needs a value, as in {word}=VALUE.")
            value = words.pop(0) if has_value else "true"
        changes[name] = value
    return changes, rest


def _fields_of(command: Command) -> list[str]:
    """The config fields that a command can change."""
    if command.takes in ("config", "sweep"):
        return [field for field in FIELDS if (field, command.takes) != ("seed", "sweep")]
    if command.takes == "folder":
        return []
    fields = {*ARITHMETIC, "model.implementation"}
    if command.takes == "run":
        fields.update(WHEN_EVALUATING)
    if command.name in ("eval", "shift"):
        fields.update(OF_A_TEST_SET)
    if command.name in ("predict", "explain"):
        fields.add("data.pixel_max")
    return [field for field in FIELDS if field in fields]


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="sr-jax",
        description="Self-Routing Capsule Networks in JAX. With no command it trains.",
        epilog=(
            "`sr-jax COMMAND --help` lists a command's flags, and the config fields that it takes."
        ),
    )
    parser.add_argument("--version", action="version", version=__version__)
    parsers = parser.add_subparsers(dest="verb", metavar="COMMAND")
    for name, command in COMMANDS.items():
        fields = _fields_of(command)
        epilog = (
            f"--config.FIELD=VALUE changes one of these fields: {', '.join(fields)}"
            if fields
            else None
        )
        own = parsers.add_parser(
            name,
            help=command.summary,
            description=command.summary,
            epilog=epilog,
            allow_abbrev=False,
        )
        own.add_argument(
            "--json", action="store_true", help="print one JSON object on standard output"
        )
        if command.takes == "config":
            own.add_argument(
                "--config",
                required=True,
                help="a config file, or a built-in one's name, such as digits_sr",
            )
        if command.takes in ("run", "model"):
            own.add_argument(
                "run", help=f"a run's folder, or a pretrained model: {', '.join(PRETRAINED_MODELS)}"
            )
        command.add_flags(own)
    return parser
