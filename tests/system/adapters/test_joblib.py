"""joblib and scikit-learn on `Dispatcher.joblib`."""

import json
import multiprocessing
import os
import time
from pathlib import Path

import joblib
import numpy as np
import pytest
from joblib import Parallel, delayed

import hpcdispatch as hd

import work
from helpers import finished, job_ids, script, squares, status, wait_for


@pytest.fixture
def d():
    with hd.Dispatcher("run", hd.Local(cores=2)) as d, joblib.parallel_config(backend=d.joblib()):
        yield d


def inner_backend(i):
    nested = Parallel(2)
    return nested(delayed(abs)(-n) for n in range(i)), type(nested._backend).__name__


def test_each_call_is_a_task_and_a_rerun_redoes_none():
    for batch_size in (7, "auto", 1):
        with hd.Dispatcher("run", hd.Local(cores=1)) as d:
            loop = Parallel(backend=d.joblib(), batch_size=batch_size)
            assert loop(delayed(work.square)(i) for i in range(1500)) == squares(1500)
            assert len(set(loop(delayed(os.urandom)(8) for _ in range(5)))) == 5
    assert sorted(work.noted("start")) == list(range(1500))
    assert {name: each["done"] for name, each in status()["names"].items()} == {
        "square": 1500,
        "urandom": 5,
    }
    assert hd.Run("run").results("square")[3]["i"] == 3


def fill(array, i):
    array[i] = i + 1


def test_a_write_to_a_memory_map_is_refused_and_not_lost(d):
    mapped = np.memmap("mapped", float, "w+", shape=200_000)
    assert Parallel()(delayed(np.sum)(mapped) for _ in range(2)) == [0, 0]
    for part in (mapped, mapped[:4]):
        with pytest.raises(ValueError, match="read-only"):
            Parallel()(delayed(fill)(part, i) for i in range(2))
    assert d.submit(fill, mapped[:4].copy(), 0).result() is None


def test_generators_nested_calls_and_sequential_calls(d):
    unordered = Parallel(return_as="generator_unordered")(
        delayed(work.gated)(i, first_gated=3) for i in (3, 2)
    )
    assert next(unordered) == 4
    ordered = Parallel(return_as="generator")(delayed(inner_backend)(i) for i in (1, 2))
    assert list(ordered) == [([0], "ThreadingBackend"), ([0, 1], "ThreadingBackend")]
    work.open_gate()
    assert list(unordered) == [9]
    assert Parallel(1)([delayed(os.getpid)()]) == [os.getpid()]
    assert Parallel()([]) == []


def test_an_error_a_timeout_and_an_early_exit_cancel_the_other_calls(d):
    with Parallel() as loop:
        with pytest.raises(ValueError, match="0 is bad"):
            loop([delayed(work.gated)(1), delayed(work.fail_on)(0, [0])])
        with pytest.raises(TypeError, match="cannot be pickled"):
            loop(delayed(len)([] if i < 50 else (n for n in "")) for i in range(99))
        assert loop([delayed(abs)(-1)]) == [1]
    with pytest.raises(multiprocessing.TimeoutError):
        Parallel(timeout=0.5)([delayed(work.gated)(2)])
    results = Parallel(return_as="generator")(delayed(work.gated)(i, 4) for i in (3, 4))
    assert next(results) == 9
    with pytest.warns(UserWarning, match="cancelled"):
        results.close()
    gated = status()["names"]["gated"]
    assert (gated["done"], gated["failed"], gated["cancelled"]) == (1, 1, 2)


def overlap(i):
    began = time.monotonic()
    time.sleep(0.2)
    return began, time.monotonic(), hd.current_task().cores


def test_n_jobs_and_options():
    with hd.Dispatcher("run", hd.Local(cores=8)) as d:
        backend = d.options(cores=2, name="wide").joblib()
        spans = Parallel(2, backend)(delayed(overlap)(i) for i in range(8))
    assert max(sum(began <= at < ended for began, ended, _ in spans) for at, _, _ in spans) <= 2
    assert ({cores for *_, cores in spans}, [*status()["names"]]) == ({2}, ["wide"])


def test_all_jobs_are_asked_for_and_a_timeout_leaves_out_the_queue(slurm):
    def all_three(i):
        work.note("start", i)
        while len(work.noted("start")) < 3:
            time.sleep(0.1)
        return os.environ["HPCDISPATCH_JOB_ID"]

    with hd.Dispatcher("run", slurm.scheduler(max_jobs=3)) as d:
        assert len({*Parallel(-1, d.joblib())(delayed(all_three)(i) for i in range(3))}) == 3
    late = slurm.scheduler(setup="sleep 4")
    with hd.Dispatcher("late", late) as d:
        assert Parallel(-1, d.joblib(), timeout=3)([delayed(abs)(-1)]) == [1]


class CountedArray(np.ndarray):
    pickles = 0

    def __reduce_ex__(self, protocol):
        CountedArray.pickles += 1
        return np.asarray(self).__reduce_ex__(protocol)


def test_a_large_array_is_read_once_in_each_loop(d):
    table = np.arange(200_000.0).view(CountedArray)
    assert Parallel()(delayed(np.take)(table, i) for i in range(50)) == list(range(50))
    assert CountedArray.pickles == 2  # To store it, and for the keys.
    assert sum(file.stat().st_size > table.nbytes for file in Path("run/blobs").iterdir()) == 1
    table += 1
    assert Parallel()(delayed(np.take)(table, i) for i in range(2)) == [1, 2]


SEARCH = """
import json, sys
import joblib, sklearn
from sklearn.datasets import make_classification
from sklearn.inspection import permutation_importance
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.tree import DecisionTreeClassifier
import hpcdispatch as hd
import work

def score(model, X, y):
    if hd.current_task().seed:
        work.gated_after(hd.current_task().seed, ended=6)
    assert sklearn.get_config()["working_memory"] == 77
    return model.score(X, y)

def scores(n_jobs):
    X, y = make_classification(100, 5, random_state=0)
    tree, common = DecisionTreeClassifier(random_state=0), {"scoring": score, "n_jobs": n_jobs}
    search = GridSearchCV(tree, {"max_depth": [1, 2, 3, 4]}, error_score="raise", **common)
    search.fit(X, y)
    found = permutation_importance(search.best_estimator_, X, y, random_state=0, n_jobs=n_jobs)
    each = search.cv_results_["mean_test_score"], cross_val_score(tree, X, y, **common)
    return [array.tolist() for array in (*each, found.importances)]

with sklearn.config_context(working_memory=77):
    with hd.Dispatcher("run", hd.SLURM(**json.loads(sys.argv[1]))) as d:
        with joblib.parallel_config(backend=d.joblib()):
            ours = scores(-1)
    assert ours == scores(1)
"""


def test_scikit_learn_through_a_cancelled_job_and_a_killed_driver(slurm):
    options = json.dumps({"cores": 1, "max_jobs": 1, "poll_interval": "2s", **slurm.options})
    driver = script(SEARCH, options)
    wait_for(lambda: work.noted("held") or driver.poll() is not None)
    slurm.cancel(*job_ids("running"))
    wait_for(lambda: len(work.noted("held")) > 1 or driver.poll() is not None)
    driver.kill()
    assert driver.wait() < 0, driver.communicate()[1]
    work.open_gate()
    finished(script(SEARCH, options))
    assert "30 finished tasks reused" in finished(script(SEARCH, options)).stderr
    assert len(work.noted("end")) == len(set(work.noted("end"))) == 25
    assert {name: each["done"] for name, each in status()["names"].items()} == {
        "DecisionTreeClassifier._fit_and_score": 25,
        "DecisionTreeClassifier._calculate_permutation_scores": 5,
    }


def test_the_usual_mistakes_name_their_remedy(d):
    with pytest.raises(AttributeError, match=r"backend=d\.joblib\(\)"):
        joblib.parallel_config(backend=d)
    with pytest.raises(ValueError, match="Make a new Dispatcher"):
        d.on_code_change = "rerun"
