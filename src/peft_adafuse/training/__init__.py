"""Training with `Trainer`: the mixin, and a data set's `experts` column."""
