"""Runs steps: flat lists of tokens from any number of sequences, on a paged cache, in CUDA graphs."""
