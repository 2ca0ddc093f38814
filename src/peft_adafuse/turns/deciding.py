"""Follows a chat from turn to turn, to find the likeliest expert for its last. It is Viterbi's algorithm."""

from collections.abc import Sequence

import numpy

from .scoring import Evidence

CHANGE, LEAVE = 0.04, 0.05
"""What it costs to change the subject: to another expert's, and to one that none covers."""
FOLLOW_UP = 0.085
"""The bar of a follow-up."""
ANSWER_BAR, ANSWER_WEIGHT = 0.1, 0.5
"""An answer speaks for an expert by this share of what it clears that bar with."""


def follow(questions: Sequence[Evidence], answers: Sequence[Evidence | None], allowed: numpy.ndarray) -> numpy.ndarray:
    """How well each of the `allowed` explains the chat. That has a flag for each expert, and last for the base.

    Args:
        questions: Oldest first. `answers` has one for each but the last, or `None`.
    """
    change = numpy.append(numpy.full(len(allowed) - 1, CHANGE), LEAVE)
    fits = questions[0].opens[allowed]
    for answer, question in zip(answers, questions[1:], strict=True):
        if answer is not None:
            fits = fits + ANSWER_WEIGHT * (answer.answers[allowed] - ANSWER_BAR).clip(0)
        stays = numpy.maximum(question.continues[allowed], question.follows - FOLLOW_UP)
        fits = numpy.maximum(fits - fits.max() + stays, (question.opens - change)[allowed])
    return fits
