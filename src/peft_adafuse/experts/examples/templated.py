"""Recognises text that has already been through the model's chat template, and finds its last answer.

Such text is kept as it is. Only its two ends are mended, since people strip or add a BOS, an EOS and white space there.
"""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...chats.probes import probe_message, shared_start

_SLOT = "7f3a9c51e0"
_COMMON_OPENINGS = re.compile(
    r"\s*(<s>|<bos>|<\|begin_of_text\|>)?\s*(<\|(im_start|start_header_id|user|system)\|>|\[INST\]|<start_of_turn>)"
)


def looks_templated(text: str) -> bool:
    """Whether it opens as the chats of some well-known model do."""
    return _COMMON_OPENINGS.match(text) is not None


class TemplatedText(NamedTuple):
    """A chat in its template.

    Attributes:
        whole: As the template writes it.
        asking: The prompt to which the last answer replies.
        prompt: Without the template's own text, as `Example` has it; and so is `answer`.
    """

    whole: str
    asking: str
    prompt: str
    answer: str | None


@dataclass(frozen=True)
class Markers:
    """The text that a chat template writes around messages.

    Attributes:
        bos: The tokenizer's, whether or not the template writes it.
        head: Ahead of a first message by the user, with any default system prompt.
        system_head: Ahead of a system message; empty if the template takes none.
        user: Opens a later message by the user.
        user_end: Closes it.
        assistant: Opens an answer. Where nothing does, as in Mistral's chats, this is `user_end`.
        resumed: Closes a tool's result, if the answer follows it without `assistant`.
        cue: Follows `assistant` in a prompt, such as `<think>`.
        lead: Follows `assistant` in a last answer, such as empty reasoning.
        end: Closes a last answer.
        between: All that may stand between two messages.
        ends: The special tokens of `end`, and the EOS.
        special: The special tokens that the template writes.
    """

    bos: str
    head: str
    system_head: str
    user: str
    user_end: str
    assistant: str
    resumed: str
    cue: str
    lead: str
    end: str
    between: tuple[str, ...]
    ends: tuple[str, ...]
    special: tuple[str, ...]

    @classmethod
    def of(cls, tokenizer: Any, template: str) -> "Markers | None":
        """From a few chats with known messages. `None` if the template marks no answers."""

        def around(*roles: str, asks: bool = False) -> list[str]:
            messages = [probe_message(role, _SLOT) for role in roles]
            try:
                text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=asks)
            except Exception:  # a chat template may raise anything, and many refuse a system message
                return []
            return pieces if len(pieces := text.split(_SLOT)) == len(roles) + ("call" not in roles) else []

        asked, unasked, answered = around("user", asks=True), around("user"), around("user", "assistant")
        if not (asked and unasked and answered):
            return None
        longer, system = around("user", "assistant", "user", "assistant"), around("system", "user", asks=True)
        shared = shared_start(asked[1], answered[1])
        user_end = shared_start(unasked[1], shared)
        assistant = shared[len(user_end) :] if shared[len(user_end) :].strip() else shared
        if not assistant.strip():
            return None
        end, used = answered[2], around("user", "call", "tool", "assistant")
        written = "".join([template, *answered, tokenizer.bos_token or ""])
        added = tokenizer.added_tokens_decoder.values()
        special = tuple(token.content for token in added if token.special and token.content in written)
        after_tool = used[2] if used and assistant not in used[2] else ""
        closed = shared_start(end, longer[2]) if longer else ""
        return cls(
            bos=tokenizer.bos_token or "",
            head=asked[0],
            system_head=system[0] if system else "",
            user=longer[2][len(closed) :] if longer else "",
            user_end=user_end,
            assistant=assistant,
            resumed=max((token for token in special if token in after_tool), key=after_tool.rfind, default=""),
            cue=asked[1][len(shared) :],
            lead=answered[1][len(shared) :],
            end=end,
            between=(answered[1], *longer[1:-1], *system[1:-1]),
            ends=tuple(filter(None, [end.strip(), *(token for token in special if token in end), tokenizer.eos_token])),
            special=special,
        )

    def read(self, prompt: str, answer: str | None) -> TemplatedText | None:
        """`None` unless the prompt is in this template."""
        if not self._wrote(prompt):
            return None
        text = self._with_head(prompt)
        if answer is None:
            text = self._without_cue(text)
        elif self._is_answering(text):  # the prompt holds the answer's first words
            text += answer
        else:
            text = self._asking(text).removesuffix(self.cue) + self._continuing(answer)
        opening = max(filter(None, (self.assistant, self.resumed)), key=text.rfind)
        before, opened, last = text.rpartition(opening)
        said = last.removesuffix(closing := self._closing(last))
        if not opened or not last.strip() or self._goes_on(said):
            asking = self._asking(text)
            return TemplatedText(asking, asking, self._bare(asking.removesuffix(self.cue)), None)
        if closing:
            last = said + self.end.lstrip()
        elif not said.rstrip().endswith(self.special):  # a call may end on a token of its own
            last = said + self.end
        bare = last.removeprefix(self.lead).removesuffix(self.end)
        return TemplatedText(before + opened + last, before + opened + self.cue, self._bare(before) + "\n", bare)

    def _wrote(self, text: str) -> bool:
        """A text that only mentions the markers has none at its ends."""
        heads = map(self._after_bos, (self.head, self.system_head, self.user))
        if self._after_bos(text).startswith(tuple(filter(None, heads))):
            return True
        text, opening = text.strip(), self.assistant.strip()
        return opening in text and (text.startswith(self.special) or text.endswith((*self.ends, opening)))

    def _goes_on(self, said: str) -> bool:
        """Whether another message follows the answer with which `said` starts."""
        return any(marker.strip() and marker.strip() in said for marker in (self.user, self.end))

    def _is_answering(self, text: str) -> bool:
        _, opened, said = text.rpartition(self.assistant)
        has_words = said.strip() not in ("", self.cue.strip(), self.lead.strip())
        return bool(opened) and has_words and not self._goes_on(said) and not any(one in said for one in self.special)

    def _with_head(self, text: str) -> str:
        """With the BOS and the default system prompt, if the template writes them."""
        text, head, user = self._after_bos(text), self._after_bos(self.head), self.user.lstrip()
        if user and text.startswith(user) and head.endswith(user) and not text.startswith(head):
            return self.head + text.removeprefix(user)
        return self.head.removesuffix(head) + text

    def _continuing(self, answer: str) -> str:
        """What follows `assistant`, for an answer that came in a column of its own."""
        answer = answer.strip()
        if self.lead.strip() and answer.startswith(self.lead.strip()):
            return self.lead + answer.removeprefix(self.lead.strip()).lstrip()
        if "</think>" in answer:
            return answer if answer.startswith("<think>") else self.cue + answer
        return self.lead + answer

    def _after_bos(self, text: str) -> str:
        text = text.lstrip()
        while self.bos and text.startswith(self.bos) and not self.user.lstrip().startswith(self.bos):
            text = text.removeprefix(self.bos).lstrip()
        return text

    def _without_cue(self, text: str) -> str:
        """Without an answer that was opened and left empty."""
        before, opened, last = text.rpartition(self.assistant.rstrip())
        is_empty = opened and last.strip() in ("", self.cue.strip(), self.lead.strip())
        return before if is_empty else text

    def _asking(self, text: str) -> str:
        """Ending as a prompt does."""
        if self.resumed and text.rstrip().endswith(self.resumed):
            return text.rstrip()
        text = self._without_cue(text)
        if self.assistant != self.user_end:
            closing = self.user_end.strip()
            rest = text.removesuffix(self._closing(text))
            if closing and (rest != text or text.rstrip().endswith(closing)):
                text = (rest if rest != text else text.rstrip()).removesuffix(closing) + self.user_end.lstrip()
        return text + self.assistant + self.cue

    def _closing(self, text: str) -> str:
        """The end tokens at the end of `text`, with the white space after them."""
        rest = text
        while found := next((token for token in self.ends if rest.rstrip().endswith(token)), None):
            rest = rest.rstrip().removesuffix(found)
        return text[len(rest) :]

    def _bare(self, asking: str) -> str:
        """The messages' texts, one on each line."""
        text = asking.removesuffix(self.assistant).removesuffix(self.user_end)
        text = text.removeprefix(self.head if text.startswith(self.head) else self.system_head)
        for marker in sorted(filter(str.strip, self.between), key=len, reverse=True):
            text = text.replace(marker, "\n")
        return text
