"""The method as the docs state it, one token and one expert at a time in float64. It uses none of the package."""

import torch
from peft import get_peft_model_state_dict
from transformers.pytorch_utils import Conv1D

ROUTER = "model.layers.0.self_attn.o_proj"


class PerToken:
    """Runs the bare `base` with the saved weights of `adapted`.

    `scale` is a number, or a function of the module's name. After a call, `routes[row][token]` maps experts to weights.
    """

    def __init__(self, base, adapted, router=ROUTER, top_k=2, scale=1.5):
        self.base, self.router, self.top_k, self.scale = base.double().requires_grad_(False), router, top_k, scale
        self.experts = adapted.active_peft_config.num_experts  # a score past these is that of no expert
        self.shared = adapted.active_peft_config.shared_expert
        self.weights = {
            key.removeprefix("base_model.model."): tensor.detach().cpu().double().clone().requires_grad_()
            for key, tensor in get_peft_model_state_dict(adapted, save_embedding_layers=False).items()
        }
        for name, module in base.named_modules():
            if isinstance(module, torch.nn.Linear | Conv1D):
                module.register_forward_hook(lambda _, args, y, name=name: self._linear(name, args[0], y))

    def __call__(self, pinned=None, **inputs):
        """`pinned` has a dict of expert indices and weights, or None, for each row."""
        rows, self.length = inputs["input_ids"].shape
        self.pinned = pinned or [None] * rows
        self.routes = [[mix or {}] * self.length for mix in self.pinned]
        self.probabilities, self.favourites = {}, {}
        return self.base(**inputs)

    def balance_loss(self, mask):
        counted = [(row, token) for row, token in self.probabilities if mask[row, token]]
        mean = sum(self.probabilities[place] for place in counted) / len(counted)
        picks = [expert for row, token in counted for expert in self.favourites[row, token]]
        return len(mean) * sum(picks.count(expert) / len(picks) * mean[expert] for expert in range(len(mean)))

    def gradient_of(self, parameter_name):
        return self.weights[parameter_name.removeprefix("base_model.model.").replace(".default", "")].grad

    def gradients(self, adapted):
        """As one vector, in the order of `adapted`'s trainable weights."""
        return torch.cat([self.gradient_of(n).flatten() for n, p in adapted.named_parameters() if p.requires_grad])

    def _route(self, row, token, x):
        weight, bias = (self.weights[f"{self.router}.adafuse_router.{part}"] for part in ("weight", "bias"))
        scores = (weight @ (x / (x.square().mean() + 1e-6).sqrt()) + bias).exp()
        self.probabilities[row, token] = scores / scores.sum()
        ranked = sorted(range(len(scores)), key=lambda expert: -scores[expert].item())
        self.favourites[row, token] = ranked[: self.top_k]
        best = ([0, *(expert for expert in ranked if expert)] if self.shared else ranked)[: self.top_k]
        total = scores.sum() if self.top_k == 1 else sum(scores[expert] for expert in best)
        self.routes[row][token] = {expert: scores[expert] / total for expert in best if expert < self.experts}

    def _linear(self, name, x, y):
        a, b = (self.weights.get(f"{name}.adafuse_{factor}.weight") for factor in "AB")
        if a is None and name != self.router:
            return None
        scale = self.scale(name) if callable(self.scale) else self.scale
        outputs = []
        for index, (vector, output) in enumerate(zip(x.flatten(0, -2), y.flatten(0, -2), strict=True)):
            row, token = divmod(index, self.length)
            if name == self.router and self.pinned[row] is None:
                self._route(row, token, vector)
            for expert, weight in self.routes[row][token].items() if a is not None else ():
                output = output + weight * scale * (b[expert].T @ (a[expert] @ vector))
            outputs.append(output)
        return torch.stack(outputs).view(y.shape)
