"""The choices that sr_jax makes for a run, beyond what its config says."""

from typing import NamedTuple

from sr_jax.data import rules


class Conventions(NamedTuple):
    """Each is on for a new run. A stored run keeps those that it began with, so that it can go on.

    Attributes:
      release: the version of sr_jax that brought these conventions.
      data_rules: how files become images and splits.
      has_defaults_for_optax: each of Optax's optimisers has its own default rate and schedule.
      fits_optimizer_to_loss: the default optimiser suits the margin and the spread loss too.
      follows_source_network: fine-tuning takes the sizes that nobody asked for from its source.
    """

    release: str = "0.4.0"
    data_rules: rules.Rules = rules.CURRENT
    has_defaults_for_optax: bool = True
    fits_optimizer_to_loss: bool = True
    follows_source_network: bool = True


CURRENT = Conventions()
