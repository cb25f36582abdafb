"""A trial is a function that returns figures. Each runs in a new process and an empty folder."""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import hpcdispatch as hd

_MARK = "BENCHMARK_TRIAL"


class Trial:
    def __init__(self, function, *arguments):
        self.folder = Path(tempfile.mkdtemp(prefix="trial"))
        (self.folder / "call").write_bytes(pickle.dumps((function, arguments)))
        self.start()

    def start(self):
        with (self.folder / "log").open("a") as log:
            self.driver = subprocess.Popen(
                [sys.executable, "-m", __name__],
                cwd=self.folder,
                env={**os.environ, _MARK: str(self.folder), "BENCHMARK_LAUNCH": str(time.time())},
                stdout=log,
                stderr=log,
            )

    @property
    def has_ended(self):
        return (self.folder / "figures").exists() or self.driver.poll() is not None

    def figures(self):
        path = self.folder / "figures"
        return pickle.loads(path.read_bytes()) if path.exists() else None

    def cancel_jobs(self):
        """Returns whether it had any."""
        listing = subprocess.check_output(["squeue", "--me", "-h", "-o%F %Z"], text=True)
        jobs = {line.split()[0] for line in listing.splitlines() if str(self.folder) in line}
        if jobs:
            subprocess.run(["scancel", *jobs], check=True)
        return bool(jobs)

    def end(self):
        from hpcdispatch.processes import kill_marked

        kill_marked(lambda environ: environ.get(_MARK) == str(self.folder))
        self.driver.wait()
        while self.cancel_jobs():
            time.sleep(0.2)
        shutil.rmtree(self.folder, ignore_errors=True)


def measure(function, *arguments):
    trial = Trial(function, *arguments)
    try:
        trial.driver.wait(1800)
        if (figures := trial.figures()) is None:
            log = (trial.folder / "log").read_text()[-3000:]
            raise RuntimeError(f"{function.__name__}{arguments} failed:\n{log}")
        return figures
    finally:
        trial.end()


def since_launch():
    return time.time() - float(os.environ["BENCHMARK_LAUNCH"])


def timed(function, *arguments):
    """Its seconds, and what it returned."""
    began = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - began, result


def await_tasks(condition):
    while not condition((status := hd.Run("run").status())["tasks"]):
        assert status["state"] == "running", status["reason"]
        time.sleep(1)


def manager():
    """Its process, and those of its head if that is Ray's."""
    process = psutil.Process(hd.Run("run").status()["manager"]["pid"])
    heads = [child for child in process.children() if "--head" in child.cmdline()]
    return [process, *heads, *(each for head in heads for each in head.children(recursive=True))]


def peak_mebibytes(*processes):
    statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in processes)
    return sum(int(status.partition("VmHWM:")[2].split()[0]) for status in statuses) / 1024


def cpu_seconds(*processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


if __name__ == "__main__":
    function, arguments = pickle.loads(Path("call").read_bytes())
    Path("figures.draft").write_bytes(pickle.dumps(function(*arguments)))
    Path("figures.draft").replace("figures")
