"""The bodies of vLLM's `/tokenize` and `/detokenize`, and their answers."""

import functools
from typing import Any

from pydantic import Field, StrictBool

from ..errors import bad_field
from ..vocabulary import Vocabulary
from .bodies import Body, Token
from .chat import ChatTemplate
from .chat_body import MAX_MESSAGES, ChatBody, MessageBody


class TokenizeBody(ChatBody):
    """A `prompt`, or else a chat. It may have all of a chat's fields, since several of them change the prompt."""

    prompt: str | None = None
    messages: list[MessageBody] = Field(default_factory=list, max_length=MAX_MESSAGES)
    add_special_tokens: StrictBool | None = None
    return_token_strs: StrictBool | None = None

    def answer(self, vocabulary: Vocabulary, template: ChatTemplate, context: int) -> dict[str, Any]:
        """A chat template writes its own special tokens, so by default only a `prompt` gets the tokenizer's."""
        encode = functools.partial(vocabulary.tokenizer, verbose=False)
        if self.prompt is not None:
            tokens = encode(self.prompt, add_special_tokens=self.add_special_tokens is not False)["input_ids"]
        else:
            chat = template.render(self)
            tokens = encode(chat.text)["input_ids"] if self.add_special_tokens else chat.tokens
        names = vocabulary.tokenizer.convert_ids_to_tokens(tokens) if self.return_token_strs else None
        return {"count": len(tokens), "max_model_len": context, "tokens": tokens, "token_strs": names}

    def _check(self) -> None:
        if (self.prompt is None) != bool(self.messages):
            raise bad_field("prompt", "Send either it or `messages`.")
        if self.messages:
            super()._check()


class DetokenizeBody(Body):
    """Every model of a server has the same vocabulary."""

    model: str | None = None
    tokens: list[Token]

    def answer(self, vocabulary: Vocabulary, size: int) -> dict[str, Any]:
        """`size` is the model's vocabulary, which may be larger or smaller than the tokenizer's."""
        if max(self.tokens, default=0) >= (size := max(size, len(vocabulary.tokenizer))):
            raise bad_field("tokens", f"It takes tokens from 0 to {size - 1}.")
        return {"prompt": vocabulary.decode(self.tokens)}
