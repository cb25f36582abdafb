"""Durations and sizes."""

from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hpcdispatch as hd
from hpcdispatch.units import format_duration


@pytest.mark.parametrize(
    ("walltime", "seconds"),
    [
        ("90s", 90),
        ("30m", 1800),
        ("1d12h", 129600),
        ("1.5h", 5400),
        (" 2 Hours ", 7200),
        ("1h 30min", 5400),
        ("100:00:01", 360001),
        ("2-03:00:00", 183600),
        (timedelta(hours=1), 3600),
    ],
)
def test_durations(walltime, seconds):
    assert hd.SLURM(walltime=walltime).walltime == seconds


@pytest.mark.parametrize(
    "walltime", [30, "30", "1:30", "0s", "-1h", "1h30", "", "1x", "1:99:00", "9999d", True]
)
def test_bad_walltimes(walltime):
    with pytest.raises(hd.DispatchError, match="walltime="):
        hd.SLURM(walltime=walltime)


def test_an_interval_may_be_plain_seconds():
    assert [hd.SLURM(poll_interval=value).poll_interval for value in (5, "5", 0.5)] == [5, 5, 0.5]


@given(st.integers(1, 10**8))
def test_a_duration_reads_back(seconds):
    assert hd.SLURM(walltime=format_duration(seconds)).walltime == seconds


@given(st.text("0123456789:-.dhms "))
def test_any_text_is_a_duration_or_gets_a_message(text):
    try:
        assert hd.SLURM(walltime=text).walltime > 0
    except hd.DispatchError as error:
        assert repr(text) in str(error)


def test_sizes_are_binary():
    sizes = ["2G", "2gb", "2 GiB", "1.5G", "500M", "1T", "1k"]
    assert [hd.SLURM(memory=size).memory for size in sizes] == [2048] * 3 + [1536, 500, 2**20, 1]
