"""A tokenizer's tokens as bytes, which log-probabilities and grammars need."""

import re
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}
"""GPT-2's alphabet, in which byte-level tokenizers spell their tokens."""


class Vocabulary:
    """A fast tokenizer, with what the server looks up in it.

    Attributes:
        core: The `tokenizers.Tokenizer` inside.
        added: The added tokens by their text, special or not.
        special: The text of each special token. Answers leave these out.
    """

    def __init__(self, tokenizer: Any) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise ValueError(f"The server needs a fast tokenizer, and {type(tokenizer).__name__} isn't one.")
        self.tokenizer, self.core = tokenizer, tokenizer.backend_tokenizer
        added = self.core.get_added_tokens_decoder()
        self.added: dict[str, int] = {token.content: index for index, token in added.items()}
        self.special: dict[int, str] = {index: token.content for index, token in added.items() if token.special}
        self._spellings = {index: text.encode() for index, text in self.special.items()}

    def decode(self, tokens: list[int]) -> str:
        """With special tokens."""
        return self.core.decode(tokens, skip_special_tokens=False)

    def spell(self, token: int) -> bytes:
        """What a token adds in the middle of a text. That may be part of a character, or nothing for an unused id."""
        if token not in self._spellings:
            self._spellings[token] = self._spell(token)
        return self._spellings[token]

    def _spell(self, token: int) -> bytes:
        name = self.core.id_to_token(token) or ""
        if byte := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        text = self.decode([token, token])[len(alone := self.decode([token])) :]  # decoders drop a text's first space
        if "\ufffd" in alone and all(letter in _BYTE_OF for letter in name):
            return bytes(_BYTE_OF[letter] for letter in name)
        return text.encode()
