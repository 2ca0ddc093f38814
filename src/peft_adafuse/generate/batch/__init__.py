"""`generate_batch` and Transformers' manager, as translators to the scheduler's requests."""
