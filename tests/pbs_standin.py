"""A stand-in for OpenPBS's commands, which really runs jobs.

test_pbs_standin.py holds it to transcripts of the real thing. There is no server: each job has a
process that plays its MoM, and a JSON file in the folder that `install` was given.
"""

import fcntl
import getpass
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress
from pathlib import Path

SERVER = "pbsserver"
COMMANDS = ("qsub", "qstat", "qselect", "qdel", "qsig", "pbsdsh")
CORES = 32
KILL_DELAY = 10
RESOURCES = {"select", "place", "walltime", "ncpus", "mem", "nodes"}
#: What the commands and the MoM tell each other through a job's record.
UNLISTED = {"deleted", "sessions", "has_lost_demux"}
home = Path()


def install(folder):
    """Returns the folder to put on PATH."""
    (folder / "bin").mkdir(parents=True)
    for name in COMMANDS:
        words = shlex.join([sys.executable, "-IS", __file__, str(folder), name])
        (folder / "bin" / name).write_text(f'#!/bin/sh\nexec {words} "$@"\n')
        (folder / "bin" / name).chmod(0o755)
    (folder / ".bash_profile").write_text(f"PATH={folder}/bin:/usr/bin:/bin\n")
    configure(folder)
    return folder / "bin"


def configure(folder, **settings):
    """`history`, `max_queued`, `down`, `shutting_down`, the default chunk's `ompthreads`, and the
    `ncpus` that a site's hook gives each chunk."""
    (folder / "server.new").write_text(json.dumps(settings))
    (folder / "server.new").replace(folder / "server.json")


def setting(name):
    return json.loads((home / "server.json").read_text()).get(name)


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
    if setting("shutting_down"):
        fail(212, "qsub: Request not allowed: Server shutting down")
    if options.get("-q", "workq") not in ("workq", "route"):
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
        if (seconds := resources.get("walltime", "")).isdecimal():
            resources["walltime"] = time.strftime("%H:%M:%S", time.gmtime(int(seconds)))
        jobs[number] |= {f"Resource_List.{name}": value for name, value in resources.items()}
        if options.get("-q") == "route":  # A routing queue, none of whose destinations takes it.
            jobs[number] = {"job_state": "F", "is_dropped": True}
            return print(f"{number}.{SERVER}")
    (home / f"{number}.SC").write_text(script)
    (home / f"{number}.SC").chmod(0o700)
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    mom = [sys.executable, "-IS", __file__, home, "mom", number, json.dumps([options, resources])]
    subprocess.Popen(mom, start_new_session=True, **quiet)
    return print(f"{number}.{SERVER}")


def mom(arguments):
    number, (options, resources) = arguments[0], json.loads(arguments[1])
    size = (
        resources.get("select") or resources.get("nodes") or f"1:ncpus={resources.get('ncpus', 1)}"
    )
    cores = setting("ncpus") or int((re.findall(r"(?:ncpus|ppn)=(\d+)", size) or [1])[0])
    if wait_to_start(number, options, cores):
        threads = (re.findall(r"ompthreads=(\d+)", size) or [setting("ompthreads") or cores])[0]
        is_scattered = "scatter" in resources.get("place", "") or "nodes" in resources
        hosts = [f"node{1 + index * is_scattered}" for index in range(int(size.split(":")[0]))]
        memory = "".join(f":mem={int(mb) * 1024}kb" for mb in re.findall(r":mem=(\d+)mb", size))
        update(
            number,
            exec_host="+".join(f"{host}/0" + f"*{cores}" * (cores > 1) for host in hosts),
            exec_vnode="+".join(f"({host}:ncpus={cores}{memory})" for host in hosts),
        )
        run(number, options, hosts, threads)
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


def run(number, options, hosts, threads):
    Path("/proc/self/comm").write_text("pbs_mom")
    job_id = f"{number}.{SERVER}"
    nodefile, output, scratch = (home / f"{job_id}.{kind}" for kind in ("nodes", "OU", "tmp"))
    nodefile.write_text("".join(f"{host}\n" for host in hosts))
    scratch.mkdir()
    environment = {
        "HOME": str(home),
        "PATH": f"{home}/bin:/usr/bin:/bin",
        "USER": getpass.getuser(),
        "LOGNAME": getpass.getuser(),
        "SHELL": "/bin/bash",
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
    killed_at, ending, used = None, {}, 0
    with output.open("a") as log:
        # A login shell reads the script's path from its standard input.
        job = start_session(["-bash"], environment, log, subprocess.PIPE, executable="/bin/bash")
        record = update(number, job_state="R", Hold_Types="n", sessions=[["0", job.pid]])
        with job.stdin:
            job.stdin.write(f"{home}/{number}.SC\n".encode())
        # After its own TERM, it waits for the whole session and not just the shell.
        while job.poll() is None or (killed_at and members(job.pid)):
            began, record = time.monotonic(), update(number)
            clock = record.get("Resource_List.walltime", "99:00:00").split(":")
            limit = sum(int(part) * 60**place for place, part in enumerate(reversed(clock)))
            if record.get("deleted") == "force" or (killed_at and began > killed_at + KILL_DELAY):
                break
            if killed_at is None and (used > limit or record.get("deleted")):
                killed_at = began
                ending = {"Exit_status": -29} if used > limit else {"substate": 91}
                if used > limit:
                    killed = f"=>> PBS: job killed: walltime {used:.0f} exceeded limit {limit}"
                    print(killed, file=log, flush=True)
                signal_job(record, signal.SIGTERM)
            time.sleep(0.2)
            used += (time.monotonic() - began) * (record["job_state"] == "R")
    signal_job(update(number), signal.SIGKILL, on_all_nodes=True)
    job.wait()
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


def start_session(argv, environment, log, stdin, **popen):
    """As a MoM starts a job's script, or one of its tasks."""
    streams = {"stdin": stdin, "stdout": log, "stderr": log}
    return subprocess.Popen(
        argv, cwd=home, env=environment, umask=0o077, start_new_session=True, **streams, **popen
    )


def members(session):
    """Children before their parents. A process that made a session of its own is none."""
    found = []
    for pid in (int(path.name) for path in Path("/proc").iterdir() if path.name.isdigit()):
        with suppress(OSError):
            if os.getsid(pid) == session and ") Z " not in Path(f"/proc/{pid}/stat").read_text():
                found.append(pid)
    return sorted(found, reverse=True)


def signal_session(session, number):
    for pid in members(session):
        with suppress(OSError):
            os.kill(pid, number)


def signal_job(job, number, on_all_nodes=False):
    for node, session in job["sessions"]:
        if on_all_nodes or node == "0":
            signal_session(session, number)


def qsig(arguments):
    _, name, job_id = arguments
    number = job_id.split(".")[0]
    if name in ("suspend", "resume"):
        job = update(number, job_state="S" if name == "suspend" else "R")
        signal_job(job, signal.SIGSTOP if name == "suspend" else signal.SIGCONT, on_all_nodes=True)
    else:
        # It also kills pbs_demux, which carries the output of pbsdsh's tasks.
        signal_job(update(number, has_lost_demux=True), signal.Signals[name])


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
        elif (
            not job or job.get("is_dropped") or (job["job_state"] == "F" and not setting("history"))
        ):
            status = 153
            print(f"qstat: Unknown Job Id {job_id}", file=sys.stderr)
        elif job["job_state"] == "F" and "-x" not in arguments:
            status = 35
            advice = "use -x or -H to obtain historical job information"
            print(f"qstat: {job_id} Job has finished, {advice}", file=sys.stderr)
        else:
            lines = (f"    {name} = {value}" for name, value in job.items() if name not in UNLISTED)
            width = 100_000 if "-w" in arguments else 78
            wrapped = (
                "\n\t".join(textwrap.wrap(line, width, drop_whitespace=False)) for line in lines
            )
            print(f"Job Id: {job_id}", *wrapped, "", sep="\n")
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
    status, how = 0, "force" if "force" in arguments else "gently"
    with database() as jobs:
        for job_id in arguments[2:] if how == "force" else arguments:
            job = jobs.get(job_id.split(".")[0])
            if job and job["job_state"] != "F":
                job["deleted"] = how
            else:
                status = 153
                print(f"qdel: Unknown Job Id {job_id}", file=sys.stderr)
    sys.exit(status)


def pbsdsh(arguments):
    """The task gets a session of its own and none of the script's exports. Its status is not
    passed on. A TERM is, and ends this command at once."""
    _, line, _, *command = arguments
    job_id, hosts = os.environ["PBS_JOBID"], Path(os.environ["PBS_NODEFILE"]).read_text().split()
    if update(job_id.split(".")[0]).get("has_lost_demux"):
        fail(0, "error 15010 on spawn")
    node = "0" if hosts[int(line)] == hosts[0] else line
    kept = {k: v for k, v in os.environ.items() if re.fullmatch("PBS_.*|HOME|NCPUS|TMPDIR", k)}
    environment = {**kept, "PATH": "/bin:/usr/bin", "PBS_NODENUM": node}
    environment["OMP_NUM_THREADS"] = kept["NCPUS"]
    if signal.getsignal(signal.SIGUSR1) is signal.SIG_IGN:  # The task must not inherit that.
        signal.signal(signal.SIGUSR1, lambda *_: None)
    with (home / f"{job_id}.OU").open("a") as log, database() as jobs:
        task = start_session(command, environment, log, subprocess.DEVNULL)
        jobs[job_id.split(".")[0]]["sessions"].append([node, task.pid])

    def pass_on(*_):
        signal.signal(signal.SIGTERM, lambda *_: None)  # Once, however many it gets.
        signal_session(task.pid, signal.SIGTERM)
        os._exit(1)

    signal.signal(signal.SIGTERM, pass_on)
    if status := task.wait():
        print(f"pbsdsh: task 0x00000000 exit status {status}", file=sys.stderr)


if __name__ == "__main__":
    home = Path(sys.argv[1])
    globals()[sys.argv[2]](sys.argv[3:])
