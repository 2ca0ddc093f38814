"""`peft-adafuse serve`: HTTP and OpenAI's protocol. One process speaks HTTP, and another runs the `Batcher`."""
