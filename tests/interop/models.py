"""Small untrained models whose scores depend on every weight."""

import jax
import numpy as np

from sr_jax import Model
from sr_jax.models import Classifier
from sr_jax.models.classifier import variable_shapes


def random_model(head, image_shape=(8, 12, 3), **fields):
    network = Classifier(
        3, **{"backbone": "convnet", "channels": 2, "capsules": 3, "head": head, **fields}
    )
    generator = np.random.default_rng(0)

    def draw(path, x):
        is_positive = path[-1].key in ("var", "scale")
        return (
            generator.uniform(0.5, 1.5, x.shape)
            if is_positive
            else generator.normal(0, 0.3, x.shape)
        ).astype("f")

    variables = jax.tree.map_with_path(draw, variable_shapes(network, image_shape))
    return Model(variables, network, image_shape, ("a", "b", "c"))


def images_for(model, count):
    return np.random.default_rng(count).random((count, *model.image_shape), np.float32)
