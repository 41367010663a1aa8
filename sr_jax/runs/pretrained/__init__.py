"""The trained models that come with the package.

Each folder here is an exported run, and its card.
"""

from pathlib import Path

from sr_jax.config.model_names import PRETRAINED_MODELS
from sr_jax.errors import UserError
from sr_jax.runs.best_weights import best_variables, fingerprint
from sr_jax.runs.damage import if_readable
from sr_jax.runs.export import copy_run
from sr_jax.runs.folder import Run
from sr_jax.runtime import console, locks, storage

WORKING_FOLDER = "runs/shipped"
"""Under the working directory, where a pretrained model's results go."""


def original(name: str) -> Run:
    """The model's folder in the package. Nothing is ever written there."""
    if name not in PRETRAINED_MODELS:
        raise UserError(
            f"There is no pretrained model {name!r}. There are: {', '.join(PRETRAINED_MODELS)}."
        )
    return Run(Path(__file__).parent / name)


def is_meant(run: storage.PathLike) -> bool:
    """Whether `run` stands for a pretrained model.

    A run of the user's own that has the same name comes first.
    """
    return str(run) in PRETRAINED_MODELS and not Run(run).exists()


def named(run: storage.PathLike) -> Run:
    """The pretrained model of that name, or else the folder `run`, which need not exist."""
    return original(str(run)) if is_meant(run) else Run(run)


def for_reading(run: storage.PathLike) -> Run:
    """As `named`, for a run that must exist."""
    return original(str(run)) if is_meant(run) else Run.open(run)


def working_folder(run: storage.PathLike) -> storage.PathLike:
    """The folder that receives results: `run` itself, or a local copy of a pretrained model.

    That copy is in the working directory.
    """
    if not is_meant(run):
        return run
    folder = Path(WORKING_FOLDER, run)
    copy = install(str(run), Run(folder))
    console.say(f"{run} is a pretrained model. Its results go to {folder}")
    return copy.path


def install(name: str, target: Run) -> Run:
    """Copies a pretrained model to `target`, unless a complete copy is already there."""
    source = original(name)
    is_there = target.exists() and target.weights() == source.weights()
    if not is_there or None in (if_readable(target.data_info), if_readable(best_variables, target)):
        locks.in_turn(target.path, lambda: copy_run(source, target))
    return target


def arithmetic(run: Run) -> dict[str, str]:
    """The `model.dtype` that `run` is opened with by default, if that is not its own.

    A pretrained model, or a copy of one, computes in float32 even if it was trained in bfloat16,
    whose 8 bits would round a perturbation of 1/255 away.
    """
    if run.config().model.dtype == "float32":
        return {}
    is_pretrained = any(run.weights() == original(name).weights() for name in PRETRAINED_MODELS)
    return {"model.dtype": "float32"} if is_pretrained else {}


def weights_of(run: str | None) -> str | None:
    """The digest of the best weights of a run or a pretrained model.

    None if it has none, or cannot be read.
    """
    if not run:
        return None
    try:
        source = for_reading(run)
        return source.weights() or fingerprint(best_variables(source)[1])
    except UserError:
        return None
