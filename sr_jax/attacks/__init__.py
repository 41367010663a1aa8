"""L∞ and L2 attacks on any function from images to logits or log-probabilities.

Every attack takes the same first arguments, and returns the adversarial images:

    model:     float [B, H, W, C] in [0, 1] -> logits or log-probabilities [B, classes]
    images:    float [B, H, W, C] in [0, 1]
    labels:    int [B]: the true classes, or with `targeted=True` the classes to reach
    eps:       in pixel units, such as 8 / 255 in L∞ or 0.5 in L2. In L∞ there may be one for each
               channel
    norm:      "linf" or "l2"
    key:       for attacks that use random numbers: one key, or one for each image. The default is
               `jax.random.key(0)`

No image leaves [0, 1] or moves by more than `eps`. In the equations, P is the projection that
ensures this. `minimum` takes no `eps`, and also returns each image's distance. Images in half
precision are attacked and returned in float32.

An attack sees the weights that the model has when the attack is called. Another `eps` or other
weights compile nothing. A model that is random, depends on its batch or returns probabilities
raises a `UserError`, and so does one that gives the attack a gradient of 0. An attack that meets a
NaN and then fails raises `NonFiniteGradient`. Under `jit` neither can be raised, so those images
come back as all NaN.
"""

from sr_jax.attacks.auto_pgd import apgd_ce, apgd_t
from sr_jax.attacks.fast_adaptive_boundary import fab
from sr_jax.attacks.gradient_sign import bim, fgsm
from sr_jax.attacks.minimum_norm import minimum
from sr_jax.attacks.projected_gradient import pgd
from sr_jax.attacks.square_attack import square
from sr_jax.attacks.surrogate_attacks import transfer, vote
from sr_jax.errors import NonFiniteGradient

__all__ = [
    "NonFiniteGradient",
    "apgd_ce",
    "apgd_t",
    "bim",
    "fab",
    "fgsm",
    "minimum",
    "pgd",
    "square",
    "transfer",
    "vote",
]
