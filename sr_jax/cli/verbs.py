"""Each verb calls the library and returns its result, as JSON and as text."""

from argparse import Namespace
from pathlib import Path

from sr_jax import config as configs
from sr_jax import console, evaluate, parallel, shipped, trained
from sr_jax.cli import text
from sr_jax.errors import UserError
from sr_jax.export import export as export_runs
from sr_jax.plan import plan as make_plan
from sr_jax.release.importer import import_checkpoint
from sr_jax.robustness import audit_run, paper
from sr_jax.robustness.audit import Settings
from sr_jax.sweep.definition import Selection, load_sweep
from sr_jax.sweep.runner import dry_run, run_sweep
from sr_jax.training import loop
from sr_jax.types import Json

Outcome = tuple[Json, str]


def train(arguments: Namespace) -> Outcome:
    config = configs.load(
        arguments.config, {**arguments.changes, **({"log.profile": True} if arguments.profile else {})}
    )
    by_hand = (arguments.coordinator, arguments.processes, arguments.process_id)
    if any(value is not None for value in by_hand):
        if None in by_hand or arguments.process_id >= arguments.processes:
            raise UserError("--coordinator, --processes and --process-id go together, with the id below the number.")
        parallel.join_hosts(*by_hand)
    elif arguments.distributed:
        parallel.join_hosts(None, None, None)
    result = loop.train(config, _workdir(arguments, arguments.config))
    return (
        result,
        f"{text.accuracies(result)}\nThe best epoch was {result['best_epoch']}. The run is in {result['workdir']}.",
    )


def plan(arguments: Namespace) -> Outcome:
    result = make_plan(configs.load(arguments.config, arguments.changes))
    return result, text.plan(result)


def eval_(arguments: Namespace) -> Outcome:
    result = evaluate.evaluate(
        evaluate.open_run(arguments.run, arguments.changes), [arguments.split] if arguments.split else []
    )
    return result, text.accuracies(result)


def predict(arguments: Namespace) -> Outcome:
    run = shipped.for_reading(arguments.run)
    model = trained.restore(run, trained.config_of(run, arguments.changes))
    result = {"predictions": evaluate.predict(model, arguments.images)}
    return result, text.predictions(result)


def import_(arguments: Namespace) -> Outcome:
    config = configs.load(arguments.config, arguments.changes)
    result = import_checkpoint(arguments.checkpoint, config, _workdir(arguments, arguments.config))
    return result, f"Imported {result['parameters']:,} parameters as the run {result['workdir']}."


def attack(arguments: Namespace) -> Outcome:
    opened = evaluate.open_run(arguments.run, arguments.changes)
    spec = paper.Attack(arguments.attack, arguments.protocol, arguments.targeted, arguments.limit, arguments.split)
    result = paper.attack(opened, spec, arguments.eps, arguments.save_images)
    return result, text.attack(result)


def audit(arguments: Namespace) -> Outcome:
    opened = evaluate.open_run(arguments.run, arguments.changes)
    attacks = arguments.attacks and tuple(arguments.attacks)
    settings = Settings(attacks, arguments.all_images, arguments.restarts, arguments.queries, arguments.seed)
    result = audit_run.audit(
        opened,
        arguments.eps,
        settings,
        arguments.limit,
        arguments.split,
        arguments.transfer_from,
        arguments.save_images,
    )
    return result, text.audit(result)


def sweep(arguments: Namespace) -> Outcome:
    selection = Selection(arguments.changes, arguments.only, arguments.seeds, arguments.limit, arguments.shard)
    groups = load_sweep(arguments.sweep, selection)
    workdir = _workdir(arguments, arguments.sweep)
    if arguments.dry_run:
        result = dry_run(groups, workdir)
        return result, text.dry_run(result)
    result = run_sweep(groups, workdir)
    return result, text.sweep(result)


def report(arguments: Namespace) -> Outcome:
    from sr_jax.report import write_report  # noqa: PLC0415  It loads matplotlib.

    _refuse_changes(arguments)
    result = write_report(shipped.working_folder(arguments.folder))
    return result, f"Wrote {result['report']} from {result['runs']} run(s)."


def export(arguments: Namespace) -> Outcome:
    _refuse_changes(arguments)
    result = export_runs(shipped.working_folder(arguments.folder), arguments.target, not arguments.no_weights)
    return result, f"Exported {result['runs']} run(s) to {result['workdir']}."


def _refuse_changes(arguments: Namespace) -> None:
    if arguments.changes:
        raise UserError(f"`{arguments.verb}` reads the run folders alone, so it takes no --config flags.")


def _workdir(arguments: Namespace, file: str) -> str:
    if arguments.workdir:
        return str(arguments.workdir)
    workdir = f"runs/{Path(file).stem}"
    console.say(f"No --workdir was given, so it is {workdir}")
    return workdir


VERBS = {
    "train": train,
    "plan": plan,
    "eval": eval_,
    "predict": predict,
    "import": import_,
    "attack": attack,
    "audit": audit,
    "sweep": sweep,
    "report": report,
    "export": export,
}
