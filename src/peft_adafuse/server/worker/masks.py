"""Holds an answer to a grammar, with llguidance."""

import copy
import functools

import numpy
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from ..errors import Refusal
from ..link import Constraint
from ..vocabulary import Vocabulary

KEPT_GRAMMARS = 32
STACK_BYTES = 256 << 20
"""For threads that use a grammar. llguidance recurses along `$ref`s, and 8 MB overflow well within the size limit."""
_CAUSE_LENGTH = 300


class _Tokens:
    """The vocabulary as llguidance takes it. Its own reader knows only some kinds of decoder.

    It has one more token, which ends every grammar. A mask puts the request's own end tokens in its place.
    """

    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        self.tokens = [*map(vocabulary.spell, range(size)), b"<end>"]
        self.special_token_ids = [size]
        self.eos_token_id, self.bos_token_id = size, None

    def __call__(self, text: bytes) -> list[int]:
        """llguidance tokenizes only text that it forces, and our grammars leave the choice of tokens to the model."""
        return []


class Grammars:
    """Compiles grammars, and keeps the latest. Safe under threads."""

    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        self._size, self._tokenizer = size, LLTokenizer(TokenizerWrapper(_Tokens(vocabulary, size)))
        self._compiled = functools.lru_cache(KEPT_GRAMMARS)(self._compile)
        self._special, self._usable = vocabulary.special.keys(), functools.cache(self._without_other_special)

    def mask(self, constraint: Constraint, end_tokens: frozenset[int]) -> "GrammarMask":
        matcher, first = self._compiled(constraint.grammar)
        return GrammarMask(matcher.deep_copy(), first, self._size, end_tokens, self._usable(constraint.markers))

    def _without_other_special(self, markers: frozenset[int]) -> numpy.ndarray:
        bits = numpy.arange(-(-self._size // 32) * 32) < self._size
        bits[[token for token in self._special - markers if token < self._size]] = False
        return numpy.packbits(bits, bitorder="little").view(numpy.uint32)

    def _compile(self, grammar: str) -> tuple[LLMatcher, bytes]:
        """With the tokens that may come first, which are the same for every answer."""
        lark = f'%llguidance {{"no_forcing": true}}\n{grammar}'
        matcher = LLMatcher(self._tokenizer, lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
        _check(matcher, "The schema can't be used")
        return matcher, _next_tokens(matcher)


class GrammarMask:
    """The `TokenMask` of one answer. `usable` has a bit for each token that the grammar may choose."""

    def __init__(
        self, matcher: LLMatcher, first: bytes, size: int, end_tokens: frozenset[int], usable: numpy.ndarray
    ) -> None:
        self._matcher, self._size, self._ends, self._usable = matcher, size, end_tokens, usable
        self._first: bytes | None = first

    def allowed(self) -> numpy.ndarray:
        words = numpy.frombuffer(self._first or _next_tokens(self._matcher), numpy.uint32)
        may_end = bool(words[self._size // 32] >> self._size % 32 & 1)
        words = words[: len(self._usable)] & self._usable
        for token in self._ends:
            _set(words, token, may_end)
        return words.view(numpy.int32)

    def accept(self, token: int) -> None:
        if token not in self._ends:
            self._first = None
            self._matcher.consume_token(token)

    def fork(self) -> "GrammarMask":
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin


def _next_tokens(matcher: LLMatcher) -> bytes:
    bits = matcher.compute_bitmask()
    _check(matcher, "The answer can't follow the schema")
    return bits


def _set(words: numpy.ndarray, token: int, allowed: bool) -> None:
    word, bit = int(words[token // 32]), 1 << token % 32
    words[token // 32] = word | bit if allowed else word & ~bit


def _check(matcher: LLMatcher, problem: str) -> None:
    if matcher.is_error():
        cause = matcher.get_error().partition("\n")[0][:_CAUSE_LENGTH]
        raise Refusal(400, f"{problem}: {cause}", "invalid_schema")
