"""Random operands, and what SGMM should make of them, worked out expert by expert in float64."""

import torch

from peft_adafuse.ops.quantized import Quantized
from peft_adafuse.ops.reference import Operand

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
TOLERANCE = {BF16: 6e-3, FP16: 8e-4}  # about three roundings


def randn(*shape, dtype, device, std=1.0):
    return (torch.randn(*shape) * std).to(device, dtype)


def random_layer(inputs, outputs, experts, rank, dtype, bank, device, bias=False, ragged=False):
    """The experts weigh as much as the base. With `ragged`, ranks differ and the padding is NaN."""
    weight = randn(outputs, inputs, dtype=dtype, device=device, std=inputs**-0.5)
    offset = randn(outputs, dtype=dtype, device=device) if bias else None
    if not rank:
        return Operand(weight, offset)
    a = randn(experts, rank, inputs, dtype=bank, device=device, std=inputs**-0.5)
    b = randn(experts, rank, outputs, dtype=bank, device=device, std=rank**-0.5)
    ranks = None
    if ragged:
        ranks = (rank - torch.arange(experts) * 3 % (rank + 1)).to(device, torch.int32)
        padding = torch.arange(rank, device=device) >= ranks[:, None]
        a[padding] = b[padding] = torch.nan
    return Operand(weight, offset, a, b, ranks, 1.5)


def quantized_layer(layer, bits):
    """`layer` with random codes and scales for banks, and with the values that they stand for."""
    stored, values = [], []
    for bank in (layer.a, layer.b):
        features, top = bank.shape[-1], 2 ** (bits - 1)
        codes = torch.randint(-top, top, bank.shape)
        scales = (torch.rand(*bank.shape[:2], -(-features // 64)) + 0.5) * bank.nan_to_num().std().item() / top
        scales = scales.masked_fill(bank[..., :1].isnan().cpu(), torch.nan).bfloat16()
        values.append((codes * scales.float()[..., torch.arange(features) // 64]).to(bank.device))
        if bits == 4:
            nibbles = torch.nn.functional.pad(codes % 16, (0, features % 2))
            codes = nibbles[..., 0::2] + 16 * nibbles[..., 1::2]
        codes = codes.to(bank.device, torch.int8 if bits == 8 else torch.uint8)
        stored.append(Quantized(codes, scales.to(bank.device), features))
    return layer._replace(a=stored[0], b=stored[1]), layer._replace(a=values[0], b=values[1])


def with_vectors(layer, gains=True, biases=True):
    own, offsets = randn(2, len(layer.b), layer.b.shape[-1], dtype=FP32, device=layer.b.device, std=0.5)
    return layer._replace(gains=own.clone() if gains else None, biases=offsets.clone() if biases else None)


def random_route(tokens, width, experts, device, holes=False):
    ids = torch.rand(tokens, experts).argsort(-1)[:, :width].int()
    weights = torch.rand(tokens, width) + 0.2
    if holes:
        unused = torch.rand(tokens, width) < 0.3
        ids[unused], weights[unused] = -1, 0
        weights[:, 0] *= -1
    return ids.contiguous().to(device), weights.to(device)


def chosen_experts(layer, ids, weights):
    """For each used place: its factor, and its A and B without padding."""
    for expert, weight in zip(ids.tolist(), weights.tolist(), strict=True):
        if expert >= 0 and layer.a is not None:
            rank = layer.a.shape[1] if layer.ranks is None else int(layer.ranks[expert])
            yield weight * layer.scale, layer.a[expert, :rank].double(), layer.b[expert, :rank].double()


def base_output(layer, x):
    """In float64, also where a kernel takes it as an input: `racecheck` aborts in cuBLAS's 16-bit kernels."""
    return x.double() @ layer.weight.double().T + (0 if layer.bias is None else layer.bias.double())


def expected_output(layer, x, route, activation=lambda hidden: hidden):
    y = base_output(layer, x)
    for token in range(len(x)):
        for expert, weight in zip(route[0][token].tolist(), route[1][token].tolist(), strict=True):
            if expert >= 0 and layer.gains is not None:
                y[token] += weight * layer.gains[expert] * (layer.weight.double() @ x[token].double())
            if expert >= 0 and layer.biases is not None:
                y[token] += weight * layer.biases[expert]
        for factor, a, b in chosen_experts(layer, route[0][token], route[1][token]):
            y[token] += factor * (b.T @ activation(a @ x[token].double()))
    return y


def expected_weight(layer, route):
    return layer.weight.double() + sum(factor * b.T @ a for factor, a, b in chosen_experts(layer, *route))


def rms_norm(x, gain, eps):
    x = x.double()
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * gain.double()
