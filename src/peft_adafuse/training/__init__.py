"""What a `Trainer` needs beyond LoRA: the balance loss, routing metrics, the `experts` column, TRL's reference."""
