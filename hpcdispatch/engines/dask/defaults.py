"""Dask without the user's configuration, which is meant for their own clusters."""

import os
import sys


def use_defaults() -> None:
    """Call this before `distributed` is imported, which acts on the configuration at once."""
    if "dask" in sys.modules:  # A `JobManager` in a program that uses Dask itself.
        return
    # Importing Dask reads the files in these places, and fails if one is malformed.
    names = ("HOME", "DASK_CONFIG", "DASK_ROOT_CONFIG")
    saved = {name: os.environ[name] for name in names if name in os.environ}
    os.environ.update(dict.fromkeys(names, os.devnull))
    try:
        import dask.config
    finally:
        for name in set(names) - saved.keys():
            del os.environ[name]
        os.environ.update(saved)
    dask.config.refresh(paths=[], env={})
