"""A task has its own submitter's variables and settings, and leaves none of its own behind."""

import decimal
import logging
import os
import signal
import stat
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest

import hpcdispatch as hd

import work
from helpers import cli, finished, results, script, wait_for


def files_holding(text):
    files = filter(Path.is_file, Path("run").rglob("*"))
    return [path for path in files if text.encode() in path.read_bytes()]


def test_each_task_has_its_own_submitters_variables_under_the_jobs(site, monkeypatch):
    Path("setup.sh").write_text("export SOURCED=job\nexport PATH=/of/job:$PATH")
    flags = site.flags(max_jobs=1, setup="source setup.sh", env="GIVEN=job")
    shown = "${GENOME-} ${ONLY_FIRST-} $SOURCED $GIVEN ${SSH_TTY-} ${LD_LIBRARY_PATH-} $(umask)"
    line = f"until [ -e gate ]; do sleep 0.1; done; echo {shown}; echo ${{PATH%%/bin*}}"

    def submit(name, umask, **variables):
        with monkeypatch.context() as patch:
            patch.delenv("LD_LIBRARY_PATH", raising=False)
            for variable, value in variables.items():
                patch.setenv(variable, value)
            before = os.umask(umask)
            try:
                cli(f"submit run {flags} --detach --grid s={name} --shell '{line}'")
            finally:
                os.umask(before)

    submit("a", 0o022, GENOME="mouse", ONLY_FIRST="first", SOURCED="job", GIVEN="job")
    submit(
        "b",
        0o027,
        GENOME="human",
        SOURCED="mine",
        GIVEN="mine",
        SSH_TTY="/dev/pts/9",
        LD_LIBRARY_PATH="/my/lib",
        PATH=f"/my/bin:{os.environ['PATH']}",
        API_TOKEN="not-for-any-journal",
    )
    [private] = files_holding("not-for-any-journal")
    assert (private.name, stat.S_IMODE(private.stat().st_mode)) == ("environment", 0o600)
    work.open_gate()
    hd.Run("run").wait()
    first, second = (result.stdout.splitlines() for result in results())
    assert first[0] == "mouse first job job 0022"
    assert second[0] == "human job job /my/lib 0027"
    assert second[1].split(":")[-2:] == ["/of/job", "/my"]
    assert [*Path("run").glob("clients/*/environment")] == []


def test_a_variable_that_is_set_in_a_loop_takes_neither_a_file_nor_a_slot_each(monkeypatch):
    def look(_):
        return os.environ["CASE"], os.getpid()

    with hd.Dispatcher("run", hd.Local(cores=1)) as d:
        futures = []
        for case in "abc":
            monkeypatch.setenv("CASE", case)
            futures.append(d.submit(look, case))
        cases, slots = zip(*(future.result() for future in futures), strict=True)
        assert len([*Path("run").glob("clients/*/*")]) == 2
    assert (cases, len({*slots})) == (("a", "b", "c"), 1)


def test_a_failed_task_keeps_its_variables_for_resume(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("GENOME", "mouse")
        cli("submit run --scheduler local --shell 'cat gate; echo $GENOME'", expect=1)
    work.open_gate()
    cli("resume run")
    assert results()[0].stdout == "mouse\n"
    assert [*Path("run").glob("clients/*/environment")] == []


def test_a_task_leaves_nothing_for_the_next():
    def look():
        return [
            signal.getitimer(signal.ITIMER_REAL),
            signal.getsignal(signal.SIGALRM),
            signal.pthread_sigmask(signal.SIG_BLOCK, []),
            (logging.root.level, len(logging.root.handlers), logging.root.manager.disable),
            (logging.getLogger("sim").level, logging.getLogger("sim").propagate),
            (np.geterr(), decimal.getcontext().prec, warnings.filters[0][0]),
            (sys.getrecursionlimit(), [*sys.argv], os.umask(0o022)),
        ]

    def untidy():
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.alarm(500)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
        logging.basicConfig(filename="own.log", level=1)
        logging.getLogger("sim").propagate = False
        logging.getLogger("sim").setLevel(2)
        logging.disable(3)
        np.seterr(all="ignore")
        decimal.getcontext().prec = 3
        warnings.simplefilter("error")
        sys.setrecursionlimit(999)
        sys.argv.append("x")
        os.umask(0)

    def act(is_untidy):
        return untidy() if is_untidy else (os.getpid(), look())

    with hd.Dispatcher("run", hd.Local(cores=1)) as d:
        before, _, after = (d.submit(act, untidily).result() for untidily in (0, 1, 0))
    assert before == after


def test_what_runs_once_in_a_slot_is_no_leftover():
    Path("site-packages").mkdir()
    Path("site-packages/precise.py").write_text("import decimal\ndecimal.getcontext().prec = 5")
    Path("task.py").write_text(
        "import decimal, functools, logging, sys\nsys.path.append('site-packages')\n"
        "@functools.cache\n"
        "def log():\n"
        "    logging.getLogger('mine').addHandler(logging.FileHandler('mine.log'))\n"
        "    return logging.getLogger('mine')\n"
        "def f(i):\n"
        "    import precise\n"
        "    log().warning(i)\n"
        "    return decimal.getcontext().prec"
    )
    cli("submit run task.py:f --grid i=1:3 --scheduler local --cores 1")
    assert (results(), sorted(Path("mine.log").read_text().split())) == ([5] * 3, ["1", "2", "3"])


def test_the_submitters_logging_level_holds_and_a_task_may_set_up_its_own():
    source = """
import logging, hpcdispatch as hd
logging.basicConfig(level=logging.INFO, format="%(levelname)s! %(message)s")
logging.getLogger("quiet").setLevel(logging.ERROR)
def f(i):
    if i < 2:
        logging.basicConfig(filename=f"{i}.log")
    logging.getLogger("sim").info("task %s", i)
    logging.getLogger("quiet").warning("hush")
with hd.Dispatcher("run", hd.Local(cores=1)) as d:
    d.map(f, range(3))
"""
    finished(script(source))
    assert [Path(f"{i}.log").read_text() for i in (0, 1)] == [
        f"INFO:sim:task {i}\n" for i in (0, 1)
    ]
    said = cli("logs run").stdout
    assert ("INFO! task 2" in said, "task 1" in said, "hush" in said) == (True, False, False)


def test_a_slot_that_ends_in_order_flushes_its_files_and_runs_its_exit_handlers():
    Path("task.py").write_text(
        "import atexit, functools, pathlib\n"
        "@functools.cache\n"
        "def trace():\n"
        "    atexit.register(pathlib.Path('handled').touch)\n"
        "    return open('trace', 'a')\n"
        "def f(i): print(i, file=trace())"
    )
    cli("submit run task.py:f --grid i=1:3 --scheduler local --cores 1")
    assert (len(Path("trace").read_text().split()), Path("handled").exists()) == (3, True)


def test_a_change_that_cannot_travel_is_refused_by_name():
    Path("model.py").write_text("CFG = {'source': None}\ndef f(): return CFG['source']")
    sys.path.insert(0, ".")
    model = __import__("model")
    with hd.Dispatcher("run", hd.Local()) as d:
        for value in (i for i in range(3)), threading.Lock():
            model.CFG["source"] = value
            with pytest.raises(TypeError, match=r"model\.CFG\['source'\] was changed after"):
                d.submit(model.f)
    assert results() == []


def test_state_that_changes_in_place_between_calls_travels_with_each():
    Path("model.py").write_text(
        "import numpy as np\nGRID = np.zeros(2)\nclass Rule: k = 1\n"
        "def f(_): return int(GRID[0]) + Rule.k"
    )
    source = """
import model, hpcdispatch as hd
with hd.Dispatcher("run", hd.Local(cores=1)) as d:
    futures = [d.submit(model.f, 0)]
    model.GRID[0] = 10
    futures.append(d.submit(model.f, 1))
    model.Rule.k = 2
    futures.append(d.submit(model.f, 2))
print([future.result() for future in futures])
"""
    assert finished(script(source)).stdout == "[1, 11, 12]\n"


def test_edits_while_a_job_waits_reach_neither_the_task_nor_numbas_cache():
    def write(k):
        Path("k.txt").write_text(str(k))
        Path("task.py").write_text(
            "import numba\nK = int(open('k.txt').read())\n"
            f"@numba.njit(cache=True)\ndef kernel(x): return {k} * x\n"
            "def f(x): return kernel(x), K"
        )

    def plain_python():
        return subprocess.check_output([sys.executable, "-Bc", "import task; print(task.f(10))"])

    write(2)
    gate = "--setup 'until [ -e gate ]; do sleep 0.1; done'"
    cli(f"submit run task.py:f --grid x=10 --scheduler local --detach {gate}")
    write(3)
    assert plain_python() == b"(30, 3)\n"
    work.open_gate()
    wait_for(lambda: hd.Run("run").wait())
    assert (results(), plain_python()) == ([(20, 2)], b"(30, 3)\n")


def test_a_secret_that_code_has_taken_from_a_variable_stays_out_of_the_journal(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "secret-one")
    monkeypatch.setenv("DATABASE_URL", "secret-two")
    Path("config.txt").write_text("a")
    Path("model.py").write_text(
        "import os\nCONFIG, URL = open('config.txt').read(), os.environ['DATABASE_URL']\n"
        "def f(): return CONFIG + URL[-1]"
    )
    Path("script.py").write_text(
        "import os, hpcdispatch as hd, model\nKEY = os.environ['MY_API_KEY']\n"
        "with hd.Dispatcher('run', hd.Local(cores=1)) as d:\n"
        "    print(d.submit(model.f).result(), d.submit(lambda: KEY[-1]).result())"
    )
    assert subprocess.check_output([sys.executable, "script.py"], text=True) == "ao e\n"
    wait_for(lambda: not Path("run/clients/000001/environment").exists())
    assert files_holding("secret-") == []


def test_a_setup_may_name_the_home_of_a_user_that_the_node_does_not_know():
    setup = "false && source ~nobody-here/env.sh || true"
    with hd.Dispatcher("run", hd.Local(cores=1, setup=setup), max_failed_jobs=0) as d:
        assert d.submit(abs, -1).result() == 1
