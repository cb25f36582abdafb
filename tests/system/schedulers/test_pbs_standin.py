"""The stand-in PBS answers as the recorded OpenPBS did."""

import re
import subprocess
from pathlib import Path

import pytest

import pbs_standin
from helpers import output_of, transcript, wait_for


def submit(script, *flags):
    Path("job.pbs").write_text(script)
    return output_of("qsub", *flags, "job.pbs").strip()


def await_end(job):
    wait_for(lambda: job not in output_of("qselect"))


def attributes(listing):
    return dict(re.findall(r"^    (\S+) = (.*)$", listing, re.MULTILINE))


@pytest.mark.parametrize(
    ("name", "server"),
    [
        ("qstat-version", {}),
        ("qstat-plain-unknown", {}),
        ("qdel-unknown", {}),
        ("qsub-reject-unknown-queue", {}),
        ("qsub-reject-crlf", {}),
        ("qsub-reject-select-with-mem", {}),
        ("qsub-reject-unknown-resource", {}),
        ("qsub-server-down", {"down": True}),
        ("qstat-plain-server-down", {"down": True}),
        ("qdel-server-down", {"down": True}),
    ],
)
def test_the_same_command_gets_the_same_reply(standin, name, server):
    recorded = transcript(f"openpbs/{name}")
    pbs_standin.configure(standin, **server)
    Path("job.pbs").write_bytes((recorded["script"] or "").encode())
    reply = subprocess.run(recorded["argv"], capture_output=True, text=True)
    assert (reply.returncode, reply.stdout, reply.stderr) == tuple(
        recorded[part] for part in ("exit", "stdout", "stderr")
    )


def test_a_running_job_is_listed_alike_and_history_is_off(standin):
    size = "select=1:ncpus=1:mem=100mb,walltime=00:10:00"
    job = submit(f"#!/bin/bash\n#PBS -N demo\n#PBS -l {size}\nsleep 600\n")
    assert f"{job}\n" == transcript("openpbs/qsub-ok")["stdout"]
    wait_for(lambda: "job_state = R" in output_of("qstat", "-f", job))
    recorded = attributes(transcript("openpbs/qstat-plain-wide-R")["stdout"])
    assert attributes(output_of("qstat", "-f", "-w", job)).items() <= recorded.items()
    with_history = subprocess.run(["qstat", "-x", "-f", job], capture_output=True, text=True)
    assert with_history.stderr == transcript("openpbs/qstat-json-x-history-off-running")["stderr"]
    output_of("qdel", job)
    await_end(job)


def test_the_walltime_kill(standin, folder):
    recorded = transcript("openpbs/observe-output-walltime")
    pbs_standin.configure(standin, history=True)
    job = submit(recorded["script"], "-o", f"{folder}/")
    await_end(job)
    said = re.sub(r"walltime \d+", "walltime 12", Path(f"{job}.OU").read_text())
    assert set(said.splitlines()) - {"Terminated"} == set(recorded["stdout"].splitlines()) - {
        "Terminated"
    }
    ended = attributes(output_of("qstat", "-x", "-f", job))
    assert (ended["job_state"], ended["substate"], ended["Exit_status"]) == ("F", "93", "-29")


def test_a_job_gets_no_more_of_an_environment_than_a_real_one(standin, folder):
    recorded = transcript("openpbs/observe-environment")
    await_end(submit(recorded["script"], "-o", f"{folder}/out"))
    ours = Path("out").read_text()
    names = [set(re.findall(r"^(\w+)=", text, re.MULTILINE)) for text in (ours, recorded["stdout"])]
    assert {"PBS_JOBID", "NCPUS"} <= names[0] <= names[1]
    assert f"cwd={standin} " in ours
    assert "umask=0077" in ours


def test_pbsdsh_passes_on_no_export_and_no_status(standin, folder):
    task = "echo NODENUM=$PBS_NODENUM FROM_SCRIPT=$FROM_SCRIPT PATH=$PATH; exit 3"
    script = (
        f"#!/bin/bash\nexport FROM_SCRIPT=1\npbsdsh -n 1 -- /bin/bash -c '{task}'\necho exit $?\n"
    )
    await_end(submit(script, "-l", "select=2:ncpus=1,place=scatter", "-o", f"{folder}/out"))
    first, *rest = Path("out").read_text().splitlines()
    recorded = transcript("openpbs/observe-multinode")["stdout"]
    assert first == "NODENUM=1 FROM_SCRIPT= PATH=/bin:/usr/bin"
    assert set(first.split()) <= set(recorded.split())
    assert "\n".join(["== pbsdsh, task exits 3", *rest]) in recorded
