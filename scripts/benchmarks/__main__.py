"""Print Markdown tables of medians, with the range of interleaved runs in brackets."""

import argparse
import statistics
import sys
from collections import defaultdict

from benchmarks import adapters, files, footprint, many_jobs, many_nodes, mishaps, remote, speed
from benchmarks.tools import CORES, PEERS, TOOLS
from benchmarks.trial import measure

#: A slow tool runs fewer tasks, which flatters it, since all slow down as their tasks pile up.
NO_OPS = {
    "map": 1_000_000,
    "submit": 100_000,
    "ProcessPoolExecutor": 30_000,
    "adaptive-scheduler": 20_000,
    "submitit": 10,
    "submitit, batched by hand": 300_000,
}
OTHERS_NO_OPS = 3000


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def cell(values):
    if not values:
        return ""
    low, middle, high = map(number, (min(values), statistics.median(values), max(values)))
    return middle if low == high else f"{middle} ({low}-{high})"


def show(title, headers, rows):
    lines = [headers, ["---"] * len(headers), *rows]
    table = "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
    print(f"\n## {title}\n\n{table}", flush=True)


class Benchmark:
    def __init__(self, options):
        self.options, self.backends = options, options.backends
        self.scale = 0.002 if options.tiny else 1
        self.seconds = 0.2 if options.tiny else 5
        unwanted = {"Dask", "Ray"} - {backend.title() for backend in self.backends}
        tools = [
            tool
            for tool in TOOLS
            if not any(engine in tool for engine in unwanted)
            and (not options.tiny or tool.startswith(("hpcdispatch", "Cluster")))
        ]
        self.engines = [tool for tool in tools if tool.startswith(("Cluster", "plain"))]
        self.tools = [tool for tool in tools if "Cluster" not in tool and "TLS" not in tool]
        self.maps = [tool for tool in self.tools if tool.endswith("map")]

    def sized(self, count):
        return max(CORES + 2, int(count * self.scale))

    def table(self, title, trials, runs=None):
        """`trials` has a function and its arguments for each row. Returns the rows' medians."""
        if self.options.tiny:
            trials, runs = dict([*trials.items()][:1]), 1
        found = {row: defaultdict(list) for row in trials}
        for _ in range(runs or self.options.runs):
            for row, call in trials.items():
                print(f"{title}: {row}", file=sys.stderr)
                for name, value in measure(*call).items():
                    found[row][name].append(value)
        names = list(dict.fromkeys(name for figures in found.values() for name in figures))
        title += ", one run" if runs == 1 else ""
        show(title, ["", *names], [[row, *(cell(found[row][n]) for n in names)] for row in found])
        return {row: statistics.median(found[row][names[0]]) for row in found}

    def rates(self):
        counts = {
            tool: self.sized(NO_OPS.get(tool) or NO_OPS.get(tool.split()[-1], OTHERS_NO_OPS))
            for tool in self.tools
        }
        trials = {tool: (speed.no_ops, tool, count) for tool, count in counts.items()}
        trials["a bare loop, one write each"] = speed.bare_writes, self.sized(1_000_000)
        rates = self.table("No-op tasks", trials)
        if self.options.chart:
            from benchmarks.chart import draw

            draw({tool: rates[tool] for tool in self.tools}, self.options.chart)

    def start(self):
        tools = [t for t in self.tools if t in self.maps or (t in PEERS and "batched" not in t)]
        self.table("First result", {tool: (speed.first_result, tool) for tool in tools})

    def short(self):
        trials = {
            f"{tool}, {ms} ms": (speed.efficiency, tool, ms / 1000, 2 * self.seconds)
            for ms in (1, 10)
            for tool in self.maps
        }
        self.table("Short tasks", trials)

    def watched(self):
        names = "copies", "parses", "opens", "looks_up"
        self.table("Code in a slot", {n: (speed.watched, n, self.sized(2000)) for n in names})

    def cluster(self):
        """It takes more runs, since three of them differ by more than the tools do."""
        runs, count = 3 * self.options.runs, self.sized(OTHERS_NO_OPS)
        self.table("Cluster, no-ops", {t: (speed.no_ops, t, count) for t in self.engines}, runs)
        trials = {tool: (speed.efficiency, tool, 0.01, self.seconds) for tool in self.engines}
        self.table("Cluster, tasks of 10 ms", trials, runs)

    def mixed(self):
        trials = {
            f"{tool}, {order}": (speed.mixed_lengths, tool, order, self.seconds / 5)
            for tool in self.maps
            for order in ("shuffled", "shortest first", "longest first")
        }
        self.table("Lengths from 1 ms to 5 s", trials, runs=1)

    def array(self):
        trials = {b: (speed.large_array, b, 500 * self.scale) for b in self.backends}
        self.table("A 500 MB array", trials)

    def graphs(self):
        nodes = dict.fromkeys(self.backends, 100_000) | {"plain Dask": OTHERS_NO_OPS}
        self.table("A tree", {n: (speed.tree, n, self.sized(size)) for n, size in nodes.items()})
        self.table("A chain", {name: (speed.chain, name, self.sized(1000)) for name in nodes})

    def commands(self):
        trials = {b: (speed.commands, b, self.sized(10_000)) for b in self.backends}
        self.table("Commands", trials)

    def adapters(self):
        backends = [*self.backends, "loky"]
        trials = {b: (adapters.joblib_calls, b, 2 * self.seconds) for b in backends}
        self.table("joblib calls of 10 ms", trials)
        launchers, count = ("hpcdispatch", "submitit_slurm"), self.sized(100)
        trials = {each: (adapters.hydra_sweep, each, count, self.seconds / 5) for each in launchers}
        self.table("A Hydra sweep", trials)
        levels = 1 if self.options.tiny else 8
        self.table("Recursion", {b: (adapters.recursion, b, levels) for b in self.backends})

    def remote(self):
        trials = {
            f"{backend}, {title}": (trial, backend, self.sized(100_000))
            for backend in self.backends
            for title, trial in (
                ("laptop", remote.from_laptop),
                ("login node", remote.from_login_node),
            )
        }
        self.table("100,000 tasks out and back", trials)
        trials = {"": (remote.status, self.backends[0], self.sized(1_000_000))}
        self.table("Status of a million tasks, over ssh", trials, runs=1)

    def footprint(self):
        backend, million, seconds = self.backends[0], self.sized(1_000_000), 3 * self.seconds
        trials = {f"{b}, {million:,}": (footprint.large_run, b, million) for b in self.backends}
        trials[f"{backend}, {10 * million:,}"] = footprint.large_run, backend, 10 * million
        trials[f"{backend}, {million // 10:,} commands"] = (
            footprint.loud_commands,
            backend,
            million // 10,
        )
        self.table("Footprint", trials, runs=1)
        self.table("Idle", {b: (footprint.idle, b, million, seconds) for b in self.backends}, 1)
        self.table("Start-up", {"": (footprint.start_up,)})

    def reopen(self):
        backend, million = self.backends[0], self.sized(1_000_000)
        found = measure(footprint.finished_run, backend, million, self.options.runs)
        rows = [[row, *map(number, (a, b, a / b, *peak))] for row, (a, b, *peak) in found.items()]
        show("A finished run, one run", ["", "s", "beside, s", "times", "MiB"], rows)
        self.table("A new manager", {backend: (footprint.takeover, backend, million)}, runs=1)

    def files(self):
        backend = self.backends[0]
        for length, seconds in ((0.01, self.seconds), (8 * self.seconds, 8 * self.seconds)):
            found = measure(files.operations, backend, length, seconds)
            roles, kinds = (sorted(set(part)) for part in zip(*found, strict=True))
            rows = [[role, *(number(found[role, kind]) for kind in kinds)] for role in roles]
            show(f"File operations, tasks of {length:g} s, one run", ["", *kinds], rows)
        seconds, microseconds = 3 * self.seconds, self.sized(2000)
        trials = {b: (files.delayed, b, seconds, microseconds) for b in self.backends}
        self.table("Tasks of 10 ms on a slow file system", trials, runs=1)

    def mishaps(self):
        tools = [tool for tool in self.tools if tool not in self.maps]
        count = 9 if self.options.tiny else 120
        verdicts = [
            mishaps.meet(mishap, tools, count, 300 if self.options.tiny else 120)
            for mishap in mishaps.MISHAPS
        ]
        show("Mishaps, one run", ["", *mishaps.MISHAPS], zip(tools, *verdicts, strict=True))

    def nodes(self):
        sizes, seconds = ([1], 2) if self.options.tiny else ([8, 32], 30)
        trials = {
            f"{backend}, {size} nodes": (many_nodes.heads_cost, backend, size, seconds)
            for backend in self.backends
            for size in sizes
        }
        self.table("Real runners", trials, runs=1)

    def jobs(self):
        jobs, minutes = self.sized(1000), 1 if self.options.tiny else 6
        self.table("Simulated jobs", {f"{jobs:,}": (many_jobs.manage, jobs, minutes)}, runs=1)


PARTS = (
    *("rates", "start", "short", "watched", "cluster", "mixed", "array", "graphs", "commands"),
    *("adapters", "remote", "footprint", "reopen", "files", "mishaps", "nodes", "jobs"),
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--backends", nargs="+", choices=["dask", "ray"], default=["dask", "ray"])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="one row of each table, and no peers")
    parser.add_argument("--chart", help="a picture file for the no-op rates")
    benchmark = Benchmark(parser.parse_args())
    for part in benchmark.options.only:
        getattr(benchmark, part)()
