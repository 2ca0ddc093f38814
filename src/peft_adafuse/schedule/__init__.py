"""Many requests at once: the scheduler, and the pages, prefixes, slots and guesses that it owns."""
