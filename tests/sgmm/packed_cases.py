"""Random quantized weights, packed here from each format's description, and the values that they stand for."""

import math

import torch

from peft_adafuse.engine.storage.packed import WHOLE, Packed


def table(rows, columns, device, nested=False, group=64):
    codes, values = torch.randint(0, 16, (rows * columns,)), torch.linspace(-1.4, 1.5, 16).sin().roll(5)
    count, size, parts = math.ceil(len(codes) / group), columns**-0.5, None
    stored = scales = (torch.rand(count) + 0.5) * size
    if nested:
        stored = torch.randint(0, 256, (count,), dtype=torch.uint8)
        parts = (torch.rand(256) * 2 - 1, (torch.rand(math.ceil(count / 256)) + 0.2) * size, torch.tensor(1.5 * size))
        scales = parts[0][stored.long()] * parts[1][torch.arange(count) // 256] + parts[2]
        parts = tuple(part.to(device) for part in parts)
    weight = values[codes] * scales.repeat_interleave(group)[: len(codes)]
    tensors = ((16 * codes[0::2] + codes[1::2]).to(device, torch.uint8), stored.to(device))
    return Packed("nf4", (rows, columns), *tensors, (1, group), values.to(device), parts), weight.view(rows, columns)


def fp8(rows, columns, device, group=(128, 128), dtype=torch.float32):
    """Every code but the two NaNs occurs."""
    codes = torch.randint(0, 127, (rows, columns)) + 128 * torch.randint(0, 2, (rows, columns))
    codes = codes.to(torch.uint8).view(torch.float8_e4m3fn)
    scales = ((torch.rand(math.ceil(rows / group[0]), math.ceil(columns / group[1])) + 0.5) / columns**0.5 / 100).to(
        dtype
    )
    weight = codes.float() * scales.float()[torch.arange(rows) // group[0]][:, torch.arange(columns) // group[1]]
    return Packed("fp8", (rows, columns), codes.to(device), scales.to(device), group), weight


def int4(rows, columns, device, group=128):
    """Padded as torchao pads. A word holds columns 2t and 2t + 1 of four runs of 8, even ones in its low half."""
    height, width = math.ceil(rows / 8) * 8, math.ceil(columns / 1024) * 1024
    codes = torch.randint(0, 16, (height, width))
    scales, zeros = (
        (torch.rand(2, height, width // group) + torch.tensor([0.5, -0.5]).view(2, 1, 1)) / columns**0.5 / 4
    ).bfloat16()
    weight = (codes - 8) * scales.float().repeat_interleave(group, 1) + zeros.float().repeat_interleave(group, 1)
    tiles = codes.view(height // 8, 8, width // 128, 4, 4, 4, 2).permute(0, 2, 1, 5, 3, 6, 4)
    words = (tiles.reshape(height // 8, width // 128, 32, 4, 8) << 4 * torch.arange(8)).sum(-1).to(device, torch.int32)
    both = torch.stack([scales.T, zeros.T], -1).to(device)
    return Packed("int4", (rows, columns), words, both, (1, group)), weight[:rows, :columns]


FORMATS = {
    "table": table,
    "nested": lambda *args: table(*args, nested=True),
    "nested256": lambda *args: table(*args, nested=True, group=256),
    "fp8": fp8,
    "fp8_small_blocks": lambda *args: fp8(*args, group=(24, 64), dtype=torch.bfloat16),
    "fp8_rows": lambda *args: fp8(*args, group=(1, WHOLE)),
    "fp8_tensor": lambda *args: fp8(*args, group=(WHOLE, WHOLE)),
    "int4": int4,
    "int4_32": lambda *args: int4(*args, group=32),
    "int4_256": lambda *args: int4(*args, group=256),
}
