"""Many adapters and many requests on one base model."""
