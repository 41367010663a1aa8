"""What a sweep file may say."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from sr_jax.evaluation import Evaluation


@dataclasses.dataclass(frozen=True)
class Runs:
    """Trains every combination of a config, an override and a seed.

    A config that has `data.folds` and no `data.fold` is trained on each fold, with a search of its
    own for each.

    Attributes:
      configs: config files, or the names of built-in ones.
      overrides: each is one model, such as {"model.head": "em", "model.depth": 2}. In a mapping,
        each model has a name for logs, tables and legends, which is no part of its runs' identity.
      seeds: the number of seeds, which start at 0.
      learning_rates: the same as `search={"train.learning_rate": ...}`.
      evaluations: what to measure after training. The trials that lose a search are not evaluated.
      search_with: changes for the trials alone, such as {"train.epochs": 1}. Seed 0 then trains
          again in full.
      search: the values to try for some fields. Seed 0 tries every combination, and the other seeds
        use the one that is best on validation data.

    >>> models = {"Ours": {"model.head": "self"}, "CNN": {"model.head": "avgpool"}}
    >>> Runs(["digits_sr"], models, seeds=3, search={"train.weight_decay": (0, 1e-4, 1e-3)}).seeds
    3
    """

    configs: Sequence[str]
    overrides: Sequence[Mapping[str, Any]] | Mapping[str, Mapping[str, Any]] = ({},)
    seeds: int = 1
    learning_rates: Sequence[float] = ()
    evaluations: Sequence[Evaluation] = ()
    search_with: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    search: Mapping[str, Sequence[Any]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """Evaluates pretrained models.

    They take only those command-line changes that affect no result, such as paths.

    Attributes:
      names: such as `cifar10_sr1`.
      evaluations: what to measure, on a copy of each model in the sweep's folder.
    """

    names: Sequence[str]
    evaluations: Sequence[Evaluation] = ()
