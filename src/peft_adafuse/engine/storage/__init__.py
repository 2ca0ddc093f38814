"""How base weights are stored, as the kernels need to know it."""
