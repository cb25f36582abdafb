"""What a job's `setup` rests on, beside its text."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from hpcdispatch.tasks import reads
from hpcdispatch.tasks.inputs.named_files import Named
from hpcdispatch.variables import is_compared

#: Activating an environment sets these anew, whatever the submitter had.
_OF_AN_ACTIVATION = re.compile("CONDA_.*|VIRTUAL_ENV|EBROOT.*")


def read_by_setup(
    setup: Sequence[str], env: Mapping[str, str], directory: str
) -> tuple[dict[str, str], dict[str, str]]:
    """Digests of the scripts that it sources or runs, and of the variables that its lines name."""
    text = "\n".join(setup)
    named = Named({**os.environ, **env}, directory).line(text)
    files = {}
    for path in sorted(named.code):
        with suppress(OSError):
            if status := reads.status_of(path):
                name = ascii(os.path.relpath(path, directory))[1:-1]
                files[name] = reads.content(reads.Kind.CODE, path, status).hex()
    variables = {
        name: reads.variable_value(os.environ.get(name)).hex()
        for name in sorted(named.variables - env.keys())
        if re.search(rf"\$\{{?{name}\b", text) and not re.search(rf"\b{name}=", text)
        if is_compared(name) and not _OF_AN_ACTIVATION.fullmatch(name)
    }
    return files, variables
