"""Pairing what was expected with what happened, one to one."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Wanted = TypeVar("Wanted")
Found = TypeVar("Found")


def count_paired(wanted: Sequence[Wanted], found: Sequence[Found], fits: Callable[[Wanted, Found], bool]) -> int:
    """How many of `wanted`, from the first on, can each have a partner of their own in `found`.

    Taking the first fit is not enough: a loose expectation may take the only partner of a strict one.
    """
    partners: dict[int, Wanted] = {}

    def pair(one: Wanted, tried: set[int]) -> bool:
        free_first = sorted((index for index, other in enumerate(found) if fits(one, other)), key=partners.__contains__)
        for index in free_first:
            if index not in tried:
                tried.add(index)
                if index not in partners or pair(partners[index], tried):
                    partners[index] = one
                    return True
        return False

    return next((count for count, one in enumerate(wanted) if not pair(one, set())), len(wanted))
