"""What crosses the connection. This greeting stays the same in every version; the rest need not."""

import re
import struct
import sys
from enum import IntEnum
from typing import NamedTuple

from hpcdispatch.version import __version__

#: Before each message: its kind, and its length.
HEADER = struct.Struct("<BQ")
HEARTBEAT_PERIOD = 5
_GREETING = re.compile(rb"hpcdispatch (\S+) serves on Python (\S+) at (.*)\n")


class Kind(IntEnum):
    #: A pickle of a folder, and of a call to make in it. Each gets a VALUE or an ERROR, in order.
    CALL = 1
    VALUE = 2
    ERROR = 3
    #: Text for the user.
    NOTICE = 4
    HEARTBEAT = 5


class Greeting(NamedTuple):
    version: str
    python: str
    executable: str

    @classmethod
    def own(cls) -> "Greeting":
        python = f"{sys.version_info.major}.{sys.version_info.minor}"
        return cls(__version__, python, sys.executable)

    @classmethod
    def find(cls, output: bytes) -> "tuple[Greeting, bytes] | None":
        """The greeting among whatever login files have printed, and what follows it."""
        if not (found := _GREETING.search(output)):
            return None
        return cls(*(part.decode(errors="replace") for part in found.groups())), output[
            found.end() :
        ]

    def line(self) -> bytes:
        words = f"hpcdispatch {self.version} serves on Python {self.python} at {self.executable}\n"
        return words.encode(errors="replace")
