"""`RoutingRecord.show` and `.plot`."""

import io
import re
import sys
import types

import pytest
import rich.console
import torch
from rich.text import Text
from tiny import adapt, base_model, batch, word_tokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from peft_adafuse import record_routing


def byte_tokenizer():
    """One token for each byte, so that any text can be spelled, and a character can span tokens."""
    core = Tokenizer(models.BPE({byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core)


def record_of(text, name="sql"):
    model = adapt(base_model(vocab_size=256), expert_names=[name, "b", "c", "d"])
    with record_routing(model) as record:
        model(input_ids=byte_tokenizer()(text, return_tensors="pt").input_ids, experts=name)
    return record


@pytest.fixture(autouse=True)
def plain_output(monkeypatch):
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def terminal(plain_output, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLORTERM": "truecolor"}.items():
        monkeypatch.setenv(name, value)


def test_each_token_has_the_colour_of_its_heaviest_expert(terminal, capsys):
    model, ids = adapt(base_model()), batch(1, 12)["input_ids"]
    with record_routing(model) as record:
        model(input_ids=ids)
    record.show(word_tokenizer())
    legend, line = (Text.from_ansi(line) for line in capsys.readouterr().out.splitlines())
    expert_of = {span.style: int(legend.plain[span.start]) for span in legend.spans}
    shown = [(word, expert_of[span.style]) for span in line.spans for word in line.plain[span.start : span.end].split()]
    assert shown == [(f"w{token}", expert) for token, expert in zip(ids[0], record.ids[0, :, 0].tolist(), strict=True)]
    assert len(expert_of) > 1


def test_without_colours_experts_are_named_and_padding_is_left_out(capsys):
    model = adapt(base_model())
    ids = torch.tensor([[5, 6, 7], [0, 8, 9]])
    with record_routing(model) as record:
        model(input_ids=ids, attention_mask=ids != 0, experts=[{"0": 0.5, "2": -1}, {}])
    record.show(word_tokenizer())
    assert capsys.readouterr().out == "Experts:  no expert (40%)  2 (60%)\nw5 w6 w7[2]\nw8 w9[no expert]\n"


def test_characters_that_span_tokens_stay_whole(capsys):
    record_of("né 漢 🙂 [bold]x").show(byte_tokenizer())
    assert capsys.readouterr().out.splitlines()[1] == "né 漢 🙂 [bold]x[sql]"


def test_control_characters_are_spelled_out(terminal, capsys):
    record_of("a\x1b[2J\r\x07\x9b\u202e\n", name="\x1b]0;").show(byte_tokenizer())
    uncoloured = re.sub(r"\x1b\[[0-9;]*m", "", capsys.readouterr().out)
    assert uncoloured.split("\n") == [r"Experts:  \x1b]0; (100%)", r"a\x1b[2J\r\x07\x9b\u202e\n", ""]


def test_a_notebook_gets_escaped_html(monkeypatch):
    shown = []
    monkeypatch.setattr(rich.console, "_is_jupyter", lambda: True)
    monkeypatch.setitem(sys.modules, "IPython", types.ModuleType("IPython"))
    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(display=shown.append))
    record_of("<b>x</b> & y", name="<i>").show(byte_tokenizer())
    html = shown[0]._repr_mimebundle_(None, None)["text/html"]
    assert re.search(r"<span style=\"[^\"]*background-color[^>]*>&lt;b&gt;x&lt;/b&gt; &amp; y</span>", html)
    assert "&lt;i&gt;" in html
    assert "<i>" not in html


def test_plot_shows_each_task_s_share_of_the_weight():
    pytest.importorskip("matplotlib").use("agg")
    model = adapt(base_model(), expert_names=["a", "$\\frac$", "c", "d"])
    with record_routing(model) as record:
        model(**batch(3, 4, padded=True), experts=["a", {"c": 1, "d": -3}, "c"])
    figure = record.plot(["first", "second", "first"])
    figure.savefig(io.BytesIO())
    axes = figure.axes[0]
    expected = torch.tensor([[4 / 6, 0, 2 / 6, 0], [0, 0, 0.25, 0.75]])
    torch.testing.assert_close(torch.tensor(axes.images[0].get_array().data), expected)
    assert [label.get_text() for label in axes.get_yticklabels()] == ["first", "second"]
    assert record.plot().axes[0].images[0].get_array().shape == (3, 4)
    with pytest.raises(ValueError, match="3 rows"):
        record.plot(["only one"])


def test_an_empty_record_says_so():
    with record_routing(adapt(base_model())) as record, pytest.raises(ValueError, match="empty"):
        record.show(word_tokenizer())
