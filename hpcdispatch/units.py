"""Durations, sizes and counts as people write them. Parsers raise ValueError with the fix."""

import math
import re
import signal
from datetime import timedelta
from numbers import Real

Duration = str | float | timedelta

_NUMBER = r"\d+(?:\.\d+)?"
_SECONDS_IN = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_TERM = re.compile(
    rf"({_NUMBER}) *(ms|d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?) *"
)
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):([0-5]?\d):([0-5]?\d)")
_LONGEST = 10 * 365 * 86400


def parse_interval(value: object) -> float:
    """Seconds in a duration, where a plain number means seconds."""
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, Real) and not isinstance(value, bool):
        seconds = float(value)
    else:
        seconds = _read_duration(str(value).strip().lower())
    if not 0 <= seconds <= _LONGEST:
        raise ValueError("must be between zero and ten years")
    return seconds


def parse_period(value: object) -> float:
    """An interval that cannot be zero."""
    if not (seconds := parse_interval(value)):
        raise ValueError("must be longer than zero")
    return seconds


def parse_duration(value: object) -> float:
    """A length of work. It needs a unit, since schedulers disagree about plain numbers."""
    if re.fullmatch(_NUMBER, text := str(value).strip()):
        raise ValueError(
            f"is ambiguous: SLURM reads {text} as minutes and PBS as seconds. "
            f"Write {text}s, {text}m or {text}h"
        )
    return parse_period(value)


def _read_duration(text: str) -> float:
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if clock := _CLOCK.fullmatch(text):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    if pair := re.fullmatch(r"(\d+):(\d+)", text):
        first, second = map(int, pair.groups())
        raise ValueError(
            "is ambiguous: schedulers read it as minutes and seconds, people as hours and "
            f"minutes. Write {first}m{second}s or {first}h{second}m"
        )
    if text and not _TERM.sub("", text):
        return sum(
            float(number) * _SECONDS_IN[unit if unit == "ms" else unit[0]]
            for number, unit in _TERM.findall(text)
        )
    raise ValueError("is not a duration. Write it like 90s, 30m, 1d12h, HH:MM:SS or D-HH:MM:SS")


def read_clock(text: str) -> float:
    """Seconds in [D-][[HH:]MM:]SS, as schedulers print them."""
    days, _, clock = text.rpartition("-")
    parts = enumerate(reversed(clock.split(":")))
    return int(days or 0) * 86400 + sum(float(part) * 60**place for place, part in parts)


def format_duration(seconds: float) -> str:
    """Text that `parse_duration` reads back, such as 1h30m."""
    if seconds < 10:
        return f"{round(seconds, 2):g}s"
    left, text = round(seconds), ""
    for unit in "dhms":
        count, left = divmod(left, int(_SECONDS_IN[unit]))
        text += f"{count}{unit}" if count else ""
    return text


def parse_memory(value: object) -> int:
    """Whole MiB in a size, rounded up. G, GB and GiB are all binary, as in the schedulers."""
    size = re.fullmatch(rf"({_NUMBER}) *([kmgt])(?:i?b)?", str(value).strip().lower())
    if not size or not float(size[1]):
        raise ValueError("is not a size above zero with a unit. Write it like 500M or 64G")
    return math.ceil(float(size[1]) * 1024.0 ** ("kmgt".index(size[2]) - 1))


def format_memory(size: float) -> str:
    """Bytes as text, such as 4G."""
    return f"{size / 2**30:.1f}G" if size >= 2**30 else f"{size / 2**20:.0f}M"


def format_size(size: float) -> str:
    """Bytes on disk as text, such as 12K or 3.4G."""
    power = min(max(int(math.log(max(size, 1), 1024)), 1), 4)
    value = size / 1024**power
    return f"{round(value, 1 if value < 10 else 0):g}{'KMGT'[power - 1]}"


def format_hours(hours: float) -> str:
    if 0 < hours < 0.001:
        return "<0.001"
    return f"{hours:,.0f}" if hours >= 100 else f"{hours:.{3 if hours >= 1 else 2}g}"


def format_rate(per_second: float) -> str:
    units = {"a second": 1, "a minute": 60, "an hour": 3600}
    unit = next((unit for unit, seconds in units.items() if per_second * seconds >= 1), "an hour")
    count = per_second * units[unit]
    return f"{count:,.0f} tasks {unit}" if count >= 10 else f"{count:.2g} tasks {unit}"


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def describe_exit(returncode: int) -> str:
    """How a process ended, given its status as `subprocess` reports it."""
    if returncode >= 0:
        return f"exit code {returncode}"
    names = {number.value: number.name for number in signal.Signals}
    return f"signal {-returncode} ({names.get(-returncode, 'unnamed')})"
