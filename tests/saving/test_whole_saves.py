"""A folder shows one whole save: after a stop at any file operation, beside other writers, and on a full disk."""

import builtins
import errno
import io
import itertools
import os
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
import torch
from huggingface_hub.utils import DEFAULT_IGNORE_PATTERNS, filter_repo_objects
from peft import AutoPeftModelForCausalLM, PeftModel
from tiny import adapt, base_model, batch, word_tokenizer
from transformers import AutoModelForCausalLM

from peft_adafuse import AdaFuseConfig, export_lora
from peft_adafuse.cli.main import main
from peft_adafuse.routing.summary import Summary
from peft_adafuse.routing.turn_fit import Marks, TurnFit
from peft_adafuse.saving.locking import finish_stopped_save, locked
from peft_adafuse.saving.save import staging
from peft_adafuse.tuner.state import find_state

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs links, fork and a limit on a file's size")
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
CHANGES = [(os, name) for name in ("mkdir", "rmdir", "rename", "replace", "link", "symlink", "unlink", "fsync", "open")]
READS = [(builtins, "open"), (io, "open"), (os, "stat")]
MINE = {"notes.txt": b"mine", "checkpoint-5/optimizer.pt": b"state"}
OLD = {CONFIG: b"old", WEIGHTS: b"old weights", "turn_router.safetensors": b"old turns", f"sql/{CONFIG}": b"old sql"}
NEW = {CONFIG: b"new", "adapter_model.bin": b"new weights", f"sql/{CONFIG}": b"new sql", f"sql/{WEIGHTS}": b"sql"}


@contextmanager
def before_each(operations, action):
    """Call `action(first argument)` ahead of each of these, except those that it makes itself."""
    busy = threading.Lock()

    def watched(operation):
        def run(*args, **options):
            if busy.acquire(blocking=False):
                try:
                    action(args[0] if args else None)
                finally:
                    busy.release()
            return operation(*args, **options)

        return run

    with pytest.MonkeyPatch.context() as patch:
        for module, name in operations:
            patch.setattr(module, name, watched(getattr(module, name)))
        yield


def uploaded(folder):
    """What `upload_folder` would send, which is also what any program reads there."""
    names = [str(file.relative_to(folder)) for file in folder.glob("**/*") if file.is_file()]
    kept = filter_repo_objects(names, ignore_patterns=DEFAULT_IGNORE_PATTERNS)
    return {name: (folder / name).read_bytes() for name in kept}


def is_plain(folder):
    return not (folder / ".cache").exists() and not any(path.is_symlink() for path in folder.rglob("*"))


def write(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents)
    return folder


def save(folder, files):
    with staging(folder) as staged:
        write(staged, files)


def after_each_kill(folder, action):
    """Copies of `folder` as a kill would leave it, ahead of each file operation of `action` and after the last."""
    copies = []

    def copy(_=None):
        copies.append(shutil.copytree(folder, f"{folder}-{len(copies)}", symlinks=True))

    with before_each(CHANGES, copy):
        action()
    copy()
    return [*map(Path, copies)]


def fitted(base, seed):
    """All seeds give the same shapes, so a mix of two would load."""
    model = adapt(AutoModelForCausalLM.from_pretrained(base), seed, lora_alpha=seed, expert_names=names(seed))
    state, rows, means = find_state(model), torch.zeros(1, 2), torch.zeros(5, 3, 2)
    fit = TurnFit(
        *(tuple(names(seed)), False, None, rows, Marks(), torch.zeros(9, dtype=torch.uint8), means, torch.ones(5, 3)),
        *(torch.ones(5), torch.zeros(5, dtype=torch.bool), rows, rows, rows, torch.eye(2), seed, 1.0),
    )
    state.config("default")._record(_turn_fit=fit)
    mean = torch.full((64,), float(seed))
    state.router("default").summaries = [Summary(mean, torch.ones(1, 64), torch.ones(64))] * 4
    return model


def names(seed):
    return [f"{letter}{seed}" for letter in "abcd"]


def facts(model):
    """Something from each of the four files."""
    state = find_state(model)
    adapter = state.active_adapter()
    routers = state.turn_fit(adapter).texts, state.router(adapter).summaries[0].mean[0].item()
    return state.config(adapter).expert_names, model(**batch(1, 2)).logits.tolist(), routers


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    base_model().save_pretrained(folder := tmp_path_factory.mktemp("base"))
    word_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def saves(base, tmp_path_factory):
    """The files and the facts of two saves."""
    found = []
    for seed in (3, 9):
        (model := fitted(base, seed)).save_pretrained(folder := tmp_path_factory.mktemp("save"))
        found.append((uploaded(folder), facts(model)))
    return found


def by_transformers(folder):
    (model := base_model()).load_adapter(folder)
    return model


def over_a_live_one(folder):
    (model := adapt(base_model())).load_adapter(folder, "default")
    return model


LOADERS = {
    "PeftModel": lambda folder: PeftModel.from_pretrained(base_model(), folder),
    "subfolder": lambda folder: PeftModel.from_pretrained(base_model(), Path(folder).parent, subfolder="mix"),
    "load_adapter": over_a_live_one,
    "transformers": by_transformers,
    "AutoPeftModel": AutoPeftModelForCausalLM.from_pretrained,
    "AutoModel": AutoModelForCausalLM.from_pretrained,
}


@pytest.mark.slow(oldest=True)
def test_a_killed_save_opens_as_the_old_adapter_or_the_new(base, saves, tmp_path):
    folder, model = write(tmp_path / "mix", saves[0][0] | MINE), fitted(base, 9)
    copies = after_each_kill(folder, lambda: model.save_pretrained(folder))
    versions = [saves[0][0] | MINE, uploaded(folder)]
    order = [versions.index(uploaded(copy)) for copy in copies]
    assert order == sorted(order) and MINE.items() <= versions[1].items() and is_plain(folder)
    for version, copy in enumerate(copies[order.index(1) - 1 :][:2]):  # just before the switch, and just after
        before = sorted(copy.rglob("*"))
        for way in LOADERS.keys() - {"subfolder"}:
            assert facts(LOADERS[way](str(copy))) == saves[version][1], way
        assert sorted(copy.rglob("*")) == before  # so the folder may be read-only
    for version, copy in zip(order, copies, strict=True):
        assert uploaded(Path(shutil.copytree(copy, f"{copy}-with-links-followed"))) == versions[version]


def test_a_killed_export_leaves_the_old_lora_or_the_new(tmp_path):
    model, folder = adapt(base_model()), tmp_path / "lora"
    export_lora(model, "0", folder)
    old = uploaded(folder)
    copies = after_each_kill(folder, lambda: export_lora(model, {"1": 1, "2": 1}, folder))
    assert {[old, uploaded(folder)].index(uploaded(copy)) for copy in copies} == {0, 1}


@pytest.mark.slow
def test_the_next_writer_clears_up_after_a_kill_and_may_be_killed_too(tmp_path):
    folder = write(tmp_path / "mix", OLD | MINE)
    linked = []
    for copy in after_each_kill(folder, lambda: save(folder, NEW)):
        assert (before := uploaded(copy)) in (OLD | MINE, NEW | MINE)
        if (copy / CONFIG).is_symlink():
            linked.append(Path(shutil.copytree(copy, f"{copy}-linked", symlinks=True)))
        save(copy, {"more.txt": b""})
        assert uploaded(copy) == before | {"more.txt": b""} and is_plain(copy)
    for copy in (linked[0], linked[-1]):
        before = uploaded(copy)
        for again in after_each_kill(copy, lambda copy=copy: save(copy, {"notes.txt": b"mine"})):
            assert uploaded(again) == before


@pytest.mark.slow
@pytest.mark.parametrize("stop", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space")], ids=["ctrl-c", "full"])
def test_an_exception_at_any_file_operation_leaves_one_save(stop, tmp_path, monkeypatch):
    seen = set()
    monkeypatch.setattr(os, "fsync", lambda file: None)  # it would take most of the time
    for number in itertools.count():
        folder, counter = write(tmp_path / str(number), OLD | MINE), itertools.count()

        def interrupt(_, number=number, counter=counter):
            if next(counter) == number:
                raise stop

        try:
            with before_each(CHANGES, interrupt):
                save(folder, NEW)
            assert uploaded(folder) == NEW | MINE
        except type(stop):
            seen.add([OLD | MINE, NEW | MINE].index(uploaded(folder)))
        save(folder, NEW)
        assert uploaded(folder) == NEW | MINE and is_plain(folder)
        if next(counter) <= number:
            break
    assert seen == {0, 1}


@pytest.mark.parametrize("old", [OLD, {}], ids=["without-links", "first-save"])
def test_files_that_move_in_one_by_one_are_completed_by_a_reader(old, tmp_path):
    def refuse(*args):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    def save_without_links():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "symlink", refuse)
            save(folder, NEW)

    folder = write(tmp_path / "mix", old | MINE)
    with pytest.warns(UserWarning, match="can't hold symbolic links") if old else nullcontext():
        copies = after_each_kill(folder, save_without_links)
    for copy in copies:
        for place in (copy / "sql", copy):
            finish_stopped_save(place)
        assert uploaded(copy) in (old | MINE, NEW | MINE)
    assert uploaded(folder) == NEW | MINE and is_plain(folder)


def test_every_loader_completes_a_first_save(saves, tmp_path):
    (folder := tmp_path / "first").mkdir()
    copies = after_each_kill(folder, lambda: save(folder, saves[0][0]))
    half = next(copy for copy in copies if (copy / WEIGHTS).exists() and not (copy / CONFIG).exists())
    for way, load in LOADERS.items():
        assert facts(load(str(shutil.copytree(half, tmp_path / way / "mix")))) == saves[0][1], way


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize("way", LOADERS)
def test_a_save_at_any_read_of_a_load_is_not_mixed_in(way, saves, tmp_path):
    seen, folder = set(), tmp_path / "mix"
    for number in itertools.count():
        save(folder, saves[0][0])
        counter = itertools.count()

        def land(path, number=number, counter=counter):
            if str(path).startswith(f"{folder}/") and ".cache" not in str(path) and next(counter) == number:
                save(folder, saves[1][0])

        with before_each(READS, land):
            model = LOADERS[way](str(folder))
        seen.add([saves[0][1], saves[1][1]].index(facts(model)))
        if next(counter) <= number:
            break
    assert seen == {0, 1}


def test_a_save_for_another_base_is_not_put_on_the_one_that_was_loading(base, saves, tmp_path):
    base_model().save_pretrained(tmp_path / "other")
    other, folder = fitted(tmp_path / "other", 9), tmp_path / "mix"

    def land(path):
        if str(path).startswith(base) and uploaded(folder) == saves[0][0]:
            other.save_pretrained(folder)

    save(folder, saves[0][0])
    with before_each(READS, land):
        assert facts(AutoPeftModelForCausalLM.from_pretrained(str(folder))) == saves[0][1]
    save(folder, saves[0][0])
    with before_each(READS, land), pytest.raises(ValueError, match=f"{CONFIG}.*now for .*other"):
        AutoModelForCausalLM.from_pretrained(str(folder))


def add_one(folder):
    with locked(folder):
        count = int((folder / CONFIG).read_bytes()) + 1
        save(folder, dict.fromkeys((CONFIG, WEIGHTS), b"%d" % count))


def in_child(action):
    if not (child := os.fork()):
        status = 1
        try:
            action()
            status = 0
        finally:
            os._exit(status)
    return child


def test_no_update_under_the_lock_is_lost(tmp_path):
    write(tmp_path, {CONFIG: b"0"})
    children = [in_child(lambda: [add_one(tmp_path) for _ in range(15)]) for _ in range(3)]
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(add_one, [tmp_path] * 30))
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * 3
    assert uploaded(tmp_path) == {CONFIG: b"75", WEIGHTS: b"75"} and is_plain(tmp_path)


def test_saves_write_side_by_side_and_land_one_after_the_other(tmp_path):
    """As the ranks of a distributed run do, they wait for each other while they write."""
    everyone = threading.Barrier(4, timeout=60)

    def save_own(number):
        with staging(tmp_path) as staged:
            write(staged, dict.fromkeys(NEW, b"%d" % number))
            everyone.wait()

    with ThreadPoolExecutor(4) as threads:
        for _ in range(5):
            list(threads.map(save_own, range(4)))
            assert uploaded(tmp_path).keys() == NEW.keys() and len(set(uploaded(tmp_path).values())) == 1
    assert is_plain(tmp_path)


def test_a_killed_holder_frees_the_lock(tmp_path):
    def die():
        with locked(tmp_path), staging(tmp_path) as staged:
            write(staged, OLD)
            os.kill(os.getpid(), signal.SIGKILL)

    assert os.waitpid(in_child(die), 0)[1] == signal.SIGKILL and uploaded(tmp_path) == {}
    save(tmp_path, NEW)
    assert uploaded(tmp_path) == NEW and is_plain(tmp_path)


def test_a_save_within_staging_joins_it(tmp_path):
    with staging(tmp_path) as staged:
        adapt(base_model()).save_pretrained(tmp_path)
        write(staged, MINE)
        assert uploaded(tmp_path) == {}
    assert uploaded(tmp_path).keys() == {CONFIG, WEIGHTS, "README.md", *MINE}


@contextmanager
def room_for(size):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def save_named(model, folder):
    model.add_adapter("sql", AdaFuseConfig())
    model.save_pretrained(folder, selected_adapters=["sql"])


def save_tokenizer(model, folder):
    with staging(folder) as staged:
        word_tokenizer().save_pretrained(staged)


@pytest.mark.parametrize(
    ("action", "size", "file"),
    [
        (PeftModel.save_pretrained, 10, "README.md"),
        (lambda model, folder: model.save_pretrained(folder, safe_serialization=False), 20_000, "adapter_model.bin"),
        (save_named, 20_000, f"sql/{WEIGHTS}"),
        (lambda model, folder: export_lora(model, "0", folder), 2000, WEIGHTS),
        (save_tokenizer, 1000, "tokenizer.json"),
    ],
)
def test_a_full_disk_names_the_file_and_leaves_nothing(action, size, file, tmp_path):
    model = adapt(base_model())
    with pytest.raises(OSError, match="File too large") as caught, room_for(size):
        action(model, tmp_path / "new" / "mix")
    assert caught.value.filename == str(tmp_path / "new" / "mix" / file) and not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "file"), [(["--all"], f"a3/{WEIGHTS}"), (["--merge", "--experts", "a3"], "model.safetensors")]
)
def test_a_full_disk_is_a_message_of_the_export_command(options, file, saves, tmp_path):
    folder = write(tmp_path / "mix", saves[0][0])
    with pytest.raises(SystemExit, match=f"too large: '{tmp_path}/out/{file}'"), room_for(10_000):
        main(["export", str(folder), *options, "-o", str(tmp_path / "out"), "--device", "cpu"])
    assert not (tmp_path / "out").exists()
