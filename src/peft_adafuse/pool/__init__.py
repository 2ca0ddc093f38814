"""`ExpertPool`: many LoRAs on one base model, loaded on demand."""
