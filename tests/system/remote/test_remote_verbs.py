"""Each verb and each method of `Run`, with `host:path`."""

import json
from pathlib import Path

import hpcdispatch as hd

import work
from helpers import cli, here, wait_for
from laptop import RUN


def test_looking_at_a_run_and_repairing_it(cluster):
    Path("model.py").write_text(
        "import hpcdispatch as hd\n"
        "def f(x):\n"
        "    print('working on', x)\n"
        "    (hd.current_task().dir / 'note').touch()\n"
        "    return 6 // int(open('zero').read() if x == 2 else x)\n"
    )
    Path("params.csv").write_text("x\n1\n2\n3\n")
    cluster.write("zero", "0")
    said = cli(f"submit {RUN} model.py:f --params params.csv --scheduler local", expect=1).stderr
    assert f"hpcdispatch logs {RUN} --failed" in said

    assert f"hpcdispatch resume {RUN}" in here(f"status {RUN}").stdout
    assert json.loads(here(f"status {RUN} --json --status failed").stdout)["tasks"]["total"] == 1
    assert "ZeroDivisionError" in here(f"logs {RUN} --failed").stdout
    assert "working on 3" in here(f"logs {RUN}").stdout
    assert here("list hpc:").stdout.splitlines()[2].split()[:2] == [RUN, "failed"]
    here(f"report {RUN} -o page.html")
    assert "ZeroDivisionError" in Path("page.html").read_text()
    debugged = cli(f"debug {RUN}", expect=1, input="p x + 40\nq\n")
    assert "(Pdb) 42" in debugged.stdout and "ZeroDivisionError" in debugged.stderr

    cluster.write("zero", "2")
    assert "1 task done" in cli(f"resume {RUN}").stderr
    here(f"results {RUN} -o out.csv --columns x,result")
    assert Path("out.csv").read_text().split() == ["x,result", "1,6", "2,3", "3,2"]
    run = hd.Run(RUN)
    [row] = run.results(task={"x": 1}, columns="dir")
    assert row["dir"].startswith(f"{cluster.home}/project/run/tasks/")
    assert [each["tasks"] for each in run.code().values()] == [3]
    assert "3 tasks done" in cli(f"wait {RUN}").stderr

    cli(f"resume {RUN} --task x=3 --force")
    assert "permanently" in cli(f"forget {RUN} --task x=1", input="y\n").stderr
    assert list(run.to_dataframe()["x"]) == [2, 3]
    here(f"clean {RUN}")
    assert "On hpc: hpc:project/none is not a run" in here("status hpc:project/none", 2).stderr


def test_steering_a_long_task(cluster):
    def train(name):
        state, task = hd.restore(0), hd.current_task()
        task.report(step=state)
        print("at", state)
        work.note("start", state)
        while not Path("gate").exists():
            if task.stopping:
                hd.checkpoint(state + 1)
        return state

    with hd.Dispatcher(RUN, hd.Local(cores=2)) as d:
        first, second = d.submit(train, "a"), d.submit(train, "b")
        assert wait_for(lambda: first.progress) == {"step": 0}
        run = hd.Run(RUN)
        wait_for(lambda: "at 0" in run.logs(task=first))
        assert run.status(task=first)["tasks"]["running"] == 1
        wait_for(second.running)
        d.detach()
    run.cancel(task=second)
    assert "is paused" in cli(f"pause {RUN}").stderr
    assert run.checkpoint(first) == 1
    work.open_gate()
    run.resume()
    run.wait()
    assert [(row["status"], row["result"]) for row in run.results()] == [
        ("done", 1),
        ("cancelled", None),
    ]


def test_doctor_an_array_script_stages_and_cancel_on_slurm(slurm_cluster_by_ssh):
    cluster, jobs = slurm_cluster_by_ssh, "--poll-interval 2s --file-latency 10s"
    checks = cli(f"doctor hpc:project {jobs}").stdout.splitlines()
    assert checks[0].startswith("ok    ssh reaches hpc, at login.")
    assert any("a task ran on n" in line for line in checks)

    cluster.write(
        "job.sh",
        "#!/bin/bash\n#SBATCH --array=1-3\ntouch $SLURM_ARRAY_TASK_ID.n",
    )
    cli(f"submit {RUN} --batch-script job.sh --max-jobs 1 {jobs}")
    script = cli(f"script hpc:project/by-hand {jobs} --files '{{i}}.n' -- cat {{i}}.n")
    assert f"{cluster.home}/project/by-hand" in script.stdout and "3 tasks to run" in script.stderr

    cli(f"submit {RUN} --detach --after job.sh WORK:gated --grid i=1")
    assert "1 task cancelled" in cli(f"cancel {RUN}").stderr
    wait_for(lambda: not cluster.hosts.ask("squeue", "-h"))
