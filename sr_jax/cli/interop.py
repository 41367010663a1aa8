"""`import` and `convert`."""

from argparse import ArgumentParser, Namespace

from sr_jax import config as configs
from sr_jax.cli.command import Command, Output, workdir_of
from sr_jax.errors import UserError


def _import_flags(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint")
    parser.add_argument("--workdir", help="the run's folder (default: runs/CONFIG_NAME)")


def import_(arguments: Namespace) -> Output:
    from sr_jax.interop.importer import import_checkpoint

    config = configs.load(arguments.config, arguments.changes)
    result = import_checkpoint(
        arguments.checkpoint, config, workdir_of(arguments, arguments.config)
    )
    return result, f"Imported {result['parameters']:,} parameters as the run {result['workdir']}."


def _convert_flags(parser: ArgumentParser) -> None:
    parser.add_argument("out", help="the file to write")
    parser.add_argument(
        "--to",
        required=True,
        choices=("onnx", "safetensors", "stablehlo"),
        help="safetensors has the weights alone, and the others the whole function",
    )
    parser.add_argument(
        "--platforms", help="for stablehlo: where it is to run (default: cpu,cuda,rocm,tpu)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the file if it exists")


def convert(arguments: Namespace) -> Output:
    from sr_jax import interop

    if arguments.platforms and arguments.to != "stablehlo":
        raise UserError(
            "--platforms goes with --to=stablehlo. The other formats belong to no platform."
        )
    options = {"platforms": arguments.platforms.split(",")} if arguments.platforms else {}
    result = interop.convert(
        arguments.run,
        arguments.out,
        arguments.to,
        overwrite=arguments.overwrite,
        changes=arguments.changes,
        **options,
    )
    return result, f"Wrote {result['file']}, {result['bytes']:,} bytes."


COMMANDS = (
    Command(
        "import",
        "make a run of a checkpoint of the authors' PyTorch code",
        "config",
        _import_flags,
        import_,
    ),
    Command(
        "convert",
        "write a model as ONNX, safetensors or StableHLO",
        "model",
        _convert_flags,
        convert,
    ),
)
