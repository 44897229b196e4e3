"""Reads the checkpoints of a `Training` without its script, and converts them.

`folder` is a job's checkpoint folder, or that of one checkpoint. Tensors come whole, on the CPU,
whatever the mesh that saved them.
"""

from regroup.torch.checkpoint._dcp import export_dcp
from regroup.torch.checkpoint._objects import load
from regroup.torch.checkpoint._safetensors import export_safetensors

__all__ = ["export_dcp", "export_safetensors", "load"]
