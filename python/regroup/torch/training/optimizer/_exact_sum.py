"""Sums over all ranks that are rounded once, so that no bit depends on who had which term.

A double is a whole multiple of 2**-1074. Each sum travels as that integer, in digits that leave
room for the carries of any number of ranks.
"""

from __future__ import annotations

import array
import itertools
import math

import regroup

UNIT = 1 << 1074
DIGIT_BITS = 44
DIGITS = 48
NOT_FINITE = (math.inf, -math.inf, math.nan)
WORDS = DIGITS + len(NOT_FINITE)


def exact_sums(group: regroup.Group, *lists: list[float]) -> list[float]:
    """The sum of each list with its like on every rank, in one operation."""
    words = array.array("q", itertools.chain.from_iterable(_encode(terms) for terms in lists))
    group.all_reduce(words)
    return [_decode(words[at : at + WORDS]) for at in range(0, len(words), WORDS)]


def _encode(terms: list[float]) -> list[int]:
    rough = sum(terms, 0.0)
    if not math.isfinite(rough):
        return [0] * DIGITS + [repr(rough) == repr(each) for each in NOT_FINITE]
    # A few numbers with the same sum, exactly: each is what those before it have left out.
    parts: list[float] = []
    while rest := math.fsum(itertools.chain(terms, (-each for each in parts))):
        parts.append(rest)
    total = sum(top * UNIT // bottom for top, bottom in map(float.as_integer_ratio, parts))
    sign = -1 if total < 0 else 1
    digits = (abs(total) >> (DIGIT_BITS * place) for place in range(DIGITS))
    return [sign * (each % (1 << DIGIT_BITS)) for each in digits] + [0] * len(NOT_FINITE)


def _decode(words: array.array[int]) -> float:
    if any(words[DIGITS:]):
        return sum(itertools.compress(NOT_FINITE, words[DIGITS:]))
    total = sum(each << (DIGIT_BITS * place) for place, each in enumerate(words[:DIGITS]))
    try:
        return total / UNIT
    except OverflowError:
        return math.inf if total > 0 else -math.inf
