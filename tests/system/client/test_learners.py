"""run_learners, with the real adaptive."""

import math
import os
import time
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

import adaptive
import numpy as np
import pandas as pd
import pytest

import hpcdispatch as hd

import work
from helpers import job_ids, wait_for, warn_jobs


def loaded(learner, fname):
    fresh = learner.new()
    fresh.load(fname)
    return fresh


def test_learners_outlive_their_jobs_and_lose_no_finished_point():
    def slow(i):
        return work.square(i, seconds=0 if Path("gate").exists() else 1)

    learners = [adaptive.SequenceLearner(slow, range(start, start + 20)) for start in (0, 20)]
    with hd.Dispatcher("run", hd.Local(cores=2)) as d:
        run = hd.run_learners(d, learners, ["a.pickle", "b.pickle"], goal=None)
        wait_for(lambda: {0, 20} <= {*work.noted("end")})
        warn_jobs()
        wait_for(lambda: len(job_ids()) >= 2 and Path("b.pickle").exists())
        work.open_gate()
        run.wait()
    assert loaded(learners[1], "b.pickle").result() == [i * i for i in range(20, 40)]
    assert len(work.noted("end")) <= 40 + 2 * (len(job_ids()) - 1)  # One in flight at each warning.
    assert len(pd.read_pickle("dataframe.a.pickle")) == 20
    assert run.to_dataframe().groupby("fname").size().tolist() == [20, 20]


def test_every_kind_of_learner_and_goal():
    def line():
        return adaptive.Learner1D(math.sin, (0, 5))

    square = [(0, 1), (0, 1)]
    earlier = line()
    earlier.tell(1.2345, 99.0)
    earlier.save("{fname}")
    cases = {
        "{fname}": (line(), 10),
        "loss": (line(), 0.05),
        "2d": (adaptive.Learner2D(sum, square), 12),
        "nd": (adaptive.LearnerND(sum, square), lambda learner: learner.npoints > 8),
        "mean": (adaptive.AverageLearner(lambda seed: seed % 3, atol=0.1), 6),
        ("left", "right"): (adaptive.BalancingLearner([line(), line()]), 7),
    }

    def run_all():
        with hd.Dispatcher("run", hd.Local(cores=2)) as d:
            for fname, (learner, goal) in cases.items():
                run = hd.run_learners(d, [learner], [fname], goal=goal, dataframe_format="csv")
                run.wait()
                run.load()

    run_all()
    learner = {name: case[0] for name, case in cases.items()}
    assert (learner["{fname}"].npoints, learner["{fname}"].data[1.2345]) == (10, 99.0)
    assert learner["loss"].loss() <= 0.05
    assert [learner[name].npoints for name in ("2d", "nd", "mean")] == [12, 9, 6]
    assert min(loaded(line(), name).npoints for name in ("left", "right")) == 7
    assert len(pd.read_csv("dataframe.2d.csv")) == 12
    jobs = job_ids()
    run_all()
    assert job_ids() == jobs


def test_a_goal_may_be_a_time():
    def run_until(goal, fname):
        endless = adaptive.Learner1D(lambda x: time.sleep(0.1) or x, (0, 1))
        hd.run_learners(d, [endless], [fname], goal=goal).wait()

    with hd.Dispatcher("run", hd.Local(cores=1)) as d:
        run_until(timedelta(seconds=2), "span")
        run_until(soon := datetime.now() + timedelta(seconds=3), "clock")
        assert datetime.now() > soon
    assert hd.Run("run").results()[0]["seconds"] >= 2


def test_points_run_on_all_the_tasks_cores_and_are_saved_as_they_come():
    def point(i):
        work.gated(i, first_gated=4)
        assert i != 6, "six is bad"
        return os.environ["OMP_NUM_THREADS"]

    learner = adaptive.SequenceLearner(point, range(7))
    with hd.Dispatcher("run", hd.Local(cores=2)) as d:
        options = {"save_interval": 0.2, "runner_kwargs": {"retries": 1}, "save_dataframe": False}
        run = hd.run_learners(d.options(cores=2), [learner], ["f"], goal=None, **options)
        wait_for(lambda: {4, 5} <= {*work.noted("start")} and run.load()[0].npoints == 4)
        with pytest.raises(ValueError, match="another goal or learner saves to"):
            hd.run_learners(d, [learner], ["f"], goal=5)
        work.open_gate()
        with pytest.raises(RuntimeError, match="six is bad"):
            run.wait()
    assert (work.noted("start").count(6), {*learner.data.values()}) == (2, {"1"})


@pytest.mark.parametrize(
    ("fnames", "options", "words"),
    [
        (["a", "b", "c"], {}, "2 learners and 3 file names"),
        (["a", "./a"], {}, "Several learners have the file"),
        (["a", "cut"], {}, "cut cannot be read"),
        (["a", "b"], {"goal": "100"}, "goal='100' must be"),
        (["a", "b"], {"dataframe_format": "xls"}, "must be one of"),
        (["a", "b"], {"runner_kwargs": {"retry": 1}}, "Did you mean 'retries'"),
    ],
)
def test_bad_input_submits_nothing_and_overwrites_nothing(fnames, options, words):
    learners = [adaptive.Learner1D(abs, (0, 1)) for _ in range(2)]
    learners[1].save("cut")
    Path("cut").write_bytes(cut := Path("cut").read_bytes()[:15])
    with hd.Dispatcher("run", hd.Local()) as d, pytest.raises(ValueError, match=words):
        hd.run_learners(d, learners, fnames, **{"goal": 5, **options})
    assert (hd.Run("run").results(), Path("cut").read_bytes()) == ([], cut)


def test_data_frames_never_clash_and_never_fail_a_learner():
    def line(x, matrix):
        return x

    matrices = {"w_0.1": 1, "w_0.2": 2, "odd": np.eye(2)}
    learners = [adaptive.Learner1D(partial(line, matrix=m), (0, 1)) for m in matrices.values()]
    with hd.Dispatcher("run", hd.Local(cores=1)) as d:
        hd.run_learners(d, learners, matrices, goal=5).wait()
    assert sorted(map(str, Path().glob("dataframe*"))) == [
        f"dataframe.w_0.{i}.pickle" for i in "12"
    ]
    assert loaded(learners[2], "odd").npoints >= 5
