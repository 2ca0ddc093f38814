"""Model families as data: for each, a description of its blocks that the fused executor can run."""
