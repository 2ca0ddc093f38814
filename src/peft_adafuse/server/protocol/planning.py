"""From a request's body to the jobs that answer it."""

import functools
import hashlib
import itertools
import math
from dataclasses import replace
from typing import NamedTuple

from ...sampling.settings import Sampling
from ...turns.finding import READ_ROLES, shortened
from ...turns.router import NamedMix
from ..errors import Refusal, bad_field
from ..grammars.answers import json_grammar
from ..link import Constraint, Job, RoutingJob, Served
from ..reading.reader import Reader
from ..reading.text import Detokenizer
from ..vocabulary import Vocabulary
from .bodies import TextBody
from .chat import ChatTemplate
from .chat_body import ChatBody
from .choices import BaseChoice, ChatChoice, TextChoice, TextPrompt
from .expecting import Expectation

MIN_TEMPERATURE = 0.01
"""Below it the search is greedy, as dividing by less may overflow."""
MAX_LOGPROBS = 1 << 20
"""Of one request. Each takes a few hundred bytes, and writing them out holds up every other request."""
_AS_GIVEN = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty")


class PlannedRequest(NamedTuple):
    """A checked request: a job for each choice, with the `n` choices of a prompt next to each other."""

    body: TextBody | ChatBody
    jobs: list[Job]
    choices: list[BaseChoice]


class Speaker(NamedTuple):
    """Who answers a prompt: a value of `experts=`, and the chat template that goes with it."""

    mix: NamedMix | None
    template: ChatTemplate


class Planner:
    """Plans one request. It touches no shared state, so it may run on a thread."""

    def __init__(self, body: TextBody | ChatBody, served: Served, vocabulary: Vocabulary) -> None:
        self._body, self._served, self._vocabulary = body, served, vocabulary
        self._stops = body.stop or []
        self._schema = body.answer_schema
        self._plan, self._logprobs = PlannedRequest(body, [], []), 0
        self._sampling = self._read_sampling()

    def routing(self, among: list[str] | None) -> RoutingJob:
        """What the turn router needs of the request."""
        messages = self._body.messages if isinstance(self._body, ChatBody) else ()
        texts = [(one.role, shortened((one.content or "").strip())) for one in messages if one.role in READ_ROLES]
        return RoutingJob(self._prompts, texts, None if among is None else {*among}, self._body.salt)

    def plan(self, speakers: list[Speaker]) -> PlannedRequest:
        """There is one speaker for all prompts, or one for each."""
        if isinstance(self._body, ChatBody):
            self._turn_to(speakers[0])
            self._plan_chat(self._body)
        else:
            self._plan_text(self._body, speakers)
        return self._plan

    @functools.cached_property
    def _prompts(self) -> list[list[int]]:
        """Those of a text completion."""
        tokenizer, prompts = self._vocabulary.tokenizer, self._body.prompt if isinstance(self._body, TextBody) else ()
        found = [tokenizer(one, verbose=False)["input_ids"] if isinstance(one, str) else one for one in prompts]
        for prompt in found:
            self._new_tokens(prompt)  # what can't be served is refused before it is routed
        return found

    def _turn_to(self, speaker: Speaker) -> None:
        self._mix, self._template = speaker
        constrained = self._body.is_shaped
        self._ends = self._read_end_tokens(constrained)
        # An ordinary word that ends an answer is part of its text, as in Transformers, unless it follows JSON.
        self._silent_ends = self._ends if constrained else self._ends.intersection(self._vocabulary.added.values())

    def _plan_text(self, body: TextBody, speakers: list[Speaker]) -> None:
        vocabulary, echo, scored = self._vocabulary, bool(body.echo), body.logprobs is not None
        constraint = None if self._schema is None else Constraint(json_grammar(self._schema))
        for given, tokens, speaker in zip(body.prompt, self._prompts, itertools.cycle(speakers)):
            self._turn_to(speaker)
            job = self._job(tokens, constraint)
            job.logprobs, job.prompt_logprobs = body.logprobs, echo and scored
            text = given if isinstance(given, str) else vocabulary.decode(tokens) if echo or scored else ""
            prompt = TextPrompt(tokens, text, echo)
            for _ in range(body.n or 1):
                index, decoder = len(self._plan.jobs), Detokenizer(vocabulary, tokens, dropped=self._silent_ends)
                self._add(job, TextChoice(index, vocabulary, decoder, Reader(self._stops), scored, prompt))

    def _plan_chat(self, body: ChatBody) -> None:
        """A new message is a text of its own, so it is decoded without the prompt."""
        vocabulary, prompt = self._vocabulary, self._template.render(body)
        expected = Expectation(body, self._template.markup, prompt.opening, vocabulary)
        job = self._job(prompt.tokens, expected.constraint)
        job.logprobs = (body.top_logprobs or 0) if body.logprobs else None
        if body.tool_mode == "none":
            bias = {**job.sampling.logit_bias, **dict.fromkeys(self._template.markup.call_openers, -math.inf)}
            job.sampling = replace(job.sampling, logit_bias=bias)
        context = prompt.tokens if body.continue_final_message else ()
        for index in range(body.n or 1):
            decoder = Detokenizer(vocabulary, context, expected.markers, self._silent_ends)
            self._add(job, ChatChoice(index, vocabulary, decoder, expected.reader(self._stops), bool(body.logprobs)))

    def _add(self, job: Job, choice: BaseChoice) -> None:
        """Each choice draws from a stream of its own, which the request's seed and the choice's index decide."""
        if job.logprobs is not None:
            self._logprobs += (len(job.prompt) * job.prompt_logprobs + job.max_new_tokens) * (1 + job.logprobs)
            if self._logprobs > MAX_LOGPROBS:
                raise bad_field("logprobs", f"A request may ask for {MAX_LOGPROBS} log-probabilities in all.")
        sampling = job.sampling
        if self._body.seed is not None:
            digest = hashlib.blake2b(f"{self._body.seed} {choice.index}".encode(), digest_size=7).digest()
            sampling = replace(sampling, seed=int.from_bytes(digest))
        self._plan.jobs.append(replace(job, sampling=sampling))
        self._plan.choices.append(choice)

    def _job(self, prompt: list[int], constraint: Constraint | None) -> Job:
        return Job(
            prompt,
            self._new_tokens(prompt),
            experts=self._mix,
            sampling=self._sampling,
            end_tokens=self._ends,
            counts_experts=self._mix is None,
            cache_salt=self._body.salt,
            constraint=constraint,
        )

    def _new_tokens(self, prompt: list[int]) -> int:
        body, served = self._body, self._served
        field = "messages" if isinstance(body, ChatBody) else "prompt"
        asked, room = body.max_completion_tokens or body.max_tokens, served.context - len(prompt)
        if not prompt:
            raise Refusal(400, "The prompt has no tokens.", param=field)
        if (least := 1 if asked is None else asked) > room:
            message = f"The prompt has {len(prompt)} tokens and the answer may have {least}"
            raise Refusal(
                400, f"{message}, but together they may have {served.context}.", "context_length_exceeded", field
            )
        if max(prompt) >= served.vocabulary_size:
            raise bad_field(field, f"It holds the token {max(prompt)}, which the model has no embedding for.")
        return min(room, served.new_tokens or body.NEW_TOKENS) if asked is None else asked

    def _read_sampling(self) -> Sampling:
        body, served = self._body, self._served
        if not all(0 <= token < served.vocabulary_size for token in body.logit_bias or ()):
            raise bad_field("logit_bias", f"It takes tokens from 0 to {served.vocabulary_size - 1}.")
        given = {name: value for name in _AS_GIVEN if (value := getattr(body, name)) is not None}
        sampling = replace(
            served.sampling, logit_bias={**served.sampling.logit_bias, **(body.logit_bias or {})}, **given
        )
        samples = served.samples or given.keys() & {"temperature", "top_k", "top_p", "min_p"}
        if not samples or sampling.temperature < MIN_TEMPERATURE or sampling.top_p == 0 or sampling.top_k == 1:
            return replace(sampling, temperature=0.0, top_k=0, top_p=1.0, min_p=0.0)
        return sampling if 0 <= sampling.top_k < served.vocabulary_size else replace(sampling, top_k=0)

    def _read_end_tokens(self, constrained: bool) -> frozenset[int]:
        """Special tokens aren't in the text, so a stop string that names one makes it an end token."""
        vocabulary, ends = self._vocabulary, set(self._template.end_tokens)
        ends |= {token for stop in self._stops if (token := vocabulary.added.get(stop, -1)) in vocabulary.special}
        if constrained and not ends:
            if vocabulary.tokenizer.eos_token_id is None:
                raise Refusal(400, "Structured output needs a token to end on, and this model has none.")
            ends.add(vocabulary.tokenizer.eos_token_id)
        return frozenset(token for token in ends if token < self._served.vocabulary_size)
