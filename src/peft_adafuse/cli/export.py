"""`peft-adafuse export`: writes an expert or a mix as a plain LoRA or as a merged model."""

import argparse
import contextlib
import math
import os
import re
import shutil
from pathlib import Path
from typing import Any

from peft import LoraConfig
from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME, cached_file

from ..config import unknown_expert
from ..experts.export import export_lora
from ..loading import Sources, read_adapter_config
from ..saving.locking import locked
from ..saving.reading import one_save
from ..saving.save import staging
from ..saving.switching import is_empty
from .options import ADAPTER_HELP, BASE_HELP, add_model_options, read_loading

SUMMARY = "write an expert or a mix of experts as a plain LoRA, or as a merged model"

Weights = dict[str, float]
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_NO_FOLDER_NAME = re.compile(r"[/\\:\x00-\x1f]|^[. ]*$")


def add_options(parser: argparse.ArgumentParser) -> None:
    add, which, how = parser.add_argument, parser.add_mutually_exclusive_group(), parser.add_mutually_exclusive_group()
    add("adapter", metavar="ADAPTER", help=ADAPTER_HELP)
    add("--base", help=BASE_HELP)
    which.add_argument(
        "--experts", nargs="+", action="extend", metavar="NAME[=WEIGHT]", help="the experts to add up; repeatable"
    )
    which.add_argument("--all", action="store_true", help="write each expert as a LoRA, to a subfolder of its name")
    how.add_argument("--rank", type=int, metavar="N", help="cut the LoRA to this rank; by default it is exact")
    how.add_argument("--merge", action="store_true", help="write a whole model, with its tokenizer")
    add("-o", "--output", type=Path, required=True, metavar="FOLDER", help="a new or empty folder")
    add_model_options(parser)


def run(options: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    """All that can be refused without the weights is refused before they load."""
    if options.merge and (options.all or options.quantization):
        parser.error(f"--merge can't go with {'--all' if options.all else '--quantization'}")
    if options.rank is not None and options.rank < 1:
        parser.error("--rank must be 1 or more")
    output = Path(os.path.realpath(options.output))
    taken = f"-o: {options.output} isn't a new or empty folder, and `export` overwrites nothing"
    if output.exists() and not output.is_dir():
        parser.error(taken)
    with locked(output):
        if not is_empty(output):
            parser.error(taken)
        sources = Sources.find(options.adapter, options.base, read_loading(options))
        with one_save(sources.adapter):
            _export(options, parser, sources, output)


def _export(options: argparse.Namespace, parser: argparse.ArgumentParser, sources: Sources, output: Path) -> None:
    assert sources.adapter is not None
    config = read_adapter_config(sources.adapter)
    config._require_lora("exported")
    mixes = _each_alone(config._names) if options.all else {"": _read_mix(parser, options.experts, config._names)}

    tokenizer = sources.load_tokenizer() if options.merge or sources.has_own_tokenizer else None
    with staging(output) as staged:
        model = sources.load_adapted(tokenizer)
        if options.merge:
            _save_merged(model.merge_and_unload(experts=mixes[""], safe_merge=True), tokenizer, sources, staged)
            written = {"": "a merged model"}
        else:
            written = {
                name: _save_lora(model, mix, tokenizer, options.rank, staged / name) for name, mix in mixes.items()
            }
    for name, what in written.items():
        print(f"Saved {options.output / name}: {what}.")


def _read_mix(parser: argparse.ArgumentParser, entries: list[str] | None, names: list[str]) -> Weights:
    if entries is None and len(names) > 1:
        parser.error(f"give --all, or --experts with some of {', '.join(names)}")
    mix: Weights = {}
    for entry in entries or names:
        name, _, weight = entry.rpartition("=") if "=" in entry and entry not in names else (entry, "", "1")
        if name not in names:
            raise unknown_expert(name, names)
        if name in mix:
            parser.error(f"--experts has {name!r} twice")
        with contextlib.suppress(ValueError):
            mix[name] = float(weight)
        if not math.isfinite(mix.get(name, math.nan)):
            parser.error(f"--experts takes NAME or NAME=WEIGHT, with a number such as -0.2; got {entry!r}")
    return mix


def _each_alone(names: list[str]) -> dict[str, Weights]:
    """By subfolder. A name must be that of one folder on any system, also on those that ignore case."""
    folded = [name.casefold().rstrip(". ") for name in names]
    for name, same in zip(names, folded, strict=True):
        if _NO_FOLDER_NAME.search(name) or folded.count(same) > 1:
            raise ValueError(
                f"The expert {name!r} can't have a subfolder of its name. Export the experts one at a time with "
                "--experts, or give it another name with `rename_expert`."
            )
    return {name: {name: 1.0} for name in names}


def _save_lora(model: Any, mix: Weights, tokenizer: Any, rank: int | None, folder: Path) -> str:
    try:
        error = export_lora(model, mix, folder, rank)
    except ValueError as cause:
        raise ValueError(f"Can't export {', '.join(map(repr, mix))}. {cause}") from cause
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    cut = "" if rank is None else f", with a relative error of {error:.3g}"
    return f"a LoRA of rank {LoraConfig.from_pretrained(str(folder)).r}{cut}"


def _save_merged(model: Any, tokenizer: Any, sources: Sources, folder: Path) -> None:
    # Transformers loads generation settings that it refuses to save, such as a temperature without sampling.
    settings, model.generation_config = model.generation_config, GenerationConfig()
    model.save_pretrained(folder)
    settings.to_json_file(folder / GENERATION_CONFIG_NAME)
    tokenizer.save_pretrained(folder)
    for name in _PROCESSOR_FILES if model.config.get_text_config() is not model.config else ():
        where = {"revision": sources.base_revision, "_raise_exceptions_for_missing_entries": False}
        if file := cached_file(model.name_or_path, name, **where):
            shutil.copyfile(file, folder / name)
