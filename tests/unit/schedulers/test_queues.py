"""The adapters, on replies recorded from Slurm 22.05 and OpenPBS 23.06."""

import json
import math
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hpcdispatch as hd
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import JobEnd, JobState
from hpcdispatch.schedulers.commands import CommandOutput
from hpcdispatch.schedulers.pbs import PbsQueue
from hpcdispatch.schedulers.queue import QueueError, RefusedError
from hpcdispatch.schedulers.slurm import SlurmQueue

from helpers import calls, shadow, transcript


class Playback:
    def __init__(self, *replies):
        self.replies = [transcript(each) if isinstance(each, str) else each for each in replies]
        self.asked = []

    def run(self, *argv, **_):
        self.asked.append(" ".join(argv))
        reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        return CommandOutput(
            argv, reply.get("exit", 0), reply.get("stdout", ""), reply.get("stderr", "")
        )


def queue_for(name, *more):
    commands = Playback(name, *more)
    return SlurmQueue(commands, None) if "slurm/" in name else PbsQueue(commands, is_torque=False)


@pytest.mark.parametrize(
    ("name", "job_id"),
    [
        ("slurm/sbatch-parsable", "53"),
        ("slurm/sbatch-parsable-warning", "51"),
        ("slurm/sbatch-parsable-cluster", "22;facts-acct"),
        ("openpbs/qsub-ok", "0.pbsserver"),
    ],
)
def test_a_submissions_id(name, job_id):
    assert queue_for(name).submit("name", "", None, []).id == job_id


@pytest.mark.parametrize(
    ("name", "is_final"),
    [
        ("slurm/sbatch-bad-partition", True),
        ("slurm/sbatch-bad-account", True),
        ("slurm/sbatch-qos-max-wall", True),
        ("slurm/sbatch-unknown-option", True),
        ("slurm/sbatch-qos-max-submit", False),
        ("slurm/sbatch-assoc-max-submit", False),
        ("slurm/sbatch-maxjobcount", False),
        ("slurm/sbatch-controller-down", False),
        ("slurm/sbatch-controller-paused", False),
        ("openpbs/qsub-reject-unknown-queue", True),
        ("openpbs/qsub-reject-walltime-over-max", True),
        ("openpbs/qsub-reject-max-queued", False),
        ("openpbs/qsub-reject-max-queued-server", False),
        ("openpbs/qsub-server-down", False),
    ],
)
def test_which_refusals_are_final(name, is_final):
    with pytest.raises(QueueError) as refusal:
        queue_for(name).submit("name", "", None, [])
    assert isinstance(refusal.value, RefusedError) == is_final
    assert transcript(name)["stderr"].strip() in str(refusal.value)


@pytest.mark.parametrize(
    "queue", [SlurmQueue(Playback({}), None), PbsQueue(Playback({}), is_torque=False)]
)
def test_a_submission_that_succeeds_without_an_id_is_not_refused(queue):
    with pytest.raises(QueueError) as error:
        queue.submit("name", "", None, [])
    assert not isinstance(error.value, RefusedError)


@pytest.mark.parametrize(
    "name",
    [
        "slurm/squeue-controller-down",
        "slurm/squeue-one-id-controller-paused",
        "openpbs/qstat-plain-server-down",
        "openpbs/qselect-server-down",
    ],
)
def test_a_failed_query_is_never_an_empty_queue(name):
    with pytest.raises(QueueError):
        queue_for(name).poll(["1"])
    with pytest.raises(QueueError):
        queue_for(name).find("name")


@pytest.mark.parametrize(
    ("name", "job_id"),
    [
        ("slurm/squeue-purged-one", "1"),
        ("slurm/squeue-purged-several", "1"),
        ("openpbs/qstat-plain-unknown", "99999.pbsserver"),
        ("openpbs/qstat-plain-finished-history-on", "8.pbsserver"),
    ],
)
def test_a_forgotten_job(name, job_id):
    assert queue_for(name).poll([job_id])[job_id].end is JobEnd.FORGOTTEN


@pytest.mark.parametrize(
    "answer", ["42;c2", "Submitted batch job 42 on cluster c2", "Note 7\n42;c2\nBye"]
)
def test_the_cluster_is_kept_for_polling_and_cancelling(answer):
    commands = Playback(
        {"stdout": f"{answer}\n"}, {"stdout": "CLUSTER: c2\n42@RUNNING@None@n1@1@5:00@x\n"}
    )
    queue = SlurmQueue(commands, None)
    job_id = queue.submit("x", "", None, []).id
    assert queue.poll([job_id])[job_id].state is JobState.RUNNING
    queue.cancel([job_id])
    assert commands.asked[1].endswith("--jobs=42 --clusters=c2")
    assert commands.asked[2] == "scancel --clusters=c2 42"
    assert queue.find("x") == job_id


@pytest.mark.parametrize(
    ("header", "excluded"),
    [
        ("", "n1,n7"),
        ("#SBATCH --exclude=gpu[1-3]", "gpu[1-3],n1,n7"),
        ("#SBATCH -N 2 -x 'old1'", "old1,n1,n7"),
        ("#SBATCH --exclude=./bad-nodes", ""),
    ],
)
def test_hosts_to_avoid_are_added_to_those_that_the_user_excludes(header, excluded):
    commands = Playback({"stdout": "42\n"})
    SlurmQueue(commands, None).submit("x", f"#!/bin/bash\n{header}\n", None, ["n1", "n7"])
    assert commands.asked[0].partition("--exclude=")[2] == excluded


@pytest.mark.parametrize(("nodes", "host"), [("n1", "n1"), ("n[1-2]", ""), ("a,b", ""), ("", "")])
def test_a_job_on_one_host_names_it(nodes, host):
    queue = SlurmQueue(Playback({"stdout": f"1@FAILED@NonZeroExitCode@{nodes}@1@5:00@x\n"}), None)
    assert queue.poll(["1"])["1"].host == host


def test_slurm_jobs_that_will_not_start_by_themselves():
    rows = [row.split("|") for row in transcript("slurm/squeue-never-start")["stdout"].splitlines()]
    listing = "".join(
        f"{id_}@{state}@{reason}@@1@5:00@{name}\n" for id_, name, state, reason in rows
    )
    reports = SlurmQueue(Playback({"stdout": listing}), None).poll([row[0] for row in rows])
    stuck = {name for id_, name, _, _ in rows if reports[id_].is_stuck}
    assert stuck == {"depnever", "widetask", "held", "overtime", "overnodes", "overcpus"}


@given(
    st.from_regex(r"X[A-Z_]{0,9}", fullmatch=True) | st.sampled_from(["COMPLETING", "SUSPENDED"])
)
def test_a_state_that_we_do_not_know_is_live(state):
    slurm = SlurmQueue(Playback({"stdout": f"1@{state}@None@@1@5:00@x\n"}), None)
    pbs = PbsQueue(Playback({"stdout": f"Job Id: 1\n    job_state = {state}?\n"}), is_torque=False)
    assert JobState.ENDED not in (slurm.poll(["1"])["1"].state, pbs.poll(["1"])["1"].state)


@pytest.mark.parametrize(
    ("name", "state"),
    [
        ("qstat-plain-R", JobState.RUNNING),
        ("qstat-plain-wide-R", JobState.RUNNING),
        ("qstat-plain-wide-env-newline", JobState.PENDING),
        ("qstat-plain-wide-env-bash-function", JobState.PENDING),
        ("release-qstat-plain-workdir-nonascii", JobState.ENDED),
    ],
)
@pytest.mark.parametrize("server", ["", ".pbsserver", ".pbs*", ".pbsserver.example.org"])
def test_a_pbs_job_is_recognised_whatever_its_values_and_id(name, state, server):
    job_id = transcript(f"openpbs/{name}")["argv"][-1].split(".")[0] + server
    [(found, report)] = queue_for(f"openpbs/{name}").poll([job_id]).items()
    assert (found, report.state) == (job_id, state)


def test_pbs_jobs_live_unknown_finished_and_unmentioned():
    reports = queue_for("openpbs/qstat-plain-x-mixed").poll(["0", "99999", "9", "5"])
    assert {id_: (report.state, report.end) for id_, report in reports.items()} == {
        "0": (JobState.RUNNING, None),
        "99999": (JobState.ENDED, JobEnd.FORGOTTEN),
        "9": (JobState.ENDED, JobEnd.OTHER),
    }


def test_a_pbs_server_with_no_history_is_asked_for_it_once():
    commands = Playback("openpbs/qstat-json-x-history-off-running", "openpbs/qstat-plain-wide-R")
    queue = PbsQueue(commands, is_torque=False)
    for _ in range(2):
        assert queue.poll(["0"])["0"].state is JobState.RUNNING
    assert ["-x" in asked for asked in commands.asked] == [True, False, False]


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("finished-success", JobEnd.OTHER),
        ("finished-walltime-trap-exit0", JobEnd.WALLTIME),
        ("finished-memory-kill", JobEnd.MEMORY),
        ("finished-qdel-running", JobEnd.OUTSIDE),
        ("finished-qdel-queued", JobEnd.OUTSIDE),
        ("finished-mom-restarted-not-rerunnable", JobEnd.OUTSIDE),
        ("qstat-json-Q-never-runnable", "stuck"),
        ("qstat-json-H", "stuck"),
        ("qstat-json-H-depend", None),
        ("qstat-json-Q-after-qrerun", None),
    ],
)
def test_why_a_pbs_job_ended_or_waits(name, end):
    """These were recorded as JSON, whose attributes are those of the plain listing."""
    [(job_id, job)] = json.loads(transcript(f"openpbs/{name}")["stdout"])["Jobs"].items()
    listing = f"Job Id: {job_id}\n" + "".join(f"    {k} = {v}\n" for k, v in job.items())
    report = PbsQueue(Playback({"stdout": listing}), is_torque=False).poll([job_id])[job_id]
    assert ("stuck" if report.is_stuck else report.end) == end


def test_torque_gets_none_of_the_flags_that_mean_something_else_to_it():
    listing = "Job Id: 7.srv\n    job_state = C\n    exit_status = -11\n"
    commands = Playback({"stdout": "7.srv\n"}, {"stdout": listing})
    queue = PbsQueue(commands, is_torque=True)
    assert queue.poll([queue.submit("x", "", None, []).id])["7.srv"].end is JobEnd.WALLTIME
    assert commands.asked == ["qsub -N x", "qstat -f 7.srv"]


# What follows was not recorded, but taken from the source of Slurm up to 26.05 and of OpenPBS.


@pytest.mark.parametrize(
    "words",
    [
        "MaxJobCount limit reached",
        "Rate limit exceeded, please retry later",
        "Unable to create job record, try again",
    ],
)
def test_a_busy_controller_has_not_refused(words):
    queue = SlurmQueue(Playback({"exit": 1, "stderr": f"sbatch: error: {words}"}), None)
    with pytest.raises(QueueError) as trouble:
        queue.submit("name", "", None, [])
    assert not isinstance(trouble.value, RefusedError)


def test_a_limit_on_each_job_is_never_lifted_but_one_on_all_of_them_is():
    lasting = ["QOSMaxGRESPerJob", "AssocMaxMemPerJob", "QOSMaxCpuPerNode", "QOSMinGRES"]
    passing = ["QOSMaxJobsPerUserLimit", "QOSMaxNodePerUserLimit", "AssocGrpCpuLimit", "Priority"]
    for reason in lasting + passing:
        queue = SlurmQueue(Playback({"stdout": f"1@PENDING@{reason}@@1@5:00@x\n"}), None)
        assert queue.poll(["1"])["1"].is_stuck == (reason in lasting), reason


@pytest.mark.parametrize(
    ("attributes", "state", "end"),
    [
        ({"job_state": "F", "Exit_status": -14}, JobState.ENDED, JobEnd.OUTSIDE),
        ({"job_state": "F", "Exit_status": -26}, JobState.ENDED, JobEnd.MEMORY),
        ({"job_state": "M", "substate": 94}, JobState.PENDING, None),
        ({"job_state": "M", "substate": 92}, JobState.ENDED, JobEnd.OTHER),
    ],
)
def test_a_pbs_job_that_lost_a_sister_node_outgrew_vmem_or_moved(attributes, state, end):
    listing = "Job Id: 1\n" + "".join(f"    {k} = {v}\n" for k, v in attributes.items())
    report = PbsQueue(Playback({"stdout": listing}), is_torque=False).poll(["1"])["1"]
    assert (report.state, report.end) == (state, end)


def test_a_renamed_job_is_found_on_its_cluster_as_squeue_really_names_that():
    class Squeue:
        def run(self, *argv):
            heading = "" if "--noheader" in argv else "CLUSTER: c2\nJOBID@STATE@REASON@N@D@L@NAME\n"
            return CommandOutput(argv, 0, f"{heading}42@PENDING@None@@1@5:00@lab_hd1-abcdef\n", "")

    assert SlurmQueue(Squeue(), "c1,c2").find("hd1-abcdef") == "42;c2"


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("FAILED@RaisedSignal:9(Killed)@n1@1@5:00", {"reason": "FAILED (killed by a signal)"}),
        ("RUNNING@None@n[1-2]@2@1-02:00:00", {"nodes": 2, "time_limit": 93600}),
        ("RUNNING@None@n1@1@UNLIMITED", {"time_limit": math.inf}),
        ("COMPLETING@None@n2@1@INVALID", {"nodes": 0, "time_limit": 0}),
        ("PENDING@Ask help@site@@2-4@Partition_Limit", {"reason": "Ask help@site"}),
    ],
)
def test_a_row_of_squeue(row, expected):
    report = SlurmQueue(Playback({"stdout": f"1@{row}@name\n"}), None).poll(["1"])["1"]
    assert expected.items() <= report._asdict().items()


def test_sbatch_keeps_the_socket_of_slurms_own_authentication():
    shadow("sbatch", 'echo 1; echo "$SLURM_SACK_SOCKET" >&2')
    environ = {**os.environ, "SLURM_SACK_SOCKET": "/run/sack"}
    queue = hd.SLURM().open_queue(RunDirectory("run"), environ)
    assert queue.submit("name", "", None, []).warnings == "/run/sack"


@pytest.mark.parametrize("directive", ["--clusters=c2", '--clusters="c2"', "-M 'c2'"])
def test_a_job_is_looked_for_on_the_cluster_of_its_directive(directive):
    shadow("squeue", "")
    hd.SLURM(directives=directive).open_queue(RunDirectory("run"), os.environ).find("name")
    assert calls("squeue")[0].endswith(" --clusters=c2")
