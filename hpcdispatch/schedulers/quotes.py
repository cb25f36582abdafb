"""All quoting for job scripts. Whatever a value holds, it stays one word on one line."""

import os
import re
import shlex
from pathlib import Path

from hpcdispatch.options import line, list_of, text


def shell(value: object) -> str:
    word = str(value)
    if word.isprintable():
        return shlex.quote(word)
    # A line break inside plain quotes could begin a line that a batch system reads as its own.
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"


def slurm_value(value: object) -> str:
    """sbatch is no shell: a backslash escapes even inside quotes, and nothing is expanded."""
    if re.fullmatch(r"[\w@%+=:,./-]+", word := line(value)):
        return word
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"') + '"'


def pbs_value(value: object) -> str:
    """qsub knows no escapes inside quotes, so some values cannot be written at all."""
    if re.fullmatch(r"[\w@%+=:,./-]+", word := line(value), re.ASCII):
        return word
    for quote in "\"'":
        if word.isascii() and quote not in word and "\\" not in word:
            return quote + word + quote
    raise ValueError("cannot be written in a PBS directive: leave out quotes and special letters")


def command_words(value: object) -> list[str]:
    """A command, from a list of words, a program's path, or text that is split as a shell would."""
    if not isinstance(value, str) or os.path.isfile(value):  # noqa: PTH113  Never raises.
        words = list_of(text)(value)
    else:
        words = [os.path.expanduser(word) for word in shlex.split(value)]  # noqa: PTH111
    if not words:
        raise ValueError("must name a program")
    if "/" in words[0]:
        words[0] = str(Path(words[0]).absolute())
    return words
