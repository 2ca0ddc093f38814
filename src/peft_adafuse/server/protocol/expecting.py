"""What a chat's answer may hold, and so which grammar holds it and how it is read."""

from collections.abc import Sequence

from ...chats.formats import PLAIN
from ..errors import bad_field
from ..grammars.answers import answer_grammar
from ..grammars.strict import strict_grammar
from ..link import Constraint
from ..reading.calls import Signature
from ..reading.markup import Markup
from ..reading.reader import Expected, MarkupReader, Reader
from ..schema import Schema
from ..vocabulary import Vocabulary
from .chat_body import ChatBody, Function

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


class Expectation:
    """That of one request. `opening` is its prompt's text after the last message.

    A grammar shapes the whole answer if that must be JSON or calls. Otherwise it holds only the calls of strict tools.

    Attributes:
        markers: The special tokens that the reader must see.
    """

    def __init__(self, body: ChatBody, markup: Markup, opening: str, vocabulary: Vocabulary) -> None:
        schema = None if body.must_call else body.answer_schema
        is_shaped = body.is_shaped
        self._markup = markup = markup.known if is_shaped else markup
        functions = {tool.function.name: _signature(tool.function, is_shaped) for tool in body.callable_tools()}
        own_calls = bool(functions) and markup.own_calls
        continued = body.messages[-1].content if body.continue_final_message else None
        self._expected = expected = Expected(
            prefix=markup.prefix(opening, continued),
            continued=continued or "",
            functions=functions,
            syntaxes=[] if own_calls or not functions else [markup.calls, *[PLAIN] * body.must_call],
            own_calls=own_calls,
            one_call=body.parallel_tool_calls is False or body.tool_mode == "one",
            is_either=schema is not None,
        )
        self._is_marked = bool(markup.is_own or markup.format.reasoning or functions)
        self.markers = markup.markers if self._is_marked else frozenset()
        self.constraint: Constraint | None = None
        if is_shaped:
            self.constraint = Constraint(
                answer_grammar(schema, expected, markup.format, opening, vocabulary), self.markers
            )
        elif any(function.is_strict for function in functions.values()):
            if own_calls:
                reason = (
                    "This model's calls have a format of its own, for which `strict` needs `tool_choice: required`."
                )
                raise bad_field("tools", reason)
            self.constraint = Constraint(strict_grammar(expected, markup.format), self.markers)

    def reader(self, stops: Sequence[str]) -> Reader:
        return MarkupReader(self._markup, self._expected, stops) if self._is_marked else Reader(stops)


def _signature(function: Function, is_shaped: bool) -> Signature:
    parameters = Schema({"type": "object", **(function.parameters or _NO_PARAMETERS)})
    return Signature(parameters, is_shaped or bool(function.strict))
