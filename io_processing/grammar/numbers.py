"""Numbers within bounds."""

import math
from decimal import Decimal
from fractions import Fraction

from io_processing.ebnf.characters import DIGIT, Characters, between
from io_processing.ebnf.rules import EMPTY, NEVER, Row, Rules, literal

MAX_DIGITS = 40  # on each side of the point: room for 128 bits, and no endless row of zeros
_BOUNDED_DECIMALS = 17


def integers(rules: Rules, least: int | None, most: int | None) -> Row:
    negative = _naturals(rules, 1 if most is None else max(1, -most), None if least is None else -least)
    return rules.choice(_naturals(rules, max(least or 0, 0), most), literal("-") + negative)


def numbers(rules: Rules, least: float | None, most: float | None) -> Row:
    """The bounds are inclusive."""
    if least is None and most is None:
        sign = rules.optional(Characters.of("+-").row)
        exponent = Characters.of("eE").row + sign + DIGIT.row + _digits(rules, 2)
        return (
            rules.optional(literal("-")) + _naturals(rules, 0, None) + _any_fraction(rules) + rules.optional(exponent)
        )
    # An exclusive zero arrives as the tiniest float, whose decimals are of no use.
    given = [Decimal(repr(bound)) for bound in (least, most) if bound is not None and abs(bound) > 1e-300]
    places = min(MAX_DIGITS, _BOUNDED_DECIMALS - min([0, *(bound.adjusted() for bound in given)]))
    low = None if least is None else math.ceil(Fraction(repr(least)) * 10**places)
    high = None if most is None else math.floor(Fraction(repr(most)) * 10**places)
    negative = _decimals(rules, 1 if high is None else max(1, -high), None if low is None else -low, places)
    return rules.choice(_decimals(rules, max(low or 0, 0), high, places), literal("-") + negative)


def _naturals(rules: Rules, least: int, most: int | None) -> Row:
    most = 10**MAX_DIGITS - 1 if most is None else min(most, 10**MAX_DIGITS - 1)
    if least > most:
        return NEVER
    if least == 0:
        return rules.choice(literal("0"), _naturals(rules, 1, most))
    low, high = str(least), str(most)
    if len(low) == len(high):
        return _between(rules, low, high)
    # Lengths that are allowed in full share one run of digits.
    first, last = len(low) + (low.rstrip("0") != "1"), len(high) - (set(high) != {"9"})
    rows = [between("1", "9").row + DIGIT.row * (first - 1) + _digits(rules, last - first)] if first <= last else []
    if first > len(low):
        rows.append(_between(rules, low, "9" * len(low)))
    if last < len(high):
        rows.append(_between(rules, "1".ljust(len(high), "0"), high))
    return rules.choice(*rows)


def _decimals(rules: Rules, low: int, high: int | None, places: int) -> Row:
    """Numbers without a sign. The bounds count in units of the last of `places` decimals."""
    if high is not None and low > high:
        return NEVER
    unit = 10**places

    def with_whole(whole: int, first: int, last: int) -> Row:
        if (first, last) == (0, unit - 1):
            return _naturals(rules, whole, whole) + _any_fraction(rules)
        digits = _between(rules, str(first).zfill(places), str(last).zfill(places), is_fraction=True)
        return _naturals(rules, whole, whole) + rules.choice(literal(".") + digits, NEVER if first else EMPTY)

    whole, fraction = divmod(low, unit)
    top, top_fraction = (None, 0) if high is None else divmod(high, unit)
    if top == whole:
        return with_whole(whole, fraction, top_fraction)
    rows = [
        with_whole(whole, fraction, unit - 1),
        _naturals(rules, whole + 1, None if top is None else top - 1) + _any_fraction(rules),
        NEVER if top is None else with_whole(top, 0, top_fraction),
    ]
    # A model that means 1e-5 would otherwise be stopped at 1.
    mantissa = between("1", "9").row + _any_fraction(rules) + Characters.of("eE").row
    exponent = rules.optional(literal("0")) + _naturals(rules, 1, 99)
    if low <= 1 and top != 0:
        rows.append(mantissa + literal("-") + exponent)
    if low <= unit and top is None:
        rows.append(mantissa + rules.optional(literal("+")) + exponent)
    return rules.choice(*rows)


def _between(rules: Rules, low: str, high: str, *, is_fraction: bool = False) -> Row:
    """Rows of digits as long as the two bounds. A fraction may leave out zeros at its end."""
    length = len(low) - 1

    def rest(low: str, high: str) -> Row:
        if not low.strip("0") and not high.strip("9"):
            return _digits(rules, length) if is_fraction else rules.named(DIGIT.row * length)
        row = _between(rules, low, high, is_fraction=is_fraction)
        return rules.optional(row) if is_fraction and not low.strip("0") else row

    if low[0] == high[0]:
        return literal(low[0]) + rest(low[1:], high[1:])
    spans: dict[Row, Characters] = {}
    for digit in map(str, range(int(low[0]), int(high[0]) + 1)):
        row = rest(low[1:] if digit == low[0] else "0" * length, high[1:] if digit == high[0] else "9" * length)
        spans[row] = spans.get(row, Characters(())) | Characters.of(digit)
    return rules.choice(*(digits.row + row for row, digits in spans.items()))


def _any_fraction(rules: Rules) -> Row:
    return rules.optional(literal(".") + DIGIT.row + _digits(rules, MAX_DIGITS - 1))


def _digits(rules: Rules, most: int) -> Row:
    row = EMPTY
    for _ in range(most):
        row = rules.optional(DIGIT.row + row)
    return row
