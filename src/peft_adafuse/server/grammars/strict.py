"""The grammar of a free answer whose calls must follow their schemas.

Every call that the reader would find must be held. So an opener is left free only where the reader surely takes it for
text: in the reasoning at the answer's start, and in its first block of code.
"""

from collections import defaultdict
from collections.abc import Iterable

import regex

from ...chats.formats import Format
from ..errors import bad_field
from ..reading.reader import Expected
from .calls import run_rule
from .limits import check_functions
from .rules import ANYTHING, Inexpressible, Rules, either, escaped, pattern, slashes
from .strings import without

_LEADING_TAG = regex.compile(r"<[^>]*>|\\\[\w+\\\]")
_BEFORE_A_CALL = r"\n>"
"""Few letters, since a token that ends in one costs two new masks, of most of a millisecond each."""
_TELLING_LETTERS = 8


def strict_grammar(expected: Expected, format: Format) -> str:
    """A call must follow its opening tag at a line's start, or after another tag. Elsewhere it may only be mentioned.

    There the grammar waits for the whole opener, and lets the text go on if no function's name follows.
    """
    check_functions(expected, None)
    rules, (syntax,) = Rules(), expected.syntaxes
    try:
        run = run_rule(rules, syntax, expected)
    except Inexpressible as error:
        raise bad_field("tools", f"{error} Send it without `strict`.") from None
    named = run if syntax.head is None else either(run, _no_name(expected.functions))
    tag = _LEADING_TAG.match(syntax.opens)
    openers = filter(None, (f"[^{_BEFORE_A_CALL}]{syntax.opens}" if tag else syntax.opens, syntax.slip))
    triggers = {f"{ANYTHING}(?:{'|'.join(openers)})": named}
    if tag:
        triggers[f"(?:{ANYTHING}[{_BEFORE_A_CALL}])?{tag[0]}"] = f"{pattern(syntax.opens[tag.end() :])} {run}"

    def text_and_calls(exceptions: str) -> str:
        return either(
            *(f"{rules.shortest(f'/{slashes(text)}/{exceptions}')} {rest}" for text, rest in triggers.items())
        )

    first = text_and_calls("".join(f" & ~({place})" for place in _free_places(expected, format)))
    return rules.text(f"({first} {text_and_calls('')}*)? /{ANYTHING}/")


def _free_places(expected: Expected, format: Format) -> list[str]:
    """Terminals for an answer's start that ends inside its reasoning, or inside its first block of code."""
    start, end = format.reasoning or ("\0", "\0")
    unfenced = f"{without('```')} & {without('~~~')}"
    places = [f"({without(end)})" if expected.prefix == start else rf"/\s*{escaped(start)}/ ({without(end)})"]
    if expected.continued:
        return places if expected.prefix == start else []
    return [*places, rf"(({unfenced}) /\n/)? /```\w*\n/ ({unfenced} & {without(end)})"]


def _no_name(names: Iterable[str]) -> str:
    """Text up to its first letter that rules out all of these names."""
    following = defaultdict[str, set[str]](set)
    for name in names:
        for at, letter in enumerate(name[:_TELLING_LETTERS]):
            following[name[:at]].add(letter)
    options = (f"{escaped(start)}[^{escaped(''.join(sorted(letters)))}]" for start, letters in following.items())
    return f"/{'|'.join(options)}/"
