"""A child gives the answer of an ordinary call, and is reused only while that stands."""

import os
from pathlib import Path

import pytest

import hpcdispatch as hd

import work
from helpers import finished, results, script, wait_for

SCRIPT = """
import os, sys
import hpcdispatch as hd
import model

def parent():
    os.environ["FROM_PARENT"] = "p"
    os.chdir("data")
    return hd.current_task().dispatcher.submit(model.child).result()

model.SCALE = 3
os.environ["FROM_SCRIPT"] = "s"
with hd.Dispatcher("run", hd.Local(cores=1), on_code_change=sys.argv[1]) as d:
    future = d.submit(parent)
    if len(sys.argv) > 2:
        open("model.py", "w").write("raise SystemExit")
    print(*future.result())
"""
MODEL = """
import os
SCALE = 1
def child():
    return SCALE * int(open("n").read()), os.environ["FROM_PARENT"], os.environ["FROM_SCRIPT"]
"""


def test_a_child_is_an_ordinary_call_and_its_parent_rests_on_what_it_read():
    Path("data").mkdir()
    Path("data/n").write_text("2")
    Path("model.py").write_text(MODEL)
    assert finished(script(SCRIPT, "error", "edit")).stdout == "6 p s\n"
    Path("model.py").write_text(f"{MODEL}# A comment.")
    assert "1 finished task reused" in finished(script(SCRIPT, "error")).stderr
    Path("data/n").write_text("5")
    assert "the file data/n" in finished(script(SCRIPT, "error"), expect=1).stderr
    assert finished(script(SCRIPT, "rerun")).stdout == "15 p s\n"
    assert results() == [(15, "p", "s")] * 2


WITH_INITIALIZER = """
import os, sqlite3, sys
import numpy as np
import hpcdispatch as hd
import model

DB, STATE, CONFIG, SCALE = None, {"base": 10}, {"offset": 0}, 1
_CACHE = {}

def set_up():
    global DB
    DB = sqlite3.connect(":memory:")
    STATE["pid"], STATE["large"] = os.getpid(), np.random.rand(10**6)
    model.connect()
    assert CONFIG["offset"] == 0 and SCALE == 1

def cached(name):
    if name not in _CACHE:
        _CACHE[name] = os.getpid()
    return _CACHE[name]

def scaled(x):
    return x * SCALE + CONFIG["offset"]

def child(x):
    pids = {STATE["pid"], model.STATE["pid"], model.PID, cached("pid"), os.getpid()}
    assert len(pids) == 1 and DB.execute("select 1").fetchone()
    open("children", "a").write(".")
    return scaled(x) + STATE["base"], model.STATE["mode"], model.K, np.lib.ours

def parent():
    global SCALE
    cached("pid")
    submit = hd.current_task().dispatcher.submit
    found = [submit(child, 1).result()]
    SCALE, CONFIG["offset"], model.K = 2, 100, 1
    found.append(submit(child, 1).result())
    if not hd.current_task().attempt:
        os._exit(1)
    return found

model.STATE["mode"], model.K, np.lib.ours = "fast", 7, "set"
with hd.Dispatcher("run", hd.Local(cores=1), initializer=set_up, max_retries=1) as d:
    print(d.submit(parent).result())
"""
SET_UP_MODEL = """
import os
STATE, PID, K = {"mode": "slow"}, None, 1
def connect():
    global PID
    STATE["pid"] = PID = os.getpid()
"""


def test_a_child_has_its_own_slots_set_up_and_the_changes_of_its_parent_and_the_script():
    Path("model.py").write_text(SET_UP_MODEL)
    printed = finished(script(WITH_INITIALIZER)).stdout
    assert printed == "[(11, 'fast', 7, 'set'), (112, 'fast', 1, 'set')]\n"
    assert Path("children").read_text() == ".."
    assert sum(path.stat().st_size for path in Path("run").rglob("*")) < 10**6


CHANGES_SET_UP = """
import decimal, gc, os, sqlite3, weakref
import pandas as pd
import hpcdispatch as hd
import model

def one(): return 1
def two(): return 2
ACT, STEP, TABLE = None, one, None

def set_up():
    global ACT, TABLE
    ACT, TABLE, decimal.getcontext().prec = one, pd.DataFrame({"x": [1, 2, STEP() + 2]}), 50
    model.MODE, model.BIG = "gpu", model.Big()
    model.STATE |= {"db": sqlite3.connect(":memory:"), "a": 1, "long": [0] * 2000, "fast": True}

def look(levels):
    if levels:
        return hd.current_task().dispatcher.submit(look, levels - 1).result()
    state = {**model.STATE, "long": sum(model.STATE["long"]), "db": bool(model.STATE["db"])}
    return ACT(), STEP(), int(TABLE.x.sum()), model.MODE, sorted(state.items())

def parent():
    global ACT, STEP
    ACT, STEP, model.MODE = two, two, "cpu"
    TABLE["x"] *= 10
    model.STATE["long"][1234], model.STATE["fast"] = 5, False
    model.STATE["calls"] = model.STATE["long"][1234]
    assert look(0) == look(1) == look(2), (look(0), look(1), look(2))
    return look(0)

def plain():
    held, model.BIG = weakref.ref(model.BIG), None
    gc.collect()
    return held(), decimal.getcontext().prec

with hd.Dispatcher("run", hd.Local(cores=1), initializer=set_up) as d:
    print(*d.submit(parent).result()[:4], *d.submit(plain).result())
"""


def test_descendants_see_a_parents_changes_to_what_the_initializer_has_set_up():
    Path("model.py").write_text('MODE, STATE, BIG = "cpu", {"fast": False}, None\nclass Big: pass')
    assert finished(script(CHANGES_SET_UP)).stdout == "2 2 60 cpu None 50\n"


EDITED = """
import os, sys
import hpcdispatch as hd

STATE = {{"factor": {factor}}}

def set_up():
    STATE["pid"] = os.getpid()

def child():
    open("children", "a").write(".")
    return STATE["factor"] * int(open("n").read())

def parent():
    found = hd.current_task().dispatcher.submit(child).result()
    assert {is_fixed}
    return found

options = dict(initializer=set_up, max_retries=1, on_code_change=sys.argv[1])
with hd.Dispatcher("run", hd.Local(cores=1), **options) as d:
    print(d.submit(parent).result())
"""


@pytest.mark.parametrize(("factor", "n", "change"), [(2, 1, ""), (3, 1, "STATE"), (2, 5, "file n")])
def test_a_parent_that_was_fixed_asks_before_it_redoes_children(factor, n, change):
    Path("n").write_text("1")
    finished(script(EDITED.format(factor=2, is_fixed=False), "error"), expect=1)
    Path("n").write_text(str(n))
    fixed = EDITED.format(factor=factor, is_fixed=True)
    if change:
        assert change in finished(script(fixed, "error"), expect=1).stderr.splitlines()[-1]
    assert Path("children").read_text() == "."
    assert finished(script(fixed, "rerun")).stdout == f"{factor * n}\n"
    assert len(Path("children").read_text()) == 1 + bool(change)


def read_n():
    return Path("n").read_text()


def read_and_wait():
    return read_n(), work.gated(0)


def reads_through_a_child(is_still_running):
    submit = hd.current_task().dispatcher.submit
    if is_still_running:
        return submit(read_and_wait).result()
    return submit(read_n).result(), submit(work.gated, 0).result()


@pytest.mark.parametrize("is_still_running", [False, True])
def test_a_rerun_sees_that_a_child_of_a_running_parent_has_read_an_edited_file(is_still_running):
    Path("n").write_text("old")
    with hd.Dispatcher("run", hd.Local(cores=1)) as d:
        d.submit(reads_through_a_child, is_still_running)
        wait_for(lambda: work.noted("start"))
        d.detach()
    Path("n").write_text("newer")
    with hd.Dispatcher("run", hd.Local(cores=1), on_code_change="rerun") as d:
        parent = d.submit(reads_through_a_child, is_still_running)
        work.open_gate()
        assert parent.result()[0] == "newer"


def restarted_after_an_edit():
    found = hd.current_task().dispatcher.submit(read_n).result()
    if found == "old":
        Path("n").write_text("newer")
        os._exit(1)
    return found


def test_a_parent_that_starts_again_by_itself_redoes_what_has_changed():
    Path("n").write_text("old")
    with hd.Dispatcher("run", hd.Local(cores=1), max_retries=1) as d:
        assert d.submit(restarted_after_an_edit).result() == "newer"
