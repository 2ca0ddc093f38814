"""Writes the fixtures of the current format, for adapters that need it. Once that is released, never run it again."""

import shutil
from pathlib import Path

import torch
from peft import get_peft_model
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from peft_adafuse import AdaFuseConfig, choose_experts, fit_router
from peft_adafuse.config import FORMAT_VERSION

FOLDER = Path(__file__).parent / str(FORMAT_VERSION)
TOKENS = torch.tensor([[3, 9, 4, 15, 7, 7], [12, 1, 5, 8, 2, 11]])
WORDS = {"a": (4, 5, 6, 7), "b": (8, 9, 10, 11), None: (12, 13, 14, 15)}
CHATS = torch.tensor([[1, 8, 9, 3, 2, 8, 3, 1, *words, 3, 2] for words in WORDS.values()])
"""After a turn of `b`, a question for `a`, for `b` and for neither. Token 1 opens a question, and 2 an answer."""


def base():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 8, "num_attention_heads": 2}
    return AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=16, initializer_range=0.1, **sizes))


def tokenizer():
    core = Tokenizer(models.WordLevel({f"w{token}": token for token in range(16)}, "w0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for m in messages %}w{{ 1 + (m.role != 'user') }} {{ m.content }} w3 {% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template + "{{ 'w2' * add_generation_prompt }}")


def by_turn():
    model = get_peft_model(base(), AdaFuseConfig(expert_names=["a", "b"], num_experts=2, r=2, lora_alpha=4))
    for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        parameter.data += 0.1 * torch.randn_like(parameter)
    draws = {name: torch.tensor(words)[torch.randint(4, (12, 5))].tolist() for name, words in WORDS.items()}
    examples = {name: [tokenizer().decode(row) for row in rows] for name, rows in draws.items()}
    fit_router(model, examples, tokenizer=tokenizer())
    return model.eval()


if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    base().save_pretrained(FOLDER / "base")
    (model := by_turn()).save_pretrained(FOLDER / "turns")
    (FOLDER / "turns" / "README.md").unlink()
    assert choose_experts(model, input_ids=CHATS) == [{"a": 1}, {"b": 1}, {}]
    logits = torch.stack([model(TOKENS, experts=experts).logits for experts in (None, "b", "a")]).detach()
    save_file({"tokens": TOKENS, "chats": CHATS, "turns": logits}, FOLDER / "logits.safetensors")
