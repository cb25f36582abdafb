"""A task's parameters as text, read without loading any code. A manager or `status` may ask."""

import io
import itertools
import pickle
import reprlib
import struct
from contextlib import suppress
from typing import Any

from hpcdispatch.journal.records import HIDDEN, Arguments, Stored, storable

_MAX_SHOWN_BYTES = 5000


class _Unknown:
    """Stands for any class or function that a pickle names, and for whatever that would make."""

    def __init__(self, *arguments: object) -> None:
        self._arguments = arguments

    def __setstate__(self, state: object) -> None:
        pass

    def __repr__(self) -> str:
        match getattr(self, "_arguments", ()):
            case (_Unknown(_arguments=("f8" | "i8" as kind, *_)), bytes(data)) if len(data) == 8:
                return repr(struct.unpack("d" if kind == "f8" else "q", data)[0])  # NumPy's.
        return "..."


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return _Unknown


def params_as_text(names: list[str], arguments: Arguments) -> dict[str, str]:
    def plain(stored: Stored) -> Any:
        with suppress(Exception):
            if isinstance(stored, bytes) and len(stored) < _MAX_SHOWN_BYTES:
                return _PlainUnpickler(io.BytesIO(stored)).load()
        return _Unknown()

    with suppress(Exception):
        if isinstance(arguments, bytes):
            args, kwargs = plain(arguments)
        else:
            args, kwargs = map(plain, arguments[0]), {k: plain(v) for k, v in arguments[1].items()}
        every_name = itertools.chain(names, (f"arg{n}" for n in itertools.count(len(names))))
        params = dict(zip(every_name, args, strict=False)) | kwargs
        params.pop(HIDDEN, None)
        texts = {k: v[:100] if type(v) is str else reprlib.repr(v) for k, v in params.items()}
        return {storable(name): storable(text) for name, text in texts.items()}
    return {}
