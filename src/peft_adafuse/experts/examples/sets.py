"""Goes through a set of examples: a list, a data set, a dict of columns, or tokenized batches."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from .rows import MAIN_COLUMNS, Example, column_name


def is_batch(given: Any) -> bool:
    return isinstance(given, Mapping) and any(isinstance(given.get(k), Tensor) for k in ("input_ids", "inputs_embeds"))


def each_example(name: Any, given: Any, has_tokenizer: bool, most: int | None = None) -> Iterator[Any]:
    """Each `Example` or tokenized batch in `given`. Of more than `most` examples, it takes some, evenly if it can."""
    from_arrow = hasattr(given, "column_names")
    rows: Any = given
    if isinstance(given, Mapping) and not is_batch(given):
        rows = rows_of(given)
    elif hasattr(given, "iloc") and hasattr(given, "columns"):  # iterating a DataFrame gives its columns' names
        rows = without_gaps(json.loads(given.to_json(orient="records")))
    elif isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        rows = [given]
    if (
        most
        and hasattr(rows, "__len__")
        and hasattr(rows, "__getitem__")
        and len(rows) > most
        and not is_batch(rows[0])
    ):
        numbered: Any = ((index, rows[index]) for index in range(0, len(rows), -(-len(rows) // most)))
    else:
        numbered = enumerate(rows)
    texts = itertools.count(1)
    for index, row in numbered:
        if is_batch(row):
            yield row
            continue
        if not has_tokenizer:
            raise TypeError(
                "Without `tokenizer=`, examples are batches with `input_ids` as a tensor `[rows, tokens]`, as "
                '`tokenizer(texts, padding=True, return_tensors="pt")` gives.'
            )
        try:
            yield Example.of(without_gaps(row) if from_arrow else row)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"Can't use example {index + 1} of {name!r}. {error}") from None
        if next(texts) == most:
            return


def rows_of(given: Mapping[str, Any]) -> list[Any]:
    """A dict is one row, unless it holds whole columns, as `dataset[:40]` and pandas' `to_json` do."""
    indices = [list(value) if isinstance(value, Mapping) else None for value in given.values()]
    if indices and indices[0] and all(index == indices[0] for index in indices):
        given = {key: list(value.values()) for key, value in given.items()}
    main = [value for key, value in given.items() if column_name(key) in MAIN_COLUMNS]
    if not main or not all(isinstance(value, list) and value and not isinstance(value[0], Mapping) for value in main):
        return [given]
    if uneven := [key for key, value in given.items() if not isinstance(value, list) or len(value) != len(main[0])]:
        raise ValueError(f"The column `{uneven[0]}` doesn't have a value for each of {len(main[0])} examples.")
    return [without_gaps(dict(zip(given, values, strict=True))) for values in zip(*given.values(), strict=True)]


def without_gaps(value: Any) -> Any:
    """Arrow gives all dicts of a column the same keys and fills the gaps with `None`, which a template would print."""
    if isinstance(value, Mapping):
        return {key: without_gaps(inner) for key, inner in value.items() if inner is not None}
    return [without_gaps(inner) for inner in value] if isinstance(value, list) else value
