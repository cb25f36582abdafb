"""A Dispatcher that takes its options from a profile."""

import os
from pathlib import Path

import pytest

import hpcdispatch as hd


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def test_a_dispatcher_takes_a_profile_by_name():
    profile = 'scheduler = "local"\ncores = 1\nenv = {A = "b"}\ntime-limit = "1h"'
    write("hpcdispatch.toml", f"[mine]\n{profile}")
    with hd.Dispatcher("run", "mine") as d:
        value, left = d.submit(lambda: (os.environ["A"], hd.current_task().time_left)).result()
    assert value == "b"
    assert left <= 3600
    with pytest.raises(ValueError, match="Did you mean 'mine'"):
        hd.Dispatcher("run", "mien")
