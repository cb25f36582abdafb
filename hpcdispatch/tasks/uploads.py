"""Copying `upload_files` into the run."""

import os
import shutil
from pathlib import Path

from xxhash import xxh3_128

from hpcdispatch.errors import UsageError
from hpcdispatch.tasks.stamps import stamp


def upload(paths: list[Path], uploads: Path) -> str:
    """Copy them into a folder that is named by their content. Returns that name."""
    try:
        names = b"\0".join(os.fsencode(path.name) for path in paths)
        name = xxh3_128(names + stamp(map(str, paths))).hexdigest()
        if not (uploads / name).exists():
            draft = uploads / f".{os.urandom(6).hex()}"
            draft.mkdir(parents=True)
            for path in paths:
                (shutil.copytree if path.is_dir() else shutil.copy)(path, draft / path.name)
            try:
                draft.rename(uploads / name)
            except OSError:  # Another client was quicker.
                shutil.rmtree(draft)
    except OSError as error:
        raise UsageError(f"upload_files cannot be copied: {error}. Check the paths.") from None
    return name
