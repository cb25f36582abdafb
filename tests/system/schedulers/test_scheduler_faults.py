"""Schedulers that fail, hang, lie, limit and forget, played by wrappers of the real commands."""

import os
from pathlib import Path

import pytest

import hpcdispatch as hd

import pbs_standin
import work
from helpers import (
    SUBMIT,
    calls,
    cli,
    finished,
    job_ids,
    results,
    shadow,
    squares,
    start_cli,
    status,
    wait_for,
    wait_to_hear,
)

POLL = {"slurm": "squeue", "pbs": "qstat"}
CANCEL = {"slurm": "scancel", "pbs": "qdel"}
HOLD = {"slurm": "--hold", "pbs": "-h"}


def test_failed_polls_change_nothing(batch, capsys):
    shadow(SUBMIT[batch.kind], f'real {HOLD[batch.kind]} "$@"')
    with hd.Dispatcher("run", batch.scheduler(poll_interval=0.5)) as d:
        d.submit(work.square, 3)
        wait_for(lambda: job_ids() and status()["jobs"][0]["reason"])
        shadow(POLL[batch.kind], "echo 'Socket timed out on send/recv' >&2; exit $((call % 2))")
        wait_for(lambda: len(calls(POLL[batch.kind])) > 4)
        assert (len(calls(SUBMIT[batch.kind])), len(job_ids("pending"))) == (1, 1)
        shadow(POLL[batch.kind], 'real "$@"')
        d.cancel()
    assert "Socket timed out" in capsys.readouterr().err


def test_a_hanging_poll_holds_up_no_task(batch):
    shadow(
        POLL[batch.kind],
        'in_job || [[ $1 == --version ]] || until [ -e polled ]; do sleep 0.2; done; real "$@"',
    )
    with hd.Dispatcher("run", batch.scheduler(max_jobs=1)) as d:
        values = d.map(work.gated, range(5))
        wait_for(lambda: any("--version" not in call for call in calls(POLL[batch.kind])))
        work.open_gate()
        assert list(values) == squares(5)
        Path("polled").touch()


@pytest.mark.parametrize("then", ["exit 1", "sleep 1000"])
def test_a_job_that_was_queued_in_spite_of_the_answer_is_adopted(batch, then):
    shadow(SUBMIT[batch.kind], f'real "$@" >/dev/null; {then}')
    with hd.Dispatcher("run", batch.scheduler(max_jobs=1, setup="sleep 6")) as d:
        assert list(d.map(work.square, range(5))) == squares(5)
    assert (len(calls(SUBMIT[batch.kind])), len(job_ids()), batch.queued()) == (1, 1, [])


def test_a_job_that_the_scheduler_forgot_is_replaced(slurm):
    shadow("sbatch", 'if (( call == 1 )); then echo 987654; else real "$@"; fi')
    with hd.Dispatcher("run", slurm.scheduler()) as d:
        assert d.submit(work.square, 3).result() == 9
    assert "no longer known" in status()["jobs"][0]["reason"]


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("own_slurm", {"partition": "short", "walltime": "1h"}, "PartitionTimeLimit"),
        ("own_slurm", {"directives": ["--hold"]}, "JobHeld"),
        ("pbs", {"cores": 99999}, "Can Never Run"),
        ("pbs", {"directives": ["-h"]}, "held"),
    ],
)
def test_a_job_that_can_never_start_is_explained_and_not_repeated(
    request, capsys, kind, options, reason
):
    site = request.getfixturevalue(kind)
    with hd.Dispatcher("run", site.scheduler(**options)) as d:
        d.submit(work.square, 3)
        wait_to_hear(capsys, f"by itself: {reason}")
        wait_for(lambda: reason in status()["jobs"][0]["reason"])
        d.cancel()
    assert (len(job_ids()), site.queued()) == (1, [])


def test_two_hundred_jobs_are_polled_and_cancelled_together(own_slurm):
    shadow("squeue", 'real "$@"; sleep 1')  # So that a poll is likely to overlap the cancel.
    shadow("scancel", 'sleep 2; real "$@"')
    flags = own_slurm.flags(max_jobs=200, directive="--hold")
    cli(f"submit run WORK:square --grid i=1:200 --detach {flags}")
    wait_for(lambda: calls("squeue") and calls("squeue")[-1].count(",") == 199)
    assert all("--jobs=" in call for call in calls("squeue"))
    cli("cancel run")
    assert [len(call.split()) for call in calls("scancel")] == [200]
    assert own_slurm.queued() == []


def test_a_job_that_survives_a_cancel_leaves_as_soon_as_it_starts(own_slurm):
    shadow("scancel", "exit 0")
    cli(f"submit run WORK:square --grid i=1 --detach {own_slurm.flags(directive='--hold')}")
    [job] = job_ids()
    cancel = start_cli("cancel run")
    wait_for(lambda: calls("scancel"))
    own_slurm.command("scontrol", "release", job)
    finished(cancel)
    assert (own_slurm.queued(), work.noted("start")) == ([], [])
    assert not list(Path("run/jobs").glob("*/*.journal")), "its runner started"


def test_the_users_environment_and_the_sites_banners_mean_nothing(own_slurm, monkeypatch):
    stale = {
        "SLURM_JOB_ID": "1",
        "SLURM_MEM_PER_CPU": "99",
        "SLURM_CPU_BIND": "mask_cpu:0xF0",
        "SLURM_NTASKS": "64",
        "SBATCH_ARRAY_INX": "0-3",
        "SBATCH_WAIT": "1",
        "SBATCH_PARTITION": "nope",
        "SQUEUE_PARTITION": "short",
        "SCANCEL_PARTITION": "short",
    }
    for command in ("sbatch", "squeue"):
        shadow(
            command, 'echo "*** Quota: 12 of 100 ***"; echo "Maintenance on 3 May" >&2; real "$@"'
        )
    with monkeypatch.context() as patch:
        for name, value in stale.items():
            patch.setenv(name, value)
        with hd.Dispatcher("run", own_slurm.scheduler(nodes=2, memory="1G", partition="main")) as d:
            seen = d.submit(lambda: dict(os.environ)).result()
    assert seen["SLURM_CONF"] == os.environ["SLURM_CONF"]
    assert seen.keys().isdisjoint(["SLURM_MEM_PER_CPU", "SLURM_ARRAY_TASK_ID"])
    assert (len(job_ids()), own_slurm.queued()) == (1, [])


def test_a_command_prefix_comes_before_every_command(batch):
    shadow("remote", 'eval "$*"')  # As ssh does, it has a shell read the words again.
    flags = batch.flags(command_prefix="remote", directive=HOLD[batch.kind])
    cli(f"submit run WORK:square --grid i=1 --detach {flags}")
    cli("cancel run")
    used = {call.split()[0] for call in calls("remote")}
    assert used == {SUBMIT[batch.kind], POLL[batch.kind], CANCEL[batch.kind]}


def test_a_pbs_server_that_is_down_or_full_is_waited_for(standin, capsys):
    pbs_standin.configure(standin, down=True)
    shadow("qsub", 'real "$@"')
    shadow("qselect", 'real "$@"')
    with hd.Dispatcher("run", hd.PBS(poll_interval=1)) as d:
        d.map(work.square, range(3))
        wait_for(lambda: calls("qselect"))
        pbs_standin.configure(standin, history=True, max_queued=1)
    assert (results(), len(job_ids())) == (squares(3), 1)
    assert "cannot connect to server" in capsys.readouterr().err
