"""The command `explain`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from sr_jax.cli.command import Command, Output
from sr_jax.errors import UserError


def _flags(parser: ArgumentParser) -> None:
    parser.add_argument("image", metavar="IMAGE")
    parser.add_argument(
        "--out", default="explanation.png", metavar="FILE.png", help="default: explanation.png"
    )
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace a picture that is not an earlier explanation",
    )


def _explain(arguments: Namespace) -> Output:
    from sr_jax.cli.evaluate import model_for_files
    from sr_jax.evaluation.explain import explain
    from sr_jax.evaluation.pictures import is_explanation
    from sr_jax.runtime import console, storage

    file, out = Path(arguments.image).expanduser(), storage.locate(arguments.out)
    if not file.is_file():
        raise UserError(f"explain takes one image file, and {file} is not a file.")
    if out.suffix.lower() != ".png":
        raise UserError(f"The picture is a PNG, so --out must end in .png, not {arguments.out}.")
    if Path(str(out)).exists() and file.samefile(str(out)):
        raise UserError(f"--out would replace the image {file}. Choose another name.")
    if storage.exists(out) and not arguments.overwrite and not is_explanation(storage.read(out)):
        raise UserError(
            f"{arguments.out} already exists. Choose another name, or add --overwrite to replace "
            "it."
        )

    model = model_for_files(arguments)
    found = explain(model, model.read(file)[0])
    if found.routing.size == 1:
        console.warn(
            "the backbone shrinks these images to one position, so only the gradient can show a "
            "place."
        )
    storage.write(out, found.picture())
    result = {
        "file": str(file),
        "label": found.label,
        "probability": found.probability,
        "method": found.method,
    }
    text = f"{file}: {found.label}, with probability {found.probability:.4f}\nWrote {out}"
    return {**result, "routing": found.routing.tolist(), "picture": str(out)}, text


COMMANDS = (
    Command(
        "explain",
        "draw where the evidence for an image's class came from",
        "model",
        _flags,
        _explain,
    ),
)
