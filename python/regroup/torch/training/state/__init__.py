"""PyTorch's objects as protected state, which a recovery can restore and a checkpoint can save."""
