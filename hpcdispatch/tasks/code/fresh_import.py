"""Importing the user's modules in a new process, to learn what the import alone puts in them."""

import importlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hpcdispatch.errors import UsageError
from hpcdispatch.processes import Child, our_module
from hpcdispatch.tasks.code.modules import SavedModules, adopt_import_path, import_saved
from hpcdispatch.tasks.inputs.listeners import Listeners
from hpcdispatch.tasks.inputs.tracker import ReadTracker
from hpcdispatch.tasks.patches import Outline, Outliner
from hpcdispatch.tasks.reads import Kind, Read

#: A module, and one of its globals.
Place = tuple[str, str]
#: Set in that process, so that a module which submits tasks as it is imported starts no more.
IN_FRESH_IMPORT = "HPCDISPATCH_FRESH_IMPORT"
_TELL_AFTER, _GIVE_UP_AFTER = 15, 900


class ImportRequest(NamedTuple):
    saved: bytes
    path: tuple[str, ...]
    directory: str
    argv: tuple[str, ...]
    #: To import, in this order.
    modules: tuple[str, ...]
    places: frozenset[Place]


class FreshImport(NamedTuple):
    outlines: dict[Place, Outline]
    #: The modules whose import raised.
    failed: set[str]
    #: The files and folders that the imports read.
    reads: list[Read]


def import_fresh(
    request: ImportRequest, environ: dict[str, str], tell: Callable[[str], None]
) -> FreshImport:
    with tempfile.TemporaryDirectory(prefix="hpcdispatch-") as folder:
        Path(folder, "request").write_bytes(pickle.dumps(tuple(request)))
        child = Child(
            our_module("tasks.code.fresh_import"),
            cwd=folder,
            env={**environ, IN_FRESH_IMPORT: "1"},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        try:
            _wait(child.process, ", ".join(request.modules[-3:]), tell)
        finally:
            child.kill()
        with suppress(FileNotFoundError, EOFError):
            return FreshImport(*pickle.loads(Path(folder, "reply").read_bytes()))
    return FreshImport({}, set(request.modules), [])


def _wait(process: subprocess.Popen[bytes], modules: str, tell: Callable[[str], None]) -> None:
    with suppress(subprocess.TimeoutExpired):
        process.wait(_TELL_AFTER)
        return
    tell(f"Importing {modules} in a new process, to see what has been changed since the import.")
    try:
        process.wait(_GIVE_UP_AFTER)
    except subprocess.TimeoutExpired:
        raise UsageError(
            f"Importing {modules} in a new process has not ended in {_GIVE_UP_AFTER} s, "
            'and each job would do the same. Put the work under `if __name__ == "__main__":`.'
        ) from None


def _main() -> None:
    folder = Path.cwd()
    request = ImportRequest(*pickle.loads((folder / "request").read_bytes()))
    os.chdir(request.directory)
    adopt_import_path(request.path)
    sys.argv[:] = request.argv
    import_saved(SavedModules(request.saved), folder / "cache")
    tracker = ReadTracker(str(folder))
    Listeners(tracker).install()
    tracker.begin(request.directory)
    for module in request.modules:
        with suppress(BaseException):
            importlib.import_module(module)
    failed = {*request.modules} - sys.modules.keys()
    reads = [read for read in tracker.collect().seen if read.kind is not Kind.VARIABLE]
    outliner, outlines = Outliner(), {}
    for module, name in request.places:
        if name in (namespace := getattr(sys.modules.get(module), "__dict__", {})):
            outlines[module, name] = outliner.outline(namespace[name])
    (folder / "reply").write_bytes(pickle.dumps((outlines, failed, reads)))


if __name__ == "__main__":
    _main()
    os._exit(0)  # The modules' exit handlers are for the process that the user started.
