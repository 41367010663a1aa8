"""The transfer of attacks: how a model does on adversarial images made for other models."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import jax
import numpy as np

from sr_jax import intervals
from sr_jax.attacks import norms, projected_gradient
from sr_jax.attacks.checks import check_counts, checked_radii
from sr_jax.attacks.core import Problem, has_no_gradient, repeat
from sr_jax.building import run_data
from sr_jax.data import builtin
from sr_jax.data.split_data import fingerprint
from sr_jax.errors import UserError
from sr_jax.evaluation.accuracy import log_probs
from sr_jax.evaluation.attack_pool import Pool
from sr_jax.evaluation.chosen_images import count_groups
from sr_jax.evaluation.summary import Arrays
from sr_jax.loading import LoadedRun, Model, load
from sr_jax.runs import pretrained
from sr_jax.runtime import console, digests, storage
from sr_jax.runtime.devices import Devices
from sr_jax.types import Array, Json


def result_name(eps: float, norm: str, limit: int, source_weights: str) -> str:
    """The name of a result in the target's folder.

    `source_weights` is the digest of the source's weights.
    """
    return f"transfer_{norm}_eps{eps:.8g}_test{limit}_{source_weights}"


def measure(
    target: LoadedRun,
    sources: Sequence[storage.PathLike],
    eps: float,
    *,
    norm: str = "linf",
    limit: int = 256,
    devices: Devices = None,
    memo: dict[Any, Any] | None = None,
) -> list[Json]:
    """Attacks each source with PGD, and scores the target on those images.

    Results are stored, with each image's label and predictions, and reused.

    Args:
      target: the run to score, in whose folder the results are stored.
      sources: the folders of runs, or the names of pretrained models. The target may be one of
          them.
      eps, norm: the bound, in pixel units.
      limit: use the first N of the target's test images that neither model trained on.
      devices: by default, all local ones.
      memo: give the same dict for several targets, so that a source is attacked only once on the
          same images.

    Returns:
      For each source, the target's `clean_accuracy`, its `accuracy` on the attacked images, and the
      `success_rate`: the share of the correctly classified images that it now gets wrong.
    """
    check_counts(limit=limit)
    (eps,) = checked_radii(eps, norms.named(norm), (1, *target.model.image_shape))
    target = target.with_full_precision()
    memo = {} if memo is None else memo
    results = []
    for path in sources:
        source, rests_on = load_source(path, target.model)
        name = result_name(eps, norm, limit, rests_on["transfer_weights"])
        files = target.result_files(name, "test", **rests_on)
        result = files.read("examples", "clean_accuracy", "accuracy", "success_rate")
        if not result:
            rows = _unseen_rows(target, path)[:limit]
            images, labels = target.split("test").take(rows)
            key = (digests.of_json(rests_on), fingerprint(images, labels), eps, norm)
            if key not in memo:
                pool = Pool(source, images, labels, devices)
                problem = pool.problem(norms.named(norm), eps, jax.random.key(0))
                memo[key] = pool.apply(_last_point, problem, np.arange(len(labels)))
            adversarial, met_nan, is_flat = memo[key]
            _warn_of_bad_gradients(path, met_nan, is_flat)

            arrays = {
                "labels": labels,
                "clusters": target.clusters("test")[rows],
                "clean_predictions": _predictions(target.model, images, devices),
                "adversarial_predictions": _predictions(target.model, adversarial, devices),
            }
            files.write_arrays(arrays)
            source_name = PurePath(str(path)).name
            asked = {"eps": eps, "norm": norm, "limit": limit, "transfer_from": source_name}
            faults = {"nan_gradients": int(met_nan.sum()), "zero_gradients": int(is_flat.sum())}
            result = files.write(asked | _figures(arrays) | faults)
        results.append(result)
    return results


def _warn_of_bad_gradients(
    source: storage.PathLike, met_nan: np.ndarray, is_flat: np.ndarray
) -> None:
    for cause, affected in (("NaN", met_nan), ("exactly 0", is_flat)):
        if affected.any():
            console.warn(
                f"the gradient of {source} was {cause} for {affected.sum()} image(s), so its "
                "attack is weaker."
            )


def _predictions(model: Model, images: np.ndarray, devices: Devices) -> np.ndarray:
    """Each image's class, or −1 if the output has a NaN, which must never count as correct."""
    outputs = log_probs(model, images, devices)
    return np.where(np.isnan(outputs).any(axis=1), -1, outputs.argmax(axis=1))


def _figures(arrays: Arrays) -> Json:
    was_correct = arrays["clean_predictions"] == arrays["labels"]
    is_correct = arrays["adversarial_predictions"] == arrays["labels"]
    clusters = arrays["clusters"]
    successes = ~is_correct[was_correct]
    success_rate = interval = None
    if len(successes):
        success_rate = float(successes.mean())
        interval = intervals.of_share(successes, clusters[was_correct])
    return {
        "examples": len(was_correct),
        "groups": count_groups(clusters),
        "clean_accuracy": float(was_correct.mean()),
        "accuracy": float(is_correct.mean()),
        "success_rate": success_rate,
        "interval": interval,
    }


def load_source(path: storage.PathLike, model: Model) -> tuple[Model, Json]:
    """Loads the model whose attacks are to be tried on `model`.

    Returns it with the digests that a stored result depends on.
    """
    source = load(path)
    if (source.image_shape, source.classes) != (model.image_shape, model.classes):
        raise UserError(
            f"The transfer attack's source {path} has other images or classes: {source}, not "
            f"{model}."
        )
    rests_on: Json = {"transfer_weights": source.fingerprint()}
    if source.code:
        rests_on["transfer_code"] = dict(source.code)
    return source, rests_on


def _unseen_rows(target: LoadedRun, source: storage.PathLike) -> np.ndarray:
    """The rows of the target's test images that the source has not trained on either."""
    target.split("test")  # This refuses a run that has none.
    trained = run_data.trained_images(pretrained.for_reading(source), target.config)
    if not trained.is_complete:
        console.warn(
            f"the images that {source} was trained on are not recorded, so they cannot be left out."
        )
    identities = target.dataset.details["test"].identities
    if target.config.data.name in builtin.SETS:
        # Published figures count images that resemble others.
        is_seen = trained.everything.has_copy_of(identities)
    else:
        is_seen = trained.everything.has_relative_of(identities)
    if is_seen.all():
        raise UserError(f"{source} was trained on all the test images of {target.run.path}.")
    return np.flatnonzero(~is_seen)


def _last_point(problem: Problem) -> tuple[Array, Array, Array]:
    """PGD's last point, whether it met a NaN, and whether it failed where the gradient is 0.

    The first success is not used, because it lies on the boundary and would rarely transfer.
    """
    (search,) = projected_gradient.searches(problem.classes)
    state = repeat(search.step, search.steps - 1, search.start(problem), problem)
    is_flat = has_no_gradient(problem, state.x) & ~state.found.succeeded
    return state.x, state.found.met_nan, is_flat
