"""Placeholders: `{name}` and `{name:03d}` in commands, paths and options, and what fills them."""

import functools
import os
import re
from collections.abc import Callable, Iterable, Mapping

from hpcdispatch.errors import UsageError, suggest

#: The task's own count of cores, unless a parameter has this name.
CORES = "cores"
_IDENTIFIER = r"[^\W\d]\w*"
#: Python's formats, apart from those that read like an entry of a dict: {x:1}, {x: 1}, {x:0.5}.
_FORMAT = (
    r"(?:[^{}]?[<>^][0-9]{1,3}|\+?0[0-9]{1,2})[bdosxX]?"
    r"|\+?[0-9]{0,3},?(?:\.[0-9]{1,2})?[deEfgG%]"
    r"|[^{}]?[<>^][0-9]{1,3}(?:\.[0-9]{1,2})?[efg]"
)
_MAX_WORD_BYTES = 131_000


@functools.lru_cache(maxsize=256)
def pattern_for(names: tuple[str, ...], strict: bool) -> re.Pattern[str]:
    """Matches a placeholder as `field`, or one in double braces as `literal`.

    If `strict`, any identifier in braces is one, so that a misspelled name is noticed.
    """
    known = "|".join(map(re.escape, filter(None, names))) or "(?!)"
    field = rf"(?:{known})(?::(?:{_FORMAT}))?" + (f"|{_IDENTIFIER}" if strict else "")
    return re.compile(rf"(?<!\$)(?:\{{(?P<literal>\{{(?:{field})\}})\}}|\{{(?P<field>{field})\}})")


def fields_in(texts: Iterable[str], names: Iterable[str]) -> list[str]:
    """The placeholders that these names fill, as they are written but without their braces."""
    pattern = pattern_for(tuple(names), False)
    return [found["field"] for text in texts for found in pattern.finditer(text) if found["field"]]


def names_in(texts: Iterable[str], names: Iterable[str]) -> set[str]:
    """Those of the names that the texts use."""
    names = tuple(names)
    return {f if f in names else f.rpartition(":")[0] for f in fields_in(texts, names)}


def escape(text: str, names: Iterable[str] = ()) -> str:
    """The text with double braces around each identifier, except these names."""
    kept = {f"{{{name}}}" for name in names}
    identifier = rf"(?<!\$)\{{{_IDENTIFIER}\}}"
    return re.sub(identifier, lambda m: m[0] if m[0] in kept else f"{{{m[0]}}}", text)


def as_word(value: object) -> str:
    """A value as a program gets it."""
    if value is None:
        return ""
    word = os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else str(value)
    if len(word) > _MAX_WORD_BYTES / 4 and len(os.fsencode(word)) > _MAX_WORD_BYTES:
        raise ValueError(f"no program can take an argument of over {_MAX_WORD_BYTES:,} bytes")
    if "\0" in word:
        raise ValueError("no program can take a NUL character")
    return word


class Placeholders:
    """Fills texts from the parameters of one call."""

    def __init__(
        self,
        params: Mapping[str, object],
        cores: int | None = None,
        *,
        strict: bool = True,
        as_text: Callable[[object], str] = as_word,
    ) -> None:
        """Unless `strict`, braces around a name that is no parameter are left as they are."""
        self.has_own_cores = cores is not None and CORES not in params
        self._values = {**params, CORES: cores} if self.has_own_cores else params
        self._as_text = as_text
        self.pattern = pattern_for(tuple(self._values), strict)

    def fill(self, text: str, quote: Callable[[str], str] = str) -> str:
        """`quote` is applied to each value."""
        return self.pattern.sub(lambda m: m["literal"] or quote(self.value(m["field"])), text)

    def value(self, field: str) -> str:
        name, form = (field, "") if field in self._values else field.rpartition(":")[::2]
        if name not in self._values:
            names = [each for each in self._values if each != CORES or not self.has_own_cores]
            raise UsageError(
                f"Nothing fills {{{field}}}: there is no parameter of that name. "
                f"{suggest(field, names)} For the braces themselves, write {{{{{field}}}}}."
            )
        try:
            text = self._as_text(self._values[name])
            return _formatted(text, form) if form else text
        except ValueError as error:
            shown = f"{self._values[name]!r:.100}"
            raise UsageError(f"{{{field}}} cannot be filled with {shown}: {error}.") from None


def _formatted(text: str, form: str) -> str:
    """Format text as the number that it spells, since a table's cells are text."""
    needs_int, needs_float = form[-1] in "bdoxX", form[-1] in "eEfgG%"
    is_int = re.fullmatch(r"[-+]?[0-9]{1,999}", text)
    if form[-1] == "s" or (re.search("[<>^]", form) and not (needs_int or needs_float)):
        return format(text, form)
    if needs_int and not is_int:
        raise ValueError("that format takes a whole number")
    try:
        number = int(text) if is_int and not needs_float else float(text)
    except ValueError:
        raise ValueError("that format takes a number") from None
    return format(number, form)
