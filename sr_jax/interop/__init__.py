"""Works with other frameworks.

It turns a model into a PyTorch module, ONNX, safetensors or StableHLO, and reads the authors'
PyTorch checkpoints.
"""

from sr_jax.interop.conversion import as_torch, convert, to_safetensors, to_stablehlo
from sr_jax.interop.onnx_file import to_onnx

__all__ = ["as_torch", "convert", "to_onnx", "to_safetensors", "to_stablehlo"]
