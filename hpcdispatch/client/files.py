"""Parameters from the names of files."""

from hpcdispatch.client.location import Name, locate, remote_name
from hpcdispatch.options import checked, text
from hpcdispatch.tasks.params.patterns import matching_rows


def files(pattern: Name, *, remote_python: str | None = None) -> list[dict[str, str]]:
    """A dict for each file or folder that matches, in sorted order, for `parameter_sweep`.

    Each `{name}` stands for a part of a name, and gives that text: `files("reads/{id}_R1.fq")`.
    A pattern may be `host:path`.
    """
    if not (remote := remote_name(pattern)):
        return matching_rows(checked("pattern", text, pattern))
    path = remote.path if remote.path.startswith(("/", "~")) else f"~/{remote.path}"
    return locate(f"{remote.host}:", remote_python).call(matching_rows, path)
