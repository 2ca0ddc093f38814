"""The model's process. It has its own interpreter, so that HTTP work never delays a step."""
