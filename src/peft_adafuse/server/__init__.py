"""`peft-adafuse serve`, on the parts of `transformers serve`. One process speaks HTTP, and another runs the model."""
