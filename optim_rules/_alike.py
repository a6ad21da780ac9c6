"""Doing some work once for all the tables that are alike, so that they share a kernel call."""

import collections
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_alike(
    function: Callable[[list[Item]], Iterable[Result]],
    items: Iterable[Item],
    key: Callable[[Item], Hashable],
) -> list[Result]:
    """A result for each item, in order. `function` gets all the items with one key at once.

    Examples:
        >>> map_alike(lambda words: [len(words)] * len(words), ["an", "the", "of"], key=len)
        [2, 1, 2]
    """
    alike: dict[Hashable, dict[int, Item]] = collections.defaultdict(dict)
    for position, item in enumerate(items):
        alike[key(item)][position] = item
    results: dict[int, Result] = {}
    for own in alike.values():
        results |= zip(own, function([*own.values()]), strict=True)
    return [results[position] for position in sorted(results)]


def distinct(items: Sequence[Item]) -> tuple[list[Item], tuple[int, ...]]:
    """Each object once, such as a rate that all tables share, and each item's place among those."""
    objects = {id(x): x for x in items}
    places = {identity: place for place, identity in enumerate(objects)}
    return [*objects.values()], tuple(places[id(x)] for x in items)
