"""Hydra applications with `hydra/launcher=hpcdispatch`."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import hpcdispatch as hd

import work
from helpers import copy_work, finished, job_ids, results, start, status, wait_for

APP = """
import hydra
import hpcdispatch as hd
import work
{top}

@hydra.main(version_base=None, config_path=".", config_name="config")
def main(cfg):
    work.note("start", cfg.i)
    {body}

if __name__ == "__main__":
    main()
"""
CONFIG = "i: 0\nscale: 10\nfolder: ${hydra:runtime.output_dir}\nstamp: ${now:%f}\n"


def write_app(body="return cfg.i * cfg.scale", top="", config=""):
    copy_work()
    Path("app.py").write_text(APP.format(body=body, top=top))
    Path("config.yaml").write_text(CONFIG + config)


def launch(line, scheduler="local", **options):
    options = {"run_dir": "run", "scheduler": scheduler, "cores": 1, **options}
    keys = [f"hydra.launcher.{key}={value}" for key, value in options.items()]
    dated = "hydra.sweep.dir=multirun/${now:%H%M%S%f}"
    words = ["-m", "hydra/launcher=hpcdispatch", dated, *keys, *shlex.split(line)]
    return start(sys.executable, "-B", "app.py", *words)


def test_a_rerun_reuses_trials_and_notices_edits():
    write_app()
    finished(launch("i=1,2 +opt.name=adam"))
    rows = hd.Run("run").results()
    assert [(row["i"], row["opt.name"], row["result"]) for row in rows] == [
        (1, "adam", 10),
        (2, "adam", 20),
    ]
    assert set(rows[0]) - {"i", "opt.name", "output_dir"} == {
        *("result", "status", "error", "seconds", "peak_memory")
    }
    assert Path(rows[0]["output_dir"], ".hydra/config.yaml").is_file()

    finished(launch("i=0,1,2 +opt.name=adam", walltime="1h"))
    assert work.noted("start") == [1, 2, 0]
    assert (max(Path("multirun").iterdir()) / "1").samefile(rows[0]["output_dir"])

    Path("config.yaml").write_text(CONFIG.replace("10", "100"))
    finished(launch("i=1 +opt.name=adam"))
    assert results()[-1] == 100

    write_app("return -cfg.i")
    said = finished(launch("i=1 +opt.name=adam"), expect=1).stderr
    assert "has changed" in said and "hydra.launcher.on_code_change" in said
    assert "Traceback" not in said
    finished(launch("i=1 +opt.name=adam", on_code_change="rerun"))
    assert results() == [-1]


def test_a_trial_whose_folder_is_lost_or_written_over_runs_again():
    write_app("open(cfg.folder + '/out', 'w').write(str(cfg.i))")
    for values in ("1,2", "3", "1,2"):
        finished(launch(f"i={values} hydra.sweep.dir=fixed"))
    assert work.noted("start") == [1, 2, 3, 1]
    assert Path("fixed/0/out").read_text() == "1"
    finished(launch("i=5"))
    shutil.rmtree("multirun")
    finished(launch("i=5"))
    assert [path.read_text() for path in Path("multirun").glob("*/0/out")] == ["5"]


def test_code_and_variables_that_only_the_configuration_names(monkeypatch):
    Path("model.py").write_text("def weight(): return 1")
    config = "a: {_target_: model.weight}\nb: {_target_: __main__.bias}\nc: ${oc.env:SHIFT}\n"
    body = "return [*map(hydra.utils.instantiate, (cfg.a, cfg.b)), cfg.c]"
    write_app(body, "import model\ndef bias(): return 2", config)
    monkeypatch.setenv("SHIFT", "x")
    finished(launch("i=1"))
    assert results() == [[1, 2, "x"]]
    monkeypatch.setenv("SHIFT", "y")
    assert "the variable SHIFT" in finished(launch("i=1"), expect=1).stderr
    monkeypatch.setenv("SHIFT", "x")
    Path("model.py").write_text("def weight(): return 5")
    assert "model.weight" in finished(launch("i=1"), expect=1).stderr


def test_a_trial_that_uses_its_number_is_not_reused_under_another():
    write_app("return HydraConfig.get().job.num", "from hydra.core.hydra_config import HydraConfig")
    finished(launch("i=1"))
    finished(launch("i=0,1"))
    assert [(row["i"], row["result"]) for row in hd.Run("run").results()] == [
        (1, 0),
        (0, 0),
        (1, 1),
    ]


def test_a_trial_goes_on_from_its_checkpoint_in_its_first_folder():
    body = """steps = hd.restore([]) + [cfg.folder]
    while len(steps) < 2:
        hd.checkpoint(steps); work.note("saved", 0); work.time.sleep(0.1)
    return steps"""
    write_app(body)
    first = launch("i=1")
    wait_for(lambda: work.noted("saved"))
    first.kill()
    first.communicate()
    hd.Run("run").pause()
    finished(launch("i=1"))
    [[before, after]] = results()
    assert before == after


def test_batches_keep_their_job_and_a_failure_is_hydras(slurm):
    write_app("return 1 / (3 - cfg.i)")
    Path("hpcdispatch.toml").write_text('[site]\nscheduler = "slurm"\npoll_interval = "2s"')
    line = "i=0,1,2,3 hydra.sweeper.max_batch_size=1"
    said = finished(launch(line, "null", profile="site", max_jobs=1, **slurm.options), expect=1)
    assert "Error executing job with overrides: ['i=3']" in said.stderr
    assert "ZeroDivisionError" in said.stderr
    assert (len(job_ids()), slurm.queued()) == (1, [])
    assert (status()["tasks"]["done"], status()["tasks"]["failed"]) == (3, 1)


def test_bad_options_are_refused_in_a_line():
    write_app()
    for options, words in [
        ({"walltime": 30}, "ambiguous"),
        ({"task_cores": 9}, "does not fit in any job"),
    ]:
        said = finished(launch("i=1", **options), expect=1).stderr
        assert words in said and "Traceback" not in said
    assert not work.noted("start")


def test_an_adapter_is_imported_only_on_use():
    code = (
        "import hpcdispatch as hd, sys; hd.Dispatcher; print({'hydra', 'joblib'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
