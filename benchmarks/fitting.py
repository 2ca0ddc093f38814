"""Seconds that `fit_router` takes for many experts on a CPU, with a small random Llama."""

import functools
import warnings

import harness
import torch

from peft_adafuse import fit_router

SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "head_dim": 64}
ROWS, TOKENS = 10, 32


def main() -> None:
    warnings.filterwarnings("ignore", "The router can't tell")
    base = harness.base_model(device=torch.device("cpu"), **SIZES).float()
    for count in (8, 64, 80, 800):
        examples = {str(expert): {"input_ids": torch.randint(500, (ROWS, TOKENS))} for expert in range(count)}
        with harness.adapted(base, num_experts=count, r=1) as model:
            print(
                f"{count} experts: {harness.median_ms(functools.partial(fit_router, model, examples), 3) / 1e3:.2f} s"
            )


if __name__ == "__main__":
    main()
