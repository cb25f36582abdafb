"""Digests of the files that tasks read."""

import time

from hpcdispatch.tasks.reads import Kind, content


def test_a_new_file_is_read_again_if_the_file_servers_clock_is_a_second_behind(tmp_path):
    path = tmp_path / "config"
    path.write_text("a")
    tick = (time.time_ns() - 10**9) | 1  # Both writes fall into it.
    status = 1, tick, tick
    first = content(Kind.FILE, str(path), status)
    path.write_text("b")
    assert content(Kind.FILE, str(path), status) != first
