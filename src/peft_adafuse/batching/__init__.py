"""Many requests at once: the scheduler, the sampler, and `generate_batch`."""
