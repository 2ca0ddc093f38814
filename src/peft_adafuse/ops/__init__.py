"""The arithmetic: PyTorch references, and the loader of the CUDA kernels."""
