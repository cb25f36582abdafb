"""A submitter's variables, umask and command line."""

from __future__ import annotations

import os
import pickle
import sys
import threading
from typing import NamedTuple

from hpcdispatch.files import Buffer
from hpcdispatch.tasks.variables import travelling

_umask_lock = threading.Lock()


class Environment(NamedTuple):
    variables: dict[str, str]
    argv: list[str]
    umask: int

    @classmethod
    def current(cls) -> Environment:
        return cls(travelling(os.environ), [*sys.argv], _umask())

    def dump(self, base: Environment | None = None) -> bytes:
        """With a `base`, only the variables that differ from its."""
        known = base.variables if base else {}
        changed = {
            name: self.variables.get(name)
            for name in {**known, **self.variables}
            if known.get(name) != self.variables.get(name)
        }
        return pickle.dumps((changed, self.argv, self.umask))

    @classmethod
    def load(cls, dumped: Buffer, base: Environment | None = None) -> Environment:
        changed, argv, umask = pickle.loads(dumped)
        merged = {**(base.variables if base else {}), **changed}
        return cls({k: v for k, v in merged.items() if v is not None}, argv, umask)


def raw_variables() -> dict[bytes, bytes]:
    """What `os.environ` wraps, which is some fifty times quicker to compare."""
    return os.environ._data  # type: ignore[attr-defined,no-any-return]


def quick_state() -> tuple[object, ...]:
    """Equal to an earlier one if `Environment.current` would be."""
    return raw_variables().copy(), [*sys.argv], _umask()


def _umask() -> int:
    # It can be read only by setting it. Another thread's file gets a strict one meanwhile.
    with _umask_lock:
        os.umask(umask := os.umask(0o077))
    return umask
