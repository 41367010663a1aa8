"""The verbs' flags. Nothing here imports JAX, so help and usage errors are instant."""

import argparse
import difflib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from sr_jax import __version__
from sr_jax.config.fields import FIELDS, read_number
from sr_jax.errors import UserError
from sr_jax.wording import SHIPPED_MODELS

_PREFIX = "--config."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """The flags, with `verb`, and with the --config.FIELD=VALUE ones as the dict `changes`."""
    changes, rest = _take_changes(list(argv))
    parser, verbs = _parser()
    if rest and not rest[0].startswith("-") and rest[0] not in verbs:
        near = difflib.get_close_matches(rest[0], verbs, n=1)
        raise UserError(
            f"There is no verb {rest[0]!r}. "
            + (f"Did you mean {near[0]}?" if near else f"Use one of: {', '.join(verbs)}.")
        )
    if not rest or rest[0] not in (*verbs, "-h", "--help", "--version"):
        rest.insert(0, "train")
    arguments = parser.parse_args(rest)
    arguments.changes = changes
    return arguments


def _take_changes(words: list[str]) -> tuple[dict[str, str], list[str]]:
    changes, rest = {}, []
    while words:
        word = words.pop(0)
        if not word.startswith(_PREFIX):
            rest.append(word)
            continue
        name, equals, value = word.removeprefix(_PREFIX).partition("=")
        if not equals:
            is_flag = name in FIELDS and FIELDS[name].kind.wanted == "true or false"
            has_value = (
                words and not words[0].startswith("--") and (not is_flag or words[0].lower() in ("true", "false"))
            )
            if not (has_value or is_flag):
                raise UserError(f"{word} needs a value, as in {word}=VALUE.")
            value = words.pop(0) if has_value else "true"
        changes[name] = value
    return changes, rest


def _typed(wanted: str, read: Callable[[str], Any], holds: Callable[[Any], bool]) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            if holds(value := read(text)):
                return value
        except (ValueError, ZeroDivisionError):
            pass
        raise argparse.ArgumentTypeError(f"must be {wanted}, not {text!r}")

    return convert


_count = _typed("a whole number from 1 up", int, lambda n: n >= 1)
_index = _typed("a whole number from 0 up", int, lambda n: 0 <= n < 2**31)
_sizes = _typed(
    "numbers from 0 up, such as 0.1,0.2 or 8/255",
    lambda t: [read_number(x) for x in t.split(",")],
    lambda v: min(v) >= 0,
)
_shard = _typed(
    "I/N with I from 0 to N − 1", lambda t: tuple(map(int, t.split("/"))), lambda s: len(s) == 2 and 0 <= s[0] < s[1]
)


def _parser() -> tuple[argparse.ArgumentParser, list[str]]:
    parser = _Parser(
        prog="sr-jax",
        description="Self-Routing Capsule Networks in JAX. With no verb it trains.",
        epilog="Change any config field with --config.FIELD=VALUE. The fields: " + ", ".join(FIELDS),
    )
    parser.add_argument("--version", action="version", version=__version__)
    verbs = parser.add_subparsers(dest="verb", metavar="VERB")

    def verb(name: str, summary: str, takes: str = "") -> argparse.ArgumentParser:
        sub = verbs.add_parser(name, help=summary, description=summary, epilog=parser.epilog, allow_abbrev=False)
        sub.add_argument("--json", action="store_true", help="print one JSON object on standard output")
        if takes == "config":
            sub.add_argument(
                "--config", required=True, help="a config file, or a shipped one's name, such as digits_sr"
            )
        if takes == "run":
            sub.add_argument("run", help=f"a run's folder, or a shipped model: {', '.join(SHIPPED_MODELS)}")
        return sub

    train = verb("train", "train a model, or resume it", "config")
    train.add_argument("--workdir", help="the run's folder (default: runs/CONFIG_NAME)")
    train.add_argument("--profile", action="store_true", help="write a profiler trace of the second epoch")
    train.add_argument("--distributed", action="store_true", help="span the hosts of a TPU slice or a Slurm job")
    train.add_argument("--coordinator", metavar="HOST:PORT", help="span hosts without cluster detection")
    train.add_argument("--processes", type=_count, help="with --coordinator: how many there are")
    train.add_argument("--process-id", type=_index, help="with --coordinator: which this is, from 0")

    verb("plan", "show parameters, cost and memory, before anything is trained", "config")
    verb("eval", "score a run's best checkpoint", "run").add_argument("--split", help="default: the run's test splits")
    verb("predict", "classify image files", "run").add_argument("images", nargs="+", metavar="IMAGE_OR_FOLDER")

    importing = verb("import", "make a run of a checkpoint of the authors' PyTorch code", "config")
    importing.add_argument("checkpoint")
    importing.add_argument("--workdir", help="the run's folder (default: runs/CONFIG_NAME)")

    attack = verb("attack", "the paper's FGSM and BIM evaluation", "run")
    attack.add_argument("--attack", choices=("fgsm", "bim"), default="fgsm")
    attack.add_argument(
        "--eps", type=_sizes, default=[0.1, 0.2, 0.3], help="in standardised units (default: 0.1,0.2,0.3)"
    )
    attack.add_argument("--targeted", action="store_true", help="aim at the label (y + 1) mod classes")
    attack.add_argument("--protocol", choices=("corrected", "released"), default="corrected")

    audit = verb("audit", "robust accuracy under every attack, with warnings of masked gradients", "run")
    audit.add_argument("--eps", type=_sizes, default=[8 / 255], help="in pixel units (default: 8/255)")
    audit.add_argument(
        "--attacks", type=lambda text: text.split(","), help="default: fgsm,pgd,vote,apgd_ce,apgd_t,square"
    )
    audit.add_argument("--transfer-from", metavar="RUN", help="also try PGD's images from this run")
    audit.add_argument(
        "--all-images", action="store_true", help="run each attack on all images, not only those standing"
    )
    audit.add_argument("--restarts", type=_count, default=1, help="of PGD")
    audit.add_argument("--queries", type=_count, default=5000, help="of Square")
    audit.add_argument("--seed", type=_index, default=0, help="of the random starts")
    for sub in (attack, audit):
        sub.add_argument("--limit", type=_count, help="use the first N test images")
        sub.add_argument("--split", default="test")
        sub.add_argument("--save-images", action="store_true", help="store the adversarial images too")

    sweep = verb("sweep", "train and evaluate many runs, one on each device")
    sweep.add_argument("sweep", help="a sweep file, or a shipped one's name, such as smoke")
    sweep.add_argument("--workdir", help="the sweep's folder (default: runs/SWEEP_NAME)")
    sweep.add_argument("--shard", type=_shard, default=(0, 1), metavar="I/N", help="do part I of N, from 0")
    sweep.add_argument(
        "--only", metavar="PATTERN", help="only runs whose names contain or match one of these, split by commas"
    )
    sweep.add_argument("--seeds", type=_count, help="use seeds 0 to N − 1")
    sweep.add_argument("--limit", type=_count, help="attack only the first N test images")
    sweep.add_argument("--dry-run", action="store_true", help="list the runs and their cost")

    verb("report", "write DIR/report/index.html and its tables").add_argument("folder", metavar="DIR")

    export = verb("export", "copy a run or a sweep to share it, without optimiser state, images or local paths")
    export.add_argument("folder", metavar="DIR")
    export.add_argument("target", metavar="NEW_DIR")
    export.add_argument("--no-weights", action="store_true", help="keep only what `report` and `sweep` read")
    return parser, list(verbs.choices)
