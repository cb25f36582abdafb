"""What a machine has of the modules that do not travel with a task."""

import platform
from collections.abc import Collection
from typing import NamedTuple

from hpcdispatch.tasks import reads
from hpcdispatch.tasks.code.modules import extension_file, package_with


class Installation(NamedTuple):
    #: Of Python, and of each package.
    versions: dict[str, str]
    #: A digest of each compiled module of the user's.
    extensions: dict[str, bytes]
    #: The packages that the code needs, and that only the client's machine has.
    missing: Collection[str] = ()


def installation_of(modules: Collection[str]) -> Installation:
    packages = filter(None, map(package_with, sorted(modules)))
    versions = {each.name: each.version for each in packages if not each.is_local}
    extensions = {
        module: reads.content(reads.Kind.FILE, file, status)
        for module in modules
        if (file := extension_file(module)) and (status := reads.status_of(file))
    }
    return Installation({"Python": platform.python_version(), **versions}, extensions)
