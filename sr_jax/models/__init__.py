"""Backbones, heads, and the classifier that joins them."""

from sr_jax.models.classifier import Classifier

__all__ = ["Classifier"]
