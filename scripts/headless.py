"""Chromium without a screen, and without its calls home."""

import os
import subprocess
import tempfile

_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --hide-scrollbars"
)


def chromium(*arguments):
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        argv = ["chromium", *_FLAGS.split(), *as_root, f"--user-data-dir={profile}", *arguments]
        return subprocess.run(argv, capture_output=True, text=True, check=True, timeout=180).stdout
