"""Users' examples: `rows` and `messages` read their forms, `sets` goes through them, and `encoder` makes tokens."""

from .encoder import Encoder, Tokens, in_batches
from .rows import Example
from .sets import each_example, is_batch

__all__ = ["Encoder", "Example", "Tokens", "each_example", "in_batches", "is_batch"]
