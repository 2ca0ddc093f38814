"""Bottleneck experts as the docs state them, in float64."""

import math

import torch
from per_token import PerToken
from tiny import base_model

KINDS = ["houlsby", "pfeiffer", "parallel"]
# A block's name; its attention's last layer, and its MLP's first and last.
LAYOUTS = {
    "llama": ("model.layers.{}.", "self_attn.o_proj", "mlp.gate_proj", "mlp.down_proj"),
    "gemma2": ("model.layers.{}.", "self_attn.o_proj", "mlp.gate_proj", "mlp.down_proj"),
    "phi3": ("model.layers.{}.", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj"),
    "gpt2": ("transformer.h.{}.", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"),
    "gpt_neox": ("gpt_neox.layers.{}.", "attention.dense", "mlp.dense_h_to_4h", "mlp.dense_4h_to_h"),
    "opt": ("model.decoder.layers.{}.", "self_attn.out_proj", "fc1", "fc2"),
    "falcon": ("transformer.h.{}.", "self_attention.dense", "mlp.dense_h_to_4h", "mlp.dense_4h_to_h"),
}


class Bottlenecks(PerToken):
    """A row's `stacks` lists the experts that follow its route."""

    def __init__(self, family, adapted, kind, stacks=((), ())):
        block, attention, opening, closing = LAYOUTS[family]
        super().__init__(base_model(family), adapted, router=block.format(0) + attention)
        self.kind, self.stacks, self.opening = kind, stacks, opening
        self.sites = (attention, closing) if kind == "houlsby" else (closing,)

    def _linear(self, name, x, y):
        for index, vector in enumerate(x.flatten(0, -2) if name == self.router else ()):
            if self.pinned[index // self.length] is None:
                self._route(*divmod(index, self.length), vector)
        if name.endswith(self.opening):
            self.mlp_input = x.flatten(0, -2)
        if not name.endswith(self.sites):
            return None
        a, b = (self.weights[f"{name}.adafuse_{factor}.weight"] for factor in "AB")
        outputs = []
        for index, output in enumerate(y.flatten(0, -2)):
            row, token = divmod(index, self.length)
            for route in (self.routes[row][token], *({expert: 1} for expert in self.stacks[row])):
                source = self.mlp_input[index] if self.kind == "parallel" else output
                for expert, weight in route.items():
                    hidden = a[expert] @ source
                    output = output + weight * self.scale * b[expert].T @ (
                        hidden * (1 + (hidden / math.sqrt(2)).erf()) / 2
                    )
            outputs.append(output)
        return torch.stack(outputs).view(y.shape)
