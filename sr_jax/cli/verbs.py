"""Each verb calls the library and returns its result, as JSON and as text."""

from argparse import Namespace
from pathlib import Path

from sr_jax import config as configs
from sr_jax import console, evaluate, parallel, trained
from sr_jax.errors import UserError
from sr_jax.plan import plan as make_plan
from sr_jax.release.importer import import_checkpoint
from sr_jax.runs import Run
from sr_jax.training import loop
from sr_jax.types import Json

Outcome = tuple[Json, str]


def train(arguments: Namespace) -> Outcome:
    config = configs.load(arguments.config, {**arguments.changes, **({"log.profile": True} if arguments.profile else {})})
    by_hand = (arguments.coordinator, arguments.processes, arguments.process_id)
    if any(value is not None for value in by_hand):
        if None in by_hand or arguments.process_id >= arguments.processes:
            raise UserError("--coordinator, --processes and --process-id go together, with the id below the number.")
        parallel.join_hosts(*by_hand)
    elif arguments.distributed:
        parallel.join_hosts(None, None, None)
    result = loop.train(config, _workdir(arguments, arguments.config))
    return result, f"{_accuracies(result)}\nThe best epoch was {result['best_epoch']}. The run is in {result['workdir']}."


def plan(arguments: Namespace) -> Outcome:
    result = make_plan(configs.load(arguments.config, arguments.changes))
    lines = [
        f"images          {'×'.join(map(str, result['image_shape']))}, {result['classes']} classes",
        f"parameters      {result['parameters']:,}",
        f"an image        {result['multiply_adds_per_image'] / 1e6:,.1f} million multiply-adds",
        f"training        {result['train_steps']:,} steps, {result['train_flops']:.2g} FLOP",
        f"a train step    {console.size(result['train_memory_bytes'])} on each of {result['device_count']} device(s), "
        f"of {console.size(result['device_memory_bytes'])} free" + ("" if result["fits"] else ": it does not fit"),
        f"training set    {console.size(result['data_bytes'])}",
    ]
    return result, "\n".join(lines)


def eval_(arguments: Namespace) -> Outcome:
    result = evaluate.evaluate(evaluate.open_run(arguments.run, arguments.changes), [arguments.split] if arguments.split else [])
    return result, _accuracies(result)


def predict(arguments: Namespace) -> Outcome:
    run = Run.open(arguments.run)
    predictions = evaluate.predict(run, trained.restore(run, trained.config_of(run, arguments.changes)), arguments.images)
    return {"predictions": predictions}, "\n".join(f"{p['file']}\t{p['label']}\t{p['probability']:.4f}" for p in predictions)


def import_(arguments: Namespace) -> Outcome:
    config = configs.load(arguments.config, arguments.changes)
    result = import_checkpoint(arguments.checkpoint, config, _workdir(arguments, arguments.config))
    return result, f"Imported {result['parameters']:,} parameters as the run {result['workdir']}."


def _workdir(arguments: Namespace, file: str) -> str:
    if arguments.workdir:
        return str(arguments.workdir)
    workdir = f"runs/{Path(file).stem}"
    console.say(f"No --workdir was given, so it is {workdir}")
    return workdir


def _accuracies(result: Json) -> str:
    lines = [
        f"{name}: accuracy {r['accuracy']:.2%} on {r['examples']:,} images, cross-entropy {r['loss']:.4f}"
        for name, r in result["splits"].items()
    ]
    return "\n".join(lines + ([evaluate.SELECTED_ON_TEST] if result["selected_on"] != "validation" else []))


VERBS = {"train": train, "plan": plan, "eval": eval_, "predict": predict, "import": import_}
