"""Other frameworks: a model as a PyTorch module, safetensors or StableHLO, and the authors' PyTorch
checkpoints.
"""

from sr_jax.interop.conversion import as_torch, convert, to_safetensors, to_stablehlo

__all__ = ["as_torch", "convert", "to_safetensors", "to_stablehlo"]
