"""Settings of the interpreter and the kernel, for processes that are all ours."""

import gc
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def allow_many_files() -> None:
    """Raise the limit on open files. Each slot and each node takes a few, and 1,024 run out."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def block_heavy_imports() -> None:
    """Block imports of NumPy and the like, in a process that never runs the user's code."""
    # Engines import these wherever they are installed, for half a second and 100 MB.
    sys.modules.update(dict.fromkeys(("numpy", "pandas", "pyarrow")))  # type: ignore[arg-type]


def collect_rarely() -> None:
    """Collect garbage less often. By default it takes 40% of the time to replay a large run."""
    gc.set_threshold(100_000, 50, 100)


@contextmanager
def without_colours() -> Iterator[None]:
    """Hide rich while structlog is imported, which would spend 0.1 s on loading it."""
    sys.modules["rich"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["rich"]
