"""The chat templates that TRL ships, with tokenizers that have their tags, and what each one's model would write."""

import functools
import importlib.util
import re
from pathlib import Path

import pytest
from scripted import Scripted, byte_level
from transformers import PreTrainedTokenizerFast

from peft_adafuse.chats.probes import shared_start

STOP = "<|stop|>"
_TAGS = re.compile(
    r'<\|[\w"/]+\|?>|<\w+\|>|<｜(?!DSML)[^｜]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|arg_key|arg_value|s)>'
    r"|<(?:start|end)_\w+>|<escape>"
)
_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<turn|>", "<|tool_response>", "<|call|>", "<|return|>", STOP)
_TURN_ENDS += ("<|endoftext|>", "<｜end▁of▁sentence｜>", "<|end_of_text|>", "<|observation|>", "<|user|>")


def folder():
    if (found := importlib.util.find_spec("trl")) is None:
        pytest.skip("It needs TRL's chat templates.")
    return Path(found.origin).parent / "chat_templates"


@functools.cache
def published(name, has_tags=True):
    """A scripted server. With `has_tags` every tag is a special token, and without it the model spells them."""
    if not (file := folder() / f"{name}.jinja").is_file():
        pytest.skip(f"This TRL has no template {name}.")
    return with_template(file.read_text("utf-8"), has_tags)


def with_template(source, has_tags=True):
    core = byte_level()
    core.add_special_tokens(sorted({STOP, "<s>", *(_TAGS.findall(source) if has_tags else ())}))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token=STOP, chat_template=source)
    return Scripted(tokenizer=tokenizer, model_type="other")


def as_trained(server, chat, answer, tools, **variables):
    """An answer as the template itself writes it after a chat, from where the prompt ends and up to the turn's end."""
    render = functools.partial(server.tokenizer.apply_chat_template, tools=tools, tokenize=False, **variables)
    prompt, whole = render(chat, add_generation_prompt=True), render([*chat, answer])
    question = chat[-1]["content"]
    opening, text = (one.rpartition(question)[2] for one in (prompt, whole))
    shared = shared_start(opening, text)
    if shared != opening:  # the prompt opens or closes the reasoning in another way than the history does
        shared = shared[: shared.rindex("<")] if shared.rfind("<") > shared.rfind(">") else shared
        if opening.rstrip().endswith(("</think>", "<channel|>")):
            shared = re.match(r"(?s).*(?:</think>|<channel\|>)|", text)[0] or shared
        elif opening.rstrip().endswith("<think>") and "</think>" not in text:
            text = f"{shared}</think>{text[len(shared) :]}"
    text = text[len(shared) :]
    return re.split("|".join(map(re.escape, _TURN_ENDS)), text)[0] + STOP
