"""Code goes over, and data stays."""

import os
import random
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import hpcdispatch as hd
from hpcdispatch.client.remote.link import Link
from hpcdispatch.client.remote.session import Session

from answer_cases import EXTENSION
from helpers import cli, finished, needs, script
from laptop import RUN, forget_connections


def test_own_modules_travel_and_find_the_clusters_files_beside_them(cluster):
    Path("lab/parts").mkdir(parents=True)
    Path("lab/parts/model.py").write_text(
        "from pathlib import Path\ndef f(): return (Path(__file__).parent / 'k.txt').read_text()"
    )
    Path("plain").mkdir()
    Path("plain/tool.py").write_text("def f(): return 2")
    cluster.write("lab/parts/k.txt", "the cluster's")
    source = """
import os, hpcdispatch as hd, lab.parts.model, plain.tool
with hd.Dispatcher("hpc:project/run", hd.Local()) as d:
    print(*(d.submit(f).result() for f in (lab.parts.model.f, plain.tool.f, os.getcwd)))
"""
    assert finished(script(source)).stdout == f"the cluster's 2 {cluster.home}/project\n"


def test_the_laptops_variables_travel_only_through_env(cluster, monkeypatch):
    secret = os.urandom(8).hex()
    for name in ("MINE", "BOTH", "LC_PAPER", "MY_API_KEY"):
        monkeypatch.setenv(name, secret)
    cluster.export(BOTH="the cluster's")
    with hd.Dispatcher(RUN, hd.Local(env={"FOR_JOBS": 1})) as d:
        seen = d.options(env={"FOR_TASKS": 2}).submit(lambda: {**os.environ}).result()
    assert (seen["BOTH"], seen["FOR_JOBS"], seen["FOR_TASKS"]) == ("the cluster's", "1", "2")
    assert seen["HOME"] == str(cluster.home)
    files = (path for path in cluster.files.rglob("*") if path.is_file())
    assert [path for path in files if secret.encode() in path.read_bytes()] == []


def test_a_variable_that_an_import_reads_is_compared_there(cluster, monkeypatch):
    Path("scaled.py").write_text("import os\nK = os.environ['K']\ndef f(): return K")
    monkeypatch.setenv("K", "the laptop's")
    line = f"submit {RUN} scaled.py:f --scheduler local"
    cluster.export(K="1")
    cli(line)
    assert [row["result"] for row in hd.Run(RUN).results()] == ["1"]
    assert "1 finished task reused" in cli(line).stderr
    cluster.export(K="2")
    assert "the variable K" in cli(line, expect=2).stderr


def test_each_large_value_crosses_once_and_a_result_only_when_it_is_read(cluster):
    size, network = 6_000_000, cluster.network
    large = random.Random(0).randbytes(size)

    totals = [0]

    def moved():
        """Since the last look, in such values. The modules of this process are a small part."""
        totals.append(network.bytes_moved)
        return round((totals[-1] - totals[-2]) / size)

    def noise(seed, count):
        return random.Random(seed).randbytes(count)

    with hd.Dispatcher(RUN, hd.Local()) as d:
        sweep = d.parameter_sweep(lambda i, data: len(data) + i, {"i": range(5)}, data=large)
        assert list(sweep) == [size + i for i in range(5)]
        assert d.submit(len, large).result() == size
        assert moved() == 1
        one, many = (
            d.submit(noise, 1, size),
            d.parameter_sweep(noise, {"seed": range(100)}, count=60_000),
        )
        d.wait()
        assert moved() == 0
        assert one.result() == noise(1, size)
        assert moved() == 1
        assert list(many) == [noise(seed, 60_000) for seed in range(100)]
        assert moved() == 1
    assert len(hd.Run(RUN).results()) == 107
    assert moved() == 0
    forget_connections()
    with hd.Dispatcher(RUN, hd.Local()) as d:
        assert d.submit(bytes.isascii, large).result() is False
    assert moved() == 0


def test_inputs_outputs_and_programs_are_the_clusters(cluster):
    for name in "ab":
        cluster.write(f"reads/{name}.fq", name)
    Path("reads").mkdir()
    Path("reads/laptop.fq").touch()
    cluster.write("count", "#!/bin/sh\nwc -c < $1")

    def pipeline():
        graph = hd.TaskGraph()
        count = hd.Command(["./count", "reads/{id}.fq"], stdout="counts/{id}")
        for row in hd.files("hpc:project/reads/{id}.fq"):
            graph.add(row["id"], count, kwargs=row, inputs="~/project/reads/{id}.fq")
        graph.add("sum", hd.Command("cat counts/*"), inputs="counts/*")
        with hd.Dispatcher(RUN, hd.Local()) as d:
            futures = d.run_graph(graph)
            reused = sorted(name for name, future in futures.items() if future.done())
            with pytest.raises(ValueError, match="reads/laptop"):
                d.options(inputs="reads/laptop.fq").submit(abs, 1)
        return futures["sum"].result().stdout, reused

    assert pipeline() == ("1\n1\n", [])
    assert pipeline() == ("1\n1\n", ["a", "b", "sum"])
    cluster.write("reads/b.fq", "bbb")
    assert pipeline() == ("1\n3\n", ["a"])
    (cluster.files / "project/counts/a").unlink()
    assert pipeline() == ("1\n3\n", ["b"])

    Path("here-only").write_text("#!/bin/sh")
    Path("here-only").chmod(0o755)
    assert (
        "here-only is here, and not on hpc"
        in cli("submit hpc:project/new --scheduler local -- ./here-only", 2).stderr
    )


def test_many_tasks_with_files_take_few_round_trips(cluster, monkeypatch):
    for i in range(300):
        cluster.write(f"in/{i}/a.txt", str(i))
    calls, send = [], Link.send
    monkeypatch.setattr(Link, "send", lambda *a, **k: calls.append(a) or send(*a, **k))

    def copy(i):
        Path(f"in/{i}/b").write_text(Path(f"in/{i}/a.txt").read_text())

    for _ in range(2):
        with hd.Dispatcher(RUN, hd.Local()) as d:
            view = d.options(inputs="in/{i}/*.txt", outputs="in/{i}/b")
            sweep = view.parameter_sweep(copy, {"i": range(300)})
            are_done = [future.done() for future in sweep.futures]
    assert all(are_done)
    assert len([call for call in calls if Session.news not in call]) < 100


def test_the_clusters_profiles_and_python_paths_apply(cluster):
    cluster.write("hpcdispatch.toml", '[default]\nscheduler = "local"\nenv = ["FROM=cluster"]')
    Path("hpcdispatch.toml").write_text('[default]\nscheduler = "pbs"\nenv = ["FROM=laptop"]')
    with hd.Dispatcher(RUN) as d:
        assert d.submit(os.getenv, "FROM").result() == "cluster"
    with pytest.raises(ValueError, match=f"On hpc: There is no profile 'gpu' in {cluster.home}"):
        hd.Dispatcher(RUN, "gpu")

    cluster.write("python", f'#!/bin/sh\nWRAPPED=1 exec {sys.executable} "$@"')
    with hd.Dispatcher("hpc:project/other", hd.Local(python="~/project/python")) as d:
        assert d.submit(os.getenv, "WRAPPED").result() == "1"


def test_what_cannot_work_there_is_refused_by_name(cluster):
    needs("gcc")
    Path("kernel.c").write_text(EXTENSION.replace("<<1|5>>", "1"))
    include = f"-I{sysconfig.get_path('include')}"
    subprocess.run(["gcc", "-shared", "-fPIC", include, "kernel.c", "-o", "kernel.so"], check=True)
    Path("site-packages/only_here-1.0.dist-info").mkdir(parents=True)
    Path("site-packages/only_here.py").write_text("K = 3")
    opening = "import sys\nsys.path.append('site-packages')\n"
    for name, source in {
        "compiled": "import kernel\ndef f(): return kernel.k()",
        "unused": f"{opening}import only_here\ndef f(): return 1",
        "optional": f"{opening}try: import only_here\nexcept ImportError: only_here = None\n"
        "def f(): return only_here and only_here.K",
    }.items():
        Path(f"{name}.py").write_text(source)

    def submit(name, expect):
        return cli(f"submit {RUN} {name}.py:f --name {name} --scheduler local", expect).stderr

    assert "The module kernel is compiled for this machine" in submit("compiled", 2)
    assert "needs only_here, which the cluster's Python lacks" in submit("unused", 2)
    assert hd.Run(RUN).status()["tasks"]["total"] == 0
    submit("optional", 0)

    with pytest.raises(ValueError, match="A Cluster does not work over ssh"):
        hd.Cluster(RUN)
    with pytest.raises(ValueError, match="existing cluster does not work over ssh"):
        hd.Dispatcher(RUN, address="tcp://127.0.0.1:1")
    with (
        hd.Dispatcher(RUN, hd.Local()) as d,
        pytest.raises(ValueError, match="does not work over ssh"),
    ):
        hd.run_learners(d, [], [], goal=1)


def test_a_login_node_and_a_laptop_share_results(cluster):
    source = "from pathlib import Path\nK = Path(__file__).parent / 'k'\n"
    source += "def f(x): return K.read_text() * x"
    cluster.write("model.py", source)
    cluster.write("k", "a")
    Path("model.py").write_text(source)
    for work in ("model.py:f", "-- echo {x}"):
        line = f"submit RUN --scheduler local --grid x=1,2 {work}"
        cluster.shell(f"hpcdispatch {line.replace('RUN', 'run')}")
        assert "2 finished tasks reused" in cli(line.replace("RUN", RUN)).stderr


def test_joblib_and_children_work_from_a_laptop(cluster):
    from joblib import Parallel, delayed

    def total(n):
        return sum(hd.current_task().dispatcher.map(abs, range(n)))

    with hd.Dispatcher(RUN, hd.Local(cores=2)) as d:
        assert Parallel(-1, d.joblib())(delayed(pow)(i, 2) for i in range(5)) == [0, 1, 4, 9, 16]
        assert d.submit(total, 4).result() == 6


def test_a_file_that_an_import_reads_must_be_the_same_there(cluster):
    Path("conf.py").write_text("A = open('cfg').read()\ndef f(): return A")
    Path("cfg").write_text("5")
    line = f"submit {RUN} conf.py:f --scheduler local"
    assert "read cfg as they are imported, and hpc has no such file" in cli(line, expect=2).stderr
    cluster.write("cfg", "7")
    assert "read cfg as they are imported, and it differs on hpc" in cli(line, expect=2).stderr
    cluster.write("cfg", "5")
    cli(line)
    assert [row["result"] for row in hd.Run(RUN).results()] == ["5"]


def test_an_uploaded_package_has_its_data(cluster):
    Path("phys").mkdir()
    Path("phys/table").write_text("42")
    Path("phys/__init__.py").write_text(
        "from pathlib import Path\nT = (Path(__file__).parent / 'table').read_text()\n"
        "def f(): return T"
    )
    source = """
import hpcdispatch as hd, phys
with hd.Dispatcher("hpc:project/run", hd.Local(), upload_files=["phys"]) as d:
    print(d.submit(phys.f).result())
"""
    assert finished(script(source)).stdout == "42\n"


def test_a_variable_that_stays_behind_is_named_and_is_no_change(cluster, monkeypatch):
    Path("scaled.py").write_text("import os\nK = int(os.getenv('SCALE', 1))\ndef f(): return K")
    line = f"submit {RUN} scaled.py:f --scheduler local"
    assert "SCALE" not in cli(line).stderr
    monkeypatch.setenv("SCALE", "50")
    said = cli(line).stderr
    assert "$SCALE is set only on this machine" in said and "1 finished task reused" in said
    echo = f"submit {RUN} --scheduler local --shell 'echo $SCALE $HOME'"
    assert cli(echo).stderr.count("is set only on this machine") == 1
    assert (
        "only on this machine"
        not in cli(f"{echo} --name given --env SCALE=50 --on-code-change rerun").stderr
    )


def test_another_modules_import_is_nothing_that_a_task_rests_on(cluster):
    Path("scaled.py").write_text("import os\nK = os.getenv('SCALE')\ndef f(): return K")
    source = """
import hpcdispatch as hd, scaled
with hd.Dispatcher("hpc:project/run", hd.Local(cores=1), on_code_change="rerun") as d:
    print(d.submit(scaled.f).result())
    print(d.submit(lambda: 1).done())
"""
    assert finished(script(source)).stdout == "None\nFalse\n"
    cluster.export(SCALE=3)
    assert finished(script(source)).stdout == "3\nTrue\n"


def test_each_profile_gets_its_own_python(cluster):
    for name in "cpu", "gpu":
        cluster.write(name, f'#!/bin/sh\nKIND={name} exec {sys.executable} "$@"')
        with Path("hpcdispatch.toml").open("a") as file:
            file.write(f'[{name}]\nscheduler = "local"\nremote_python = "project/{name}"\n')
    for name, scheduler in ("cpu", "cpu"), ("gpu", "gpu"), (None, hd.Local()):
        with hd.Dispatcher(f"hpc:project/run-{name}", scheduler) as d:
            assert d.submit(os.getenv, "KIND").result() == name


def test_many_results_in_files_of_their_own_take_few_round_trips(cluster, monkeypatch):
    with hd.Dispatcher(RUN, hd.Local()) as d:
        sweep = d.parameter_sweep(lambda i: bytes([i]) * 80_000, {"i": range(100)})
    calls, send = [], Link.send
    monkeypatch.setattr(Link, "send", lambda *a, **k: calls.append(a) or send(*a, **k))
    assert list(sweep) == [bytes([i]) * 80_000 for i in range(100)]
    assert len(calls) < 15


def test_tasks_follow_the_script_into_a_subfolder(cluster, monkeypatch):
    for case in ("a", "b"):
        Path(case).mkdir()
        cluster.write(f"{case}/input", case)
    Path("only-here").mkdir()
    top, read = Path.cwd(), lambda: Path("input").read_text()
    with hd.Dispatcher(RUN, hd.Local()) as d:
        for case in ("a", "b"):
            monkeypatch.chdir(top / case)
            assert d.submit(read).result() == case
        for folder in (top / "only-here", top.parent):
            monkeypatch.chdir(folder)
            with pytest.raises(ValueError, match=r"has no such folder|outside"):
                d.submit(read)
        monkeypatch.chdir(top)
