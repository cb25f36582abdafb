"""A Ray that is missing or too old is refused."""

import pytest

import hpcdispatch as hd

from helpers import (
    finished,
    script,
)


def test_an_old_ray_is_refused(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda _: "2.9.3")
    with pytest.raises(ValueError, match=r"needs Ray 2\.55 or later, and 2\.9\.3 is installed"):
        hd.Dispatcher("run", hd.Local(), backend="ray")


def test_without_the_extra_the_error_gives_the_install_line():
    source = (
        "import sys, hpcdispatch as hd; sys.modules['ray'] = None\n"
        "hd.Dispatcher('run', hd.Local(), backend='ray')"
    )
    assert "pip install 'hpcdispatch[ray]'" in finished(script(source), expect=1).stderr
