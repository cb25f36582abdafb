"""An encoding of what a global holds, to compare it with another process's.

Unlike the encoding of keys, it depends on order, and leaves out what is not data.
"""

import functools
import io
import re
import socket
import sys
import threading
from collections.abc import Callable
from datetime import date
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any, cast
from uuid import UUID

from hpcdispatch.tasks.code.modules import is_users_code, module_of, script_source
from hpcdispatch.tasks.code.statements import top_level
from hpcdispatch.tasks.keys import Encoder, bound_values, digest, qualified_name
from hpcdispatch.tasks.variables import credentials

#: Of the classes of libraries, by the name of any base.
_RESOURCE = re.compile(
    r"(Logger|LoggerAdapter|Handler|[lL]ock|Semaphore|Condition|Event|Barrier|Thread|Queue|_local"
    r"|[sS]ocket|Connection|Cursor|Client|Session|Engine|Pool|Executor|Console|tqdm|Cache)$"
)
#: Each slot seeds its own.
_GENERATORS = {
    "random.Random",
    "numpy.random.mtrand.RandomState",
    "numpy.random._generator.Generator",
}
#: By class, what makes an object whose pickle has uninitialised memory or counters in it.
_ESSENTIALS: dict[str, Callable[[Any], object]] = {
    "UnivariateSpline": lambda spline: (spline._eval_args, spline.ext),
    "cKDTree": lambda tree: (tree.data, tree.leafsize, tree.boxsize),
    "BinaryTree64": lambda tree: [*(state := tree.__getstate__())[:2], *state[11:]],
    "CachingFileManager": lambda manager: (manager._args, manager._mode),
    "ContextVar": lambda variable: variable.get(None),
}
#: Packages whose objects encode alike in every process, except those above.
_STABLE = {*sys.stdlib_module_names, "numpy", "pandas", "scipy", "sklearn"}
IMMUTABLE = (type(None), bool, int, float, complex, str, bytes, PurePath, date, UUID)


def is_resource(value: object) -> bool:
    """Whether it is a logger, a lock, a connection or the like."""
    if isinstance(value, io.IOBase) and not isinstance(value, io.StringIO | io.BytesIO):
        return value is sys.stdin or value.closed or not value.readable()
    return _is_resource_class(cast(Any, type(value)))


@functools.lru_cache(maxsize=1024)
def _is_resource_class(kind: type) -> bool:
    has_the_name = any(_RESOURCE.search(base.__name__) for base in kind.__mro__)
    return has_the_name and not kind.__name__.endswith("Block") and not is_users_code(kind)


def is_generator(value: object) -> bool:
    return any(qualified_name(base) in _GENERATORS for base in type(value).__mro__)


class ContentEncoder(Encoder):
    def __init__(self) -> None:
        super().__init__(lenient=True)
        #: The modules of the libraries' classes and functions that the value holds.
        self.modules: set[str] = set()
        #: Whether it holds an object that tells nothing of its state, such as a C library.
        self.is_opaque = False
        #: The class of an object whose encoding may differ though nothing has changed.
        self.unstable: str | None = None
        self.callables: list[Any] = []
        self.strings: set[str] = set()
        self._keeps_order = True
        self._secrets = credentials()
        self._host = socket.gethostname()

    def digest(self, value: object) -> bytes:
        return digest(self.encode(value))

    def encode(self, value: Any) -> bytes:
        if type(value) is str and len(value) < 4096:
            self.strings.add(value)
            for secret in self._secrets:
                value = value.replace(secret, "\0a credential")
            value = "\0this host" if value == self._host else value
        return super().encode(value)

    def _encode_object(self, value: Any) -> bytes:
        if type(value) is dict and self._keeps_order:
            return b"{%b}" % b"".join(map(self.encode, value.items()))
        if type(value) is threading.local:
            return self.encode({k: v for k, v in vars(value).items() if not is_resource(v)})
        if type(value) not in (list, dict, set) and is_resource(value):
            return self.encode(None)  # As it is until something first needs it.
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(value, numpy.generic):
            return b"%b%b" % (value.dtype.char.encode(), super()._encode_object(value))
        return super()._encode_object(value)

    def _describe(self, value: Any) -> tuple[Any, ...]:
        kind = type(value)
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        elif callable(value):
            self.callables.append(value)
        self.modules.add(module_of(kind))
        if is_generator(value):
            return "generator", kind.__name__
        if any(base.__name__ == "CDLL" for base in kind.__mro__):
            self.is_opaque = True
            return "library", value._name
        if isinstance(value, staticmethod | classmethod):
            return kind.__name__, value.__func__
        if isinstance(value, property):
            return "property", value.fget, value.fset
        is_callable_object = callable(value) and not isinstance(value, type | FunctionType)
        if is_callable_object and not is_users_code(kind):
            wrapped = getattr(value, "__wrapped__", None)
            if isinstance(wrapped, FunctionType):
                return "wrapper", kind.__name__, wrapped
        if kind.__name__ == "memmap":  # It may be larger than memory.
            self.is_opaque = True
            return "memmap", str(value.filename), value.offset, value.shape, value.dtype.str
        if kind.__name__ == "ndarray" and value.dtype.names:  # Padding holds anything.
            return "records", [(name, value[name]) for name in value.dtype.names]
        for base in kind.__mro__:
            if base.__name__ in _ESSENTIALS and not is_users_code(base):
                return kind, _ESSENTIALS[base.__name__](value)
        described = super()._describe(value)
        return _without_cached(described, value) if described[0] == "dataclass" else described

    def _describe_function(self, function: FunctionType) -> tuple[Any, ...]:
        if not is_users_code(function):
            return super()._describe_function(function)
        return qualified_name(function), function.__code__, bound_values(function)

    def _describe_by_reduction(self, value: Any) -> tuple[Any, ...]:
        described = super()._describe_by_reduction(value)
        kind = type(value)
        if described[0] == "opaque":
            self.is_opaque = True
        elif described[0] == "object":
            package = module_of(kind).partition(".")[0]
            if is_users_code(kind):
                return _without_cached(described, value)
            if package not in (*sys.stdlib_module_names, "numpy"):
                self.unstable = self.unstable or (None if package in _STABLE else kind.__name__)
                # The order of a library's attributes depends on how the object was used.
                kept_order, self._keeps_order = self._keeps_order, False
                try:
                    return (self.encode(described),)
                finally:
                    self._keeps_order = kept_order
        return described


def _without_cached(described: tuple[Any, ...], owner: object) -> tuple[Any, ...]:
    """Leaves out of an object's state what a `cached_property` has filled in."""
    members = (item for base in type(owner).__mro__ for item in vars(base).items())
    cached = {name for name, each in members if type(each) is functools.cached_property}
    if not cached or type(state := described[-1]) is not dict:
        return described
    cached -= top_level(script_source()).assigned
    kept = {name: value for name, value in state.items() if name not in cached}
    return (*described[:-1], kept) if kept else described[:-1]
