"""The fused training pass: the blocks, the experts and the loss on our kernels."""
