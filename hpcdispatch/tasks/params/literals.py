"""How written text becomes a Python value, on the command line and in a table."""

import math
import re
from typing import Any

#: As it may be typed in `--grid` or `--files`.
PARAMETER_NAME = r"[^\W\d][\w.-]*"
_WORDS = {"true": True, "false": False, "None": None}
_INTEGER = re.compile(r"[+-]?(0|[1-9][0-9]{0,999})")
_FLOAT = re.compile(r"[+-]?((0|[1-9][0-9]{0,999})(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_NOT_FINITE = {"nan", "NaN", "inf", "-inf", "Inf", "-Inf"}
_DECORATED = re.compile(
    r"[(+\-\N{MINUS SIGN}]?[$€£]? ?[0-9]+([,.' \N{NBSP}\N{NNBSP}][0-9]+)*"
    r"([eE][+-]?[0-9]+)? ?[%$€£)]?"
)


def read_value(text: str) -> Any:
    """A number if it is written as one. 007 stays text, since it is likely an id."""
    if re.fullmatch(r"\+[0-9]{7,}", text):  # A telephone number.
        return text
    if _INTEGER.fullmatch(text):
        return int(text)
    if text in _NOT_FINITE or (_FLOAT.fullmatch(text) and _survives_as_float(text)):
        return float(text)
    return _WORDS.get(text if text == "None" else text.lower(), text)


def _survives_as_float(text: str) -> bool:
    number = float(text)
    return math.isfinite(number) and bool(number or not re.match(r"[^eE]*[1-9]", text))


def is_local_number(text: str) -> bool:
    """Whether it reads like 1,5 or 1,000 or 5%: a number with several readings."""
    return bool(
        _DECORATED.fullmatch(text) and re.search(r"[,%$€£'(\N{MINUS SIGN}\N{NBSP}\N{NNBSP}]", text)
    )
