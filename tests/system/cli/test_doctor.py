"""Each step of `doctor`, passing and failing."""

import shlex
import sys
from pathlib import Path

import pytest

from helpers import cli, shadow, wait_for


def marks(output):
    return [line.split()[0] for line in output.splitlines() if not line.startswith(" ")]


def test_a_working_site_passes_and_nothing_is_left(batch):
    assert marks(cli(f"doctor {batch.flags()}").stdout) == ["ok"] * 5
    assert not list(Path().glob("hpcdispatch-doctor-*"))


NO_SUBMITTING = 'in_job && { echo "not from here" >&2; exit 1; }; real "$@"'
BARE_PYTHON = shlex.join([sys.executable, "-S"])
NO_FOLDER = "sed 's|HPCDISPATCH_JOB=/|HPCDISPATCH_JOB=/proc/|' | real \"$@\""


@pytest.mark.parametrize(
    ("flags", "sbatch", "passed", "remedy"),
    [
        ("--queue none", None, 0, "invalid partition"),
        ("--queue short", None, 1, "PartitionTimeLimit"),
        ("", NO_FOLDER, 1, "does not see that folder"),
        (f"--python {shlex.quote(BARE_PYTHON)}", None, 2, "No module named"),
        ("--manager job", NO_SUBMITTING, 4, "not from here"),
    ],
    ids=["header", "start", "folder", "python", "submitting"],
)
def test_a_failing_step_comes_with_its_remedy(own_slurm, flags, sbatch, passed, remedy):
    if sbatch:
        shadow("sbatch", sbatch)
    output = cli(f"doctor {own_slurm.flags()} {flags}", expect=1).stdout
    assert marks(output) == ["ok"] * passed + ["FAIL", "note"]
    assert remedy in output
    [run] = Path().glob("hpcdispatch-doctor-*")
    if "--manager job" in flags:  # Such a manager cannot wait for the end of its own job.
        wait_for(lambda: not own_slurm.queued(run), timeout=60)
    assert own_slurm.queued(run) == []
