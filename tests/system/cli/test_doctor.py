"""Each step of `doctor`, passing and failing."""

import shlex
import sys
from pathlib import Path

import pytest

import pbs_standin
from helpers import cli, shadow, wait_for


def marks(output):
    return [line.split()[0] for line in output.splitlines() if not line.startswith(" ")]


def test_a_working_site_passes_and_nothing_is_left(batch):
    output = cli(f"doctor {batch.flags(cores=2, memory='2G', walltime='10m')}").stdout
    assert marks(output) == ["ok"] * 6
    for row in ("cores: asked for 2, got 2", "asked for 2.0G, got 2.0G", "asked for 10m, got 10m"):
        assert row in output
    assert not list(Path().glob("hpcdispatch-doctor-*"))


def test_a_job_that_gets_something_else_is_shown_beside_what_was_asked_for(own_slurm):
    shadow("sbatch", 'real "$@" --time=5')
    output = cli(f"doctor {own_slurm.flags(queue='lean', memory='1000M')}").stdout
    assert marks(output) == ["ok"] * 4 + ["note", "ok"]
    assert "cores: asked for 1, got 5; tasks use 1" in output
    assert "time: asked for 1h, got 5m" in output


def test_a_limit_on_queued_jobs_is_not_taken_for_a_node_that_may_not_submit(standin):
    pbs_standin.configure(standin, max_queued=1)
    output = cli("doctor --scheduler pbs --poll-interval 2s").stdout
    assert "The node may submit, but the queue takes no further job" in output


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
        ("--manager job", NO_SUBMITTING, 5, "not from here"),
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
