"""`fit_router`, and the teaching of single experts that `add_expert` does."""

import functools
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import nn

from ...config import ROUTERS
from ...routing.turn_fit import TurnFit
from ...tuner.checks import some
from ...tuner.state import State, find_state
from ...turns.learning import Teacher
from ...turns.pinning import trunk_of
from ...turns.router import TurnRouter
from ..judging import Judge, by_turn
from ..reports import FitReport, Name
from ..reshaping import changing, set_router
from .lessons import Lesson, LessonReader, is_held_out, take_examples
from .own_text import written_lessons
from .tokens import TokenFit, router_and_names
from .trials import report_on

NO_IDS = "The turn router reads `input_ids`, and some examples have none."
EARLY = (
    "run before the token router, or read cached tokens again, so their experts act only on pinned routes. Routing by "
    'turn applies them, and so does `router_input="token"` in the first block, which sees no context.'
)
NO_TOKENIZER = (
    "Without `tokenizer=`, the turn router can't find the turns of a chat, and knows no general text to abstain on. It "
    "will read each prompt as one message."
)


def fit_router(
    model: nn.Module,
    examples: Mapping[Name, Any] | None = None,
    *,
    tokenizer: Any = None,
    abstain: bool | None = None,
    route_by: Literal["turn", "token"] = "turn",
) -> FitReport:
    """Fit the routers, to send each expert's kind of request to that expert. A failure changes nothing.

    A few dozen examples for each expert are enough, and for those only the first blocks run. An expert without any
    writes its own, which takes longer and routes less well.

    Args:
        model: A model with an active AdaFuse adapter, whose two routers are both set anew. Or an `ExpertPool`, which
            has only the turn router, and keeps what that knows of the LoRAs that get no examples now.
        examples: For some experts' names, [whole examples](examples.md): prompt and answer, or chats. The key `None`
            holds text that should go to no expert. A value may also be one or more tokenized batches.
        tokenizer: The model's. Without it, every expert needs batches, and a chat is read as one message.
        abstain: Whether a request that no expert covers goes to the bare base. By default the turn router abstains,
            and the token router doesn't.
        route_by: The router that serves `generate` from now on.

    Returns:
        A printable report on held-out examples, with each expert's `accuracy`, and the `confusion` between experts.
    """
    state, examples = find_state(model), {} if examples is None else examples
    pool = state.residency
    names = state.config(state.require_adapter())._names if pool is None else list(pool.catalogue)
    if not isinstance(abstain, bool | None):
        raise TypeError(f"`abstain` must be True or False; got {abstain!r:.80}. Its text goes under the key None.")
    if route_by not in (choices := ROUTERS if pool is None else ROUTERS[:1]):
        raise ValueError(f"For this model, `route_by` is {' or '.join(map(repr, choices))}; got {route_by!r:.80}.")
    if not isinstance(examples, Mapping) or examples.keys() - {*names, None} or not names:
        given = list(examples) if isinstance(examples, Mapping) else type(examples).__name__
        raise ValueError(f"`fit_router` takes a dict with examples for some or each of {names}; got {given}.")
    abstain = None in examples or abstain
    if tokenizer is None and not examples.keys() >= set(needed := [*names, *[None] * bool(abstain and not pool)]):
        raise ValueError(f"`fit_router` needs `tokenizer=`, or batches for each of {needed}; got {list(examples)}.")
    if pool is not None:
        with pool.teaching:
            known = None if examples.keys() >= set(names) else pool.turn_fit
            new = [name for name in names if known is None or name not in known.taught]
            pool.turn_fit, report = fit_apart(state, known, examples, new, tokenizer, abstain)
        return report
    return fit_adapter(state, examples, tokenizer, abstain, route_by)


def fit_apart(
    state: State,
    known: TurnFit | None,
    examples: Mapping[Name, Any],
    writers: Collection[str],
    tokenizer: Any,
    abstain: bool | None,
) -> tuple[TurnFit, FitReport]:
    """A turn router alone, which goes on from `known`. Of the `writers`, those without examples write their own."""
    course = _Course(state, known, examples, writers, tokenizer, by_token=False)
    if not course.has_chats:
        raise ValueError(NO_IDS)
    names = [name for name in dict.fromkeys([*(known.names if known else ()), *course.lessons]) if name is not None]
    abstains = (known is None or known.abstains) if abstain is None else abstain
    return course.fit_turns(names, abstains), course.report()


def fit_adapter(
    state: State, examples: Mapping[Name, Any], tokenizer: Any, abstain: bool | None, route_by: str
) -> FitReport:
    config = state.config(adapter := state.require_adapter())
    names = config._names
    with changing(state, adapter):
        if bool(abstain) != config.abstains:
            set_router(state, adapter, [None] * len(names), bool(abstain))
        if len(names) == 1 and not abstain and (abstain is False or not examples or route_by == "token"):
            config._record(route_by="token", _turn_fit=None)
            return FitReport({})
        course = _Course(state, None, examples, [*names, *[None] * bool(abstain)], tokenizer)
        tokens = TokenFit(state, course.lessons, course.preamble) if config._has_router else None
        if course.has_chats:
            config._record(_turn_fit=course.fit_turns(names, abstain is not False), route_by=route_by)
        elif tokens is None:
            raise ValueError(NO_IDS)
        else:
            config._record(_turn_fit=None, route_by="token")
        if route_by == "turn" and (not course.has_chats or tokenizer is None):
            warnings.warn(NO_TOKENIZER if course.has_chats else f"{NO_IDS} The adapter routes by token.", stacklevel=3)
        if config.route_by == "token" and config.early_modules:
            warnings.warn(f"{some(config.early_modules)} {EARLY}", stacklevel=3)
        report = course.report(tokens if config.route_by == "token" else None)
        if tokens is not None:
            tokens.apply()
    return report


def teach_expert(state: State, name: str, examples: Any, tokenizer: Any) -> FitReport:
    """Inside `changing`. The other experts' examples aren't needed: both routers keep statistics of them."""
    config = state.config(adapter := state.require_adapter())
    writers: list[Name] = [name]
    if config._has_router:
        router, names = router_and_names(state)
        writers = [own for own, kept in zip(names, router.summaries, strict=True) if own == name or not kept]
    only = name if state.router_is_ready(adapter) else None  # a single expert had no token router to go on from
    if only and (unknown := [own for own in writers if own != name]):
        warnings.warn(
            f"The router has no summary of the examples of {len(unknown)} of its experts, such as {unknown[0]!r}, so "
            "they write their own. `fit_router` with examples for all routes better, and keeps summaries.",
            stacklevel=3,
        )
    known = state.turn_fit(adapter)
    course = _Course(state, known, {} if examples is None else {name: examples}, writers, tokenizer)
    tokens = TokenFit(state, course.lessons, course.preamble, only) if config._has_router else None
    if known is not None:
        config._record(_turn_fit=course.fit_turns(config._names, known.abstains, only=name))
    report = course.report(tokens if config.route_by == "token" else None, only=name)
    if tokens:
        tokens.apply()
    return report


class _Course:
    """The lessons of one fit, and the report on it.

    Args:
        writers: Those without examples write their own. The base writes for `None`, which only the token router needs.
    """

    def __init__(
        self,
        state: State,
        known: TurnFit | None,
        examples: Mapping[Name, Any],
        writers: Collection[Name],
        tokenizer: Any,
        by_token: bool = True,
    ) -> None:
        missing = [name for name in writers if name not in examples]
        self._state, self._reader = state, LessonReader(state.model, tokenizer)
        taken = {name: take_examples(name, own, tokenizer is not None) for name, own in examples.items()}
        self._teacher = Teacher(trunk_of(state), tokenizer, known)
        finder, encoder = self._teacher.finder, self._reader.encoder
        self.preamble = None if encoder is None else encoder.preamble
        lessons = {name: self._reader.read(own, finder, by_token) for name, own in taken.items()}
        lessons |= written_lessons(state, encoder, finder, missing)
        self.lessons: dict[Name, Lesson] = {name: lessons[name] for name in (*writers, *examples)}
        self._trial: Callable[[], TurnFit] | None = None

    @property
    def has_chats(self) -> bool:
        return not any("input_ids" not in batch for lesson in self.lessons.values() for batch in lesson.batches)

    def fit_turns(self, names: Sequence[str], abstains: bool, only: str | None = None) -> TurnFit:
        with self._state.guard.hold(exclusive=False), torch.inference_mode(False):
            lessons = self._taught(only, by_token=False)
            taught = {name: self._teacher.samples(name, own.chats, own.written) for name, own in lessons.items()}
            kept = {name: own.where(~is_held_out(own.numbers)) for name, own in taught.items()}
            self._trial = functools.partial(self._teacher.fit, names, kept, abstains)  # only a report by turn needs it
            return self._teacher.fit(names, taught, abstains)

    def report(self, tokens: TokenFit | None = None, only: str | None = None) -> FitReport:
        """On the token router if that is given, and else on the turn router."""

        def turns() -> Judge:
            assert self._trial is not None
            return by_turn(TurnRouter(trunk_of(self._state), self._trial(), replays=False))

        judge, route_by = (turns, "turn") if tokens is None else (tokens.trial, "token")
        report = report_on(judge, self._taught(only, tokens is not None), self._reader.whole, route_by)
        if problem := report.problem():
            warnings.warn(problem, stacklevel=4)
        return report

    def _taught(self, only: str | None, by_token: bool) -> dict[Name, Lesson]:
        lessons = {name: own for name, own in self.lessons.items() if by_token or name is not None or not own.written}
        return lessons if only is None else {only: lessons[only]}
