"""A stand-in for OpenPBS's qsub, qstat, qselect, qdel and pbsdsh, which really runs jobs.

test_pbs_standin.py holds it to transcripts of the real thing. There is no server: each job has a
process that plays its MoM, and a JSON file in the folder that `install` was given.
"""

import fcntl
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

SERVER = "pbsserver"
COMMANDS = ("qsub", "qstat", "qselect", "qdel", "pbsdsh")
CORES = 32
KILL_DELAY = 10
RESOURCES = {"select", "place", "walltime", "ncpus", "mem", "nodes"}
home = Path()


def install(folder):
    """Returns the folder to put on PATH."""
    (folder / "bin").mkdir(parents=True)
    for name in COMMANDS:
        words = shlex.join([sys.executable, "-I", __file__, str(folder), name])
        (folder / "bin" / name).write_text(f'#!/bin/sh\nexec {words} "$@"\n')
        (folder / "bin" / name).chmod(0o755)
    configure(folder)
    return folder / "bin"


def configure(folder, *, history=False, max_queued=None, down=False):
    settings = {"history": history, "max_queued": max_queued, "down": down}
    (folder / "server.json").write_text(json.dumps(settings))


def setting(name):
    return json.loads((home / "server.json").read_text())[name]


@contextmanager
def database():
    with (home / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        path = home / "jobs.json"
        before = path.read_text() if path.exists() else "{}"
        jobs = json.loads(before)
        yield jobs
        if json.dumps(jobs) != before:
            path.write_text(json.dumps(jobs))


def update(number, **attributes):
    with database() as jobs:
        jobs[number].update(attributes)
        return jobs[number]


def fail(status, message):
    print(message, file=sys.stderr)
    sys.exit(status)


def need_server(command, status):
    if setting("down"):
        fail(
            status,
            f"Connection refused\n{command}: cannot connect to server {SERVER} (errno=15010)",
        )


def read_options(script, arguments):
    words = []
    for line in script.split("\n"):
        if line.startswith("#PBS "):
            words += shlex.split(line[5:])
        elif line.strip() and not line.startswith("#"):
            break
    words += arguments
    options, resources = {}, {}
    while words:
        flag = words.pop(0)
        value = None if flag in ("-f", "-h", "-V") else words.pop(0)
        if flag in ("-l", "-W"):
            pairs = (item.split("=", 1) for item in value.split(","))
            (resources if flag == "-l" else options).update(pairs)
        else:
            options[flag] = value
    return options, resources


def qsub(arguments):
    has_file = arguments and Path(arguments[-1]).is_file()
    script = (Path(arguments.pop()).read_bytes() if has_file else sys.stdin.buffer.read()).decode()
    if "\r\n" in script:
        fail(1, "qsub: script contains cr, lf")
    options, resources = read_options(script, arguments)
    need_server("qsub", 162)
    if options.get("-q", "workq") != "workq":
        fail(170, "qsub: Unknown queue")
    for name in resources.keys() - RESOURCES:
        fail(187, f"qsub: Unknown resource Resource_List.{name}")
    if "select" in resources and resources.keys() & {"mem", "ncpus"}:
        fail(5, 'qsub: "-lresource=" cannot be used with "select" or "place", resource is: mem')
    with database() as jobs:
        live = sum(job["job_state"] != "F" for job in jobs.values())
        if setting("max_queued") is not None and live >= setting("max_queued"):
            fail(38, "qsub: would exceed queue generic's per-user limit")
        number = str(len(jobs))
        jobs[number] = {"Job_Name": options.get("-N", "STDIN"), "job_state": "Q", "queue": "workq"}
        jobs[number] |= {f"Resource_List.{name}": value for name, value in resources.items()}
    (home / f"{number}.SC").write_text(script)
    (home / f"{number}.SC").chmod(0o700)
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    mom = [sys.executable, "-I", __file__, home, "mom", number, json.dumps([options, resources])]
    subprocess.Popen(mom, start_new_session=True, **quiet)
    print(f"{number}.{SERVER}")


def mom(arguments):
    number, (options, resources) = arguments[0], json.loads(arguments[1])
    size = (
        resources.get("select") or resources.get("nodes") or f"1:ncpus={resources.get('ncpus', 1)}"
    )
    cores = int((re.findall(r"(?:ncpus|ppn)=(\d+)", size) or [1])[0])
    if wait_to_start(number, options, cores):
        threads = (re.findall(r"ompthreads=(\d+)", size) or [cores])[0]
        run(
            number, options, int(size.split(":")[0]), threads, resources.get("walltime", "99:00:00")
        )
    else:
        update(number, job_state="F", substate=91)


def wait_to_start(number, options, cores):
    parent = options.get("depend", "").removeprefix("afterany:").split(".")[0]
    while not update(number).get("deleted"):
        if "-h" in options:
            update(number, job_state="H", Hold_Types="u")
        elif cores > CORES:
            update(number, comment="Can Never Run: Insufficient amount of resource: ncpus")
        elif parent and update(parent)["job_state"] != "F":
            update(number, job_state="H", Hold_Types="s", depend=options["depend"])
        else:
            return True
        time.sleep(0.2)
    return False


def run(number, options, nodes, threads, walltime):
    job_id = f"{number}.{SERVER}"
    nodefile, output, scratch = (home / f"{job_id}.{kind}" for kind in ("nodes", "OU", "tmp"))
    nodefile.write_text("".join(f"node{index + 1}\n" for index in range(nodes)))
    scratch.mkdir()
    environment = {
        "HOME": str(home),
        "PATH": f"{home}/bin:/usr/bin:/bin",
        "TMPDIR": str(scratch),
        "NCPUS": str(threads),
        "OMP_NUM_THREADS": str(threads),
        "PBS_NODEFILE": str(nodefile),
        "PBS_JOBID": job_id,
        "PBS_JOBNAME": update(number)["Job_Name"],
        "PBS_NODENUM": "0",
        "PBS_O_PATH": os.environ["PATH"],
        "PBS_O_WORKDIR": str(Path.cwd()),
    }
    limit = sum(int(part) * 60**place for place, part in enumerate(reversed(walltime.split(":"))))
    update(number, job_state="R", Hold_Types="n")
    began, killed_at, ending = time.monotonic(), None, {}
    with output.open("a") as log:
        job = subprocess.Popen(
            [home / f"{number}.SC"],
            cwd=home,
            env=environment,
            umask=0o077,
            start_new_session=True,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        while job.poll() is None:
            used = time.monotonic() - began
            if killed_at is None and (used > limit or update(number).get("deleted")):
                killed_at = time.monotonic()
                ending = {"Exit_status": -29} if used > limit else {"substate": 91}
                if used > limit:
                    print(
                        f"=>> PBS: job killed: walltime {used:.0f} exceeded limit {limit}", file=log
                    )
                signal_session(job.pid, signal.SIGTERM)
            elif killed_at and time.monotonic() > killed_at + KILL_DELAY:
                signal_session(job.pid, signal.SIGKILL)
            time.sleep(0.2)
    signal_session(job.pid, signal.SIGKILL)
    shutil.rmtree(scratch, ignore_errors=True)
    destination = options.get("-o", "/dev/null")
    with suppress(OSError):
        shutil.copyfile(
            output, destination + output.name if destination.endswith("/") else destination
        )
    status = job.returncode if job.returncode >= 0 else 256 - job.returncode
    update(
        number, job_state="F", **{"substate": 93 if status else 92, "Exit_status": status, **ending}
    )


def signal_session(session, number):
    """Children before their parents. A process that made a session of its own is spared."""
    for pid in sorted(
        (int(p.name) for p in Path("/proc").iterdir() if p.name.isdigit()), reverse=True
    ):
        with suppress(OSError):
            if os.getsid(pid) == session:
                os.kill(pid, number)


def qstat(arguments):
    if arguments == ["--version"]:
        print("pbs_version = 23.06.06")
        return
    need_server("qstat", 255)
    status = 0
    with database() as jobs:
        live = [f"{number}.{SERVER}" for number, job in jobs.items() if job["job_state"] != "F"]
    for job_id in [word for word in arguments if not word.startswith("-")] or live:
        job = jobs.get(job_id.split(".")[0])
        if "-x" in arguments and not setting("history"):
            print(f"qstat: PBS is not configured to maintain job history {job_id}", file=sys.stderr)
        elif not job or (job["job_state"] == "F" and not setting("history")):
            status = 153
            print(f"qstat: Unknown Job Id {job_id}", file=sys.stderr)
        elif job["job_state"] == "F" and "-x" not in arguments:
            status = 35
            advice = "use -x or -H to obtain historical job information"
            print(f"qstat: {job_id} Job has finished, {advice}", file=sys.stderr)
        else:
            attributes = (
                f"    {name} = {value}\n" for name, value in job.items() if name != "deleted"
            )
            print(f"Job Id: {job_id}\n{''.join(attributes)}")
    sys.exit(status)


def qselect(arguments):
    need_server("qselect", 162)
    name = dict(zip(arguments[::2], arguments[1::2], strict=True)).get("-N")
    with database() as jobs:
        for number, job in jobs.items():
            if job["job_state"] != "F" and name in (None, job["Job_Name"]):
                print(f"{number}.{SERVER}")


def qdel(arguments):
    if setting("down"):
        fail(162, f"Connection refused\nCouldn't connect to cluster: {SERVER}")
    status = 0
    with database() as jobs:
        for job_id in arguments:
            job = jobs.get(job_id.split(".")[0])
            if job and job["job_state"] != "F":
                job["deleted"] = True
            else:
                status = 153
                print(f"qdel: Unknown Job Id {job_id}", file=sys.stderr)
    sys.exit(status)


def pbsdsh(arguments):
    """The task gets none of the script's exports, and its status is not passed on."""
    _, line, _, *command = arguments
    kept = {
        k: v
        for k, v in os.environ.items()
        if k.startswith("PBS_") or k in ("HOME", "NCPUS", "TMPDIR")
    }
    environment = {**kept, "PATH": "/bin:/usr/bin", "PBS_NODENUM": line}
    with (home / f"{os.environ['PBS_JOBID']}.OU").open("a") as log:
        status = subprocess.call(command, cwd=home, env=environment, stdout=log, stderr=log)
    if status:
        print(f"pbsdsh: task 0x00000000 exit status {status}", file=sys.stderr)


if __name__ == "__main__":
    home = Path(sys.argv[1])
    globals()[sys.argv[2]](sys.argv[3:])
