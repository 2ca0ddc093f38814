"""The file that holds a turn router: beside an adapter, or in a folder of its own. docs/format.md describes it."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from ..routing.turn_fit import Marks, TurnFit
from .errors import LoadError
from .files import read_whole

TURNS_NAME = "turn_router.safetensors"
VERSION = 1
_FEATURES = ("sample", "means", "requests", "follow_ups", "documents", "scatter")
_TENSORS = (*_FEATURES, "token_kinds", "counts", "bars", "written")


def write_turn_fit(fit: TurnFit, folder: Path) -> None:
    facts = {name: getattr(fit, name) for name in ("names", "abstains", "base", "texts", "bar")}
    facts |= {"version": VERSION, "marks": fit.marks._asdict()}
    tensors = {name: getattr(fit, name).contiguous().clone() for name in _TENSORS}
    safetensors.torch.save_file(tensors, folder / TURNS_NAME, {"turn_router": json.dumps(facts)})


def read_turn_fit(file: Path) -> TurnFit:
    contents = read_whole(file)
    try:
        tensors = safetensors.torch.load(contents)
        header = json.loads(contents[8 : 8 + int.from_bytes(contents[:8], "little")])
        return _checked(tensors, **json.loads(header["__metadata__"]["turn_router"]))
    except (SafetensorError, KeyError, TypeError, IndexError) as error:
        raise LoadError(f"Can't load {file}. It is truncated, or holds no turn router ({error!r}).") from error
    except ValueError as error:
        raise LoadError(f"Can't load {file}. {error}") from error


def _checked(tensors: dict[str, Tensor], version: Any, **facts: Any) -> TurnFit:
    if version != VERSION:
        raise ValueError(f"It has version {version!r}, and this release reads {VERSION}. Upgrade peft-adafuse.")
    marks = {name: tuple(ids) for name, ids in facts["marks"].items()}
    marks["preambles"] = tuple(map(tuple, marks["preambles"]))
    fit = TurnFit(**facts | {"names": tuple(facts["names"]), "marks": Marks(**marks)}, **tensors)  # type: ignore[arg-type]
    count, width = len(fit.names) + 1, len(fit.scatter)
    shapes = {"means": (count, 3, width), "counts": (count, 3), "bars": (count,), "scatter": (width, width)}
    shapes |= {name: (len(tensors[name]) or 1, width) for name in _FEATURES if name not in shapes}
    for name, shape in shapes.items():
        if (own := tensors[name]).shape != shape or own.dtype != torch.float32 or not own.isfinite().all():
            raise ValueError(f"Its `{name}` must hold finite fp32 values in the shape {list(shape)}.")
    ids = [token for mark in (*fit.marks[:-1], *fit.marks.preambles) for token in mark]
    known = fit.token_kinds.dtype == torch.uint8 and all(type(i) is int and 0 <= i < len(fit.token_kinds) for i in ids)
    known &= fit.written.dtype == torch.bool and fit.written.shape == (count,)
    named = all(isinstance(name, str) for name in fit.names) and len(set(fit.names)) == len(fit.names)
    if not (known and named and fit.texts > 0 and -2 < fit.bar < 2):
        raise ValueError("Its names, its flags, its marks or its counts are malformed.")
    return fit
