"""The user's own modules: saving them with a submission, and importing the saved copies."""

from __future__ import annotations

import functools
import importlib.util
import linecache
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple

import msgspec

from hpcdispatch.errors import UsageError
from hpcdispatch.tasks.bytecode import imports, nested, outline

_INSTALLED = [Path(sysconfig.get_path("stdlib")), Path(__file__).parent.parent]


class Source(NamedTuple):
    file: str
    text: bytes

    def package(self, name: str) -> str:
        return name if Path(self.file).stem == "__init__" else name.rpartition(".")[0]

    def compile(self) -> CodeType:
        return compile(self.text, self.file, "exec", dont_inherit=True)


@functools.cache
def is_installed(location: str) -> bool:
    """Whether a path is part of Python or of an installed package, as opposed to the user's."""
    path = Path(location)
    return (
        not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        or any(path.is_relative_to(root) for root in _INSTALLED)
        or path.match("python3*.zip")
    )


def is_own(module: str | None) -> bool:
    """Whether a loaded module is the user's script or notebook, or one of their source files."""
    return module == "__main__" or _is_own_source(_spec_of(sys.modules.get(module or "")))


def _spec_of(module: object) -> ModuleSpec | None:
    if not issubclass(type(module), ModuleType):
        return None
    # Not getattr, which would make a lazy module load itself.
    spec: ModuleSpec | None = object.__getattribute__(module, "__dict__").get("__spec__")
    return spec


def _is_own_source(spec: ModuleSpec | None) -> bool:
    return bool(
        spec and spec.origin and spec.origin.endswith(".py") and not is_installed(spec.origin)
    )


@functools.lru_cache(maxsize=256)
def _outlines(source: Source) -> list[object]:
    return list(map(outline, nested(source.compile())))


def own_import_path() -> list[str]:
    folders = [str(Path(entry).absolute()) for entry in sys.path]
    return [folder for folder in dict.fromkeys(folders) if not is_installed(folder)]


def _find(name: str) -> ModuleSpec | None:
    """Where a module is, without importing it or its packages."""
    if spec := _spec_of(sys.modules.get(name)):
        return spec
    package, _, _ = name.rpartition(".")
    with suppress(ImportError, ValueError, KeyError):
        if not package:
            return importlib.util.find_spec(name)
        if (outer := _find(package)) and outer.submodule_search_locations:
            return PathFinder.find_spec(name, list(outer.submodule_search_locations))
    return None


class OwnModules:
    """Reads each module once for each time that it is loaded, as Python itself does."""

    def __init__(self) -> None:
        self._read: dict[str, tuple[object, Source, set[str]]] = {}

    def source(self, name: str) -> Source | None:
        """A module's source if it is the user's own, whether or not it has been imported."""
        spec = _find(name) if name != "__main__" else None
        if not (spec and spec.origin and _is_own_source(spec)):
            return None
        load = _spec_of(sys.modules.get(name))
        if load is None or name not in self._read or self._read[name][0] is not load:
            try:
                source = Source(str(Path(spec.origin).absolute()), Path(spec.origin).read_bytes())
                self._read[name] = load, source, imports(source.compile(), source.package(name))
            except (OSError, SyntaxError):
                return None  # If a task does import it, the task gets to see this error.
        return self._read[name][1]

    def check_unedited(self, name: str, function: FunctionType) -> None:
        """Slots get the file's text, so that must be the text from which the function came."""
        spec, code = _spec_of(sys.modules.get(name)), function.__code__
        # Other loaders, like pytest's, compile something else than the text.
        if not (spec and type(spec.loader) is SourceFileLoader and (source := self.source(name))):
            return
        if code.co_filename == source.file and outline(code) not in _outlines(source):
            raise UsageError(
                f"{source.file} was edited after it was imported, so {function.__name__} would not "
                "be the same in a job as here. Reload the module or restart Python."
            )

    def save(self, imported_later: Iterable[str]) -> bytes:
        """All that are loaded, and all that those or the given names would import."""
        todo = {name for name in list(sys.modules) if is_own(name)}.union(imported_later)
        seen, sources = set(todo), {}
        while todo:
            if source := self.source(name := todo.pop()):
                sources[name] = source
                todo |= self._read[name][2] - seen
                seen |= todo
        return msgspec.msgpack.encode(sources, order="sorted")


class SavedModules(MetaPathFinder):
    """Imports the modules that `OwnModules.save` gave, as if from their original files."""

    def __init__(self, saved: bytes | memoryview) -> None:
        self._sources = msgspec.msgpack.decode(saved, type=dict[str, Source])

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not (source := self._sources.get(name)):
            return None
        return importlib.util.spec_from_file_location(
            name, source.file, loader=_SavedLoader(name, source)
        )


class _SavedLoader(SourceFileLoader):
    def __init__(self, name: str, source: Source) -> None:
        super().__init__(name, source.file)
        self._source = source

    def get_code(self, name: str) -> CodeType:
        # Tracebacks then show the lines that ran, not those that the file holds today.
        lines = importlib.util.decode_source(self._source.text).splitlines(keepends=True)
        linecache.cache[self.path] = len(self._source.text), None, lines, self.path
        return self._source.compile()
