import concurrent.futures
import gc
import pathlib
import random
import shutil
import threading

import mock_hub
import pytest
import torch
from loras import edit_config, edit_weights, logits, save_lora, save_varied, stock, stock_mix
from paths import generate, logits_of, ran
from safetensors.torch import load_file, save_file
from tiny import base_model, batch, distance, fingerprint
from transformers import StoppingCriteria, TextIteratorStreamer

from peft_adafuse import ExpertPool, quantize_experts
from peft_adafuse.engine import graphs
from peft_adafuse.experts.importing.sources import LoraContents
from peft_adafuse.pool import catalogue
from peft_adafuse.tuner.state import find_state


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return save_varied(tmp_path_factory.mktemp("loras"))


def tensor_bytes():
    gc.collect()
    tensors = [t for t in gc.get_objects() if type(t) in (torch.Tensor, torch.nn.Parameter) and not t.is_meta]
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


def test_each_lora_equals_itself_under_stock_peft_whatever_was_in_its_slot(sources, graph_device, monkeypatch):
    pool, inputs = ExpertPool(base_model(device=graph_device), sources, max_resident=1), batch(device=graph_device)
    capture, captures = graphs.capture, []
    monkeypatch.setattr(graphs, "capture", lambda *args: captures.append(1) or capture(*args))
    for name in [*sources, *reversed(sources)]:
        ours, theirs = generate(pool, inputs, experts=name), generate(stock(sources[name]).to(graph_device), inputs)
        assert torch.equal(ours.sequences, theirs.sequences) and distance(logits_of(ours), logits_of(theirs)) < 1e-4
        assert ran(pool)[2]
    assert len(captures) == 1  # a prompt is captured only on the kernels
    assert pool.stats == {"hits": 1, "loads": 7, "evictions": 6}


@pytest.mark.slow
def test_a_swap_reaches_the_kernels_without_a_new_capture(sources, device):
    pool = ExpertPool(base_model(dtype=torch.bfloat16, device=device), sources, max_resident=2, max_rank=16)
    inputs = batch(device=device)
    for names in (["upper", "bash (v2.1)"], ["sql", "数学"], ["upper", "bash (v2.1)"]):
        output = generate(pool, inputs, new=2, experts=names)
        assert ran(pool) == ("gather", True, True, True)
        for row, name in enumerate(names):
            expected = logits(stock(sources[name]), {"input_ids": output.sequences[row, None, :-1].cpu()})[0, -1]
            assert distance(output.logits[1][row], expected) < 0.05


@pytest.mark.parametrize("strategy", ["auto", "merge", "merge_inplace", "off"])
def test_mixes_and_the_base(sources, strategy):
    pool, mix = ExpertPool(base_model(), sources, max_resident=2), {"数学": 0.5, "sql": -0.25}
    for experts, reference in ((mix, stock_mix(sources, mix)), ({}, base_model()), ("upper", stock(sources["upper"]))):
        ours = generate(pool, batch(rows=1), experts=experts, adafuse_strategy=strategy)
        assert distance(logits_of(ours), logits_of(generate(reference, batch(rows=1)))) < 1e-4
        assert distance(logits(pool, experts=experts), logits(reference)) < 1e-5


@pytest.mark.slow
def test_500_loras_in_32_slots_with_flat_memory(tmp_path):
    template = save_lora(tmp_path / "template", target_modules=["q_proj", "down_proj"])
    reference, shapes = stock(template), load_file(tmp_path / "template/adapter_model.safetensors")
    folders = {str(index): tmp_path / str(index) for index in range(500)}
    for folder in folders.values():
        folder.mkdir()
        shutil.copy(tmp_path / "template/adapter_config.json", folder)
        save_file({k: 0.1 * torch.randn_like(t) for k, t in shapes.items()}, folder / "adapter_model.safetensors")
    pool, draw, inputs = ExpertPool(base_model(), folders, max_resident=32), random.Random(0), batch(rows=1)
    names = [*folders, *draw.choices([*folders], [1 / rank for rank in range(1, 501)], k=700)]
    draw.shuffle(names)
    memory = []
    for start in range(0, len(names), 8):
        rows = names[start : start + 8]
        output = generate(pool, {k: v.expand(8, -1) for k, v in inputs.items()}, new=2, experts=rows)
        for row, name in enumerate(rows):
            saved = load_file(folders[name] / "adapter_model.safetensors")
            reference.load_state_dict(
                {k.replace(".weight", ".default.weight"): t for k, t in saved.items()}, strict=False
            )
            expected = logits(reference, {"input_ids": output.sequences[row, None, :-1]})[0, -2:]
            assert distance(logits_of(output)[row], expected) < 1e-4
        if start in (400, 1192):
            memory.append(tensor_bytes())
    assert 0 <= memory[1] - memory[0] < 1000  # the engine's lists of pages to copy, for rows with the same LoRA
    assert pool.stats["loads"] - pool.stats["evictions"] == 32 and pool.stats["hits"] > 150
    assert len(set(pool.versions.values())) == 500


def test_the_least_recently_used_goes_and_comes_back_from_the_host_cache(sources, monkeypatch):
    pool = ExpertPool(base_model(), sources, max_resident=2)
    for name in ("sql", "upper", "sql", "数学", "sql"):
        logits(pool, experts=name)
    assert pool.stats == {"hits": 2, "loads": 3, "evictions": 1}
    monkeypatch.delattr(catalogue.Catalogue, "_load")
    assert distance(logits(pool, experts="upper"), logits(stock(sources["upper"]))) < 1e-5


class Pause(StoppingCriteria):
    def __init__(self):
        self.reached, self.resume = threading.Event(), threading.Event()

    def __call__(self, input_ids, scores, **kwargs):
        self.reached.set()
        assert self.resume.wait(60)
        return torch.zeros(len(input_ids), dtype=torch.bool)


def test_a_lora_in_use_is_neither_evicted_nor_replaced(sources):
    pool, pause = ExpertPool(base_model(), sources, max_resident=1), Pause()
    with concurrent.futures.ThreadPoolExecutor() as threads:
        first = threads.submit(generate, pool, batch(), experts="sql", stopping_criteria=[pause])
        assert pause.reached.wait(60)
        old = pool.versions["sql"]
        pool.register("sql", sources["upper"])
        second = threads.submit(generate, pool, batch(), experts="sql")
        assert not concurrent.futures.wait([second], 1).done
        pause.resume.set()
    for future, name in ((first, "sql"), (second, "upper")):
        assert distance(logits_of(future.result()), logits_of(generate(stock(sources[name]), batch()))) < 1e-4
    assert old.startswith("sha256:") and pool.versions["sql"] not in (old, None)


def test_threads_that_compete_for_slots(sources):
    pool, names, draw = ExpertPool(base_model(), sources, max_resident=2), list(sources), random.Random(0)
    expected = {name: logits_of(generate(stock(sources[name]), batch(), new=3)) for name in names}
    calls = [draw.choices(names, k=2) for _ in range(40)]
    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        outputs = threads.map(lambda rows: logits_of(generate(pool, batch(), new=3, experts=rows)), calls)
    for rows, output in zip(calls, outputs, strict=True):
        assert distance(output, torch.stack([expected[name][row] for row, name in enumerate(rows)])) < 1e-4
    assert pool.stats["hits"] + pool.stats["loads"] == sum(len(set(rows)) for rows in calls)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (shutil.rmtree, "isn't a folder"),
        (lambda folder: (folder / "adapter_model.safetensors").write_bytes(b"version https"), "truncated"),
        (lambda folder: edit_config(folder, use_dora=True), "DoRA"),
        (lambda folder: save_lora(folder, r=9, target_modules=["q_proj"]), "rank 9.*`max_rank` is 8"),
        (lambda folder: save_lora(folder), "down_proj.*pool's `target_modules`"),
        (lambda folder: edit_weights(folder, lambda saved: {k: t * 1e3 for k, t in saved.items()}), "diverge"),
        (
            lambda folder: edit_weights(
                folder, lambda saved: {k: t * (1e7 if "lora_A" in k else 1e-7) for k, t in saved.items()}
            ),
            "overflow the pool's",
        ),
    ],
)
def test_a_broken_lora_fails_alone_and_evicts_nothing(tmp_path, sources, spoil, message):
    save_lora(broken := tmp_path / "broken", target_modules=["q_proj"])
    spoil(broken)
    options = {"max_rank": 8, "target_modules": ["q_proj", "v_proj"], "dtype": torch.float16}
    pool = ExpertPool(base_model(), {"good": sources["bash (v2.1)"], "bad": broken}, max_resident=1, **options)
    before, streamer = logits(pool, experts="good"), TextIteratorStreamer(None, timeout=5)
    with pytest.raises(ValueError, match=f"'bad'.*{message}"):
        pool.generate(**batch(rows=1), experts="bad", streamer=streamer)
    assert not "".join(streamer) and pool.versions["bad"] is None
    assert torch.equal(logits(pool, experts="good"), before) and pool.stats == {"hits": 1, "loads": 1, "evictions": 0}


def test_a_folder_that_changes_is_served_only_once_it_is_registered_again(tmp_path, sources, monkeypatch):
    monkeypatch.setattr(catalogue, "MAX_CACHED_BYTES", 0)
    pool = ExpertPool(base_model(), {"a": save_lora(tmp_path), **sources}, max_resident=1)
    logits(pool, experts="a"), logits(pool, experts="sql")
    save_lora(tmp_path, seed=1)
    with pytest.raises(ValueError, match="changed since"):
        logits(pool, experts="a")
    pool.register("a", tmp_path)
    assert distance(logits(pool, experts="a"), logits(stock(tmp_path))) < 1e-5


@pytest.mark.parametrize("swap", [shutil.copyfile, shutil.move], ids=["in place", "renamed"])
def test_a_file_swapped_during_a_read_is_not_served_under_the_old_version(tmp_path, monkeypatch, swap):
    old, new, live = save_lora(tmp_path / "old"), save_lora(tmp_path / "new", seed=1), tmp_path / "live"
    shutil.copytree(old, live)
    pool = ExpertPool(base_model(), {"old": old, "live": live}, max_resident=1)
    expected, parse = logits(pool, experts="old"), LoraContents.parse_weights

    def swap_then_parse(contents):
        swap(f"{new}/adapter_model.safetensors", live / "adapter_model.safetensors")
        return parse(contents)

    monkeypatch.setattr(LoraContents, "parse_weights", swap_then_parse)
    assert torch.equal(logits(pool, experts="live"), expected)
    assert pool.versions["live"] == pool.versions["old"]


def test_a_removed_lora_serves_the_requests_that_chose_it(sources):
    pool = ExpertPool(base_model(), sources, max_resident=1)
    state = find_state(pool)
    selection = state.select("sql")
    pool._catalogue.remove("sql")
    with state.lease(selection) as choice:
        assert distance(logits(pool, experts=choice), logits(stock(sources["sql"]))) < 1e-5
    with pytest.raises(ValueError, match="Unknown expert 'sql'"):
        logits(pool, experts="sql")
    assert "sql" not in pool.versions
    assert distance(logits(pool, experts="upper"), logits(stock(sources["upper"]))) < 1e-5


def test_a_request_does_not_go_through_the_catalogue(sources):
    pool = ExpertPool(base_model(), sources, max_resident=1)
    unlistable = type("Unlistable", (dict,), dict.fromkeys(["__iter__", "keys", "values", "items"]))
    for name in ("_numbers", "_entries"):
        setattr(pool._catalogue, name, unlistable(getattr(pool._catalogue, name)))
    assert distance(logits(pool, experts="sql"), logits(stock(sources["sql"]))) < 1e-5


def served_from_hub(commit):
    pool = ExpertPool(base_model(), {"newest": "org/lora", "fixed": f"org/lora@{commit}"}, max_resident=1)
    return {name: logits(pool, experts=name).tolist() for name in pool.versions}, pool.versions


@pytest.mark.slow
def test_versions_are_the_hubs_commits(sources, tmp_path):
    with mock_hub.serve(tmp_path) as hub:
        old, new = (
            hub.commit("org/lora", "main", {file.name: file.read_bytes() for file in pathlib.Path(folder).iterdir()})
            for folder in (sources["sql"], sources["upper"])
        )
        outputs, versions = hub.run(served_from_hub, old)
    assert versions == {"newest": new, "fixed": old}
    for name, source in (("newest", "upper"), ("fixed", "sql")):
        assert distance(torch.tensor(outputs[name]), logits(stock(sources[source]))) < 1e-5


def test_calls_that_a_pool_refuses(sources):
    pool = ExpertPool(base := base_model(), sources, max_resident=1)
    for call, message in (
        (lambda: pool.generate(**batch()), "no router"),
        (lambda: pool.generate(**batch(), experts=["sql", None]), "no router"),
        (lambda: pool.generate(**batch(), experts="sqll"), "'sqll'"),
        (lambda: pool.generate(**batch(), experts=["sql", "upper"]), "2 LoRAs at once"),
        (lambda: base(**batch()), "Call the pool"),
        (lambda: quantize_experts(pool, 8), "belongs to an `ExpertPool`"),
        (lambda: ExpertPool(base, sources, max_resident=1), "already has"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(RuntimeError, match="moved or cast"):
        logits(pool.double(), experts="sql")


@pytest.mark.parametrize(
    "options", [{"max_resident": 0}, {"max_rank": 5000}, {"dtype": torch.int8}, {"target_modules": ["nothing"]}]
)
@pytest.mark.slow
def test_bad_settings_leave_the_base_as_it_was(sources, options):
    before = fingerprint(base := base_model())
    with pytest.raises(ValueError, match=next(iter(options))):
        ExpertPool(base, sources, **{"max_resident": 2, **options})
    assert fingerprint(base) == before
