"""What the docs' examples take for granted, as a reader's own code would supply it."""

from pathlib import Path

temperatures, sizes, widths = [1.0, 2.0], [8, 16], [0.5]
samples = [{"id": "a", "fq": "a.fq", "fastq": "a.fq"}]


def simulate(T=1.0, L=1, i=0):
    return {"energy": -T * L}


def advance(state, rate):
    state["step"] += rate


def build_mesh(path):
    return f"mesh of {path}"


def solve(mesh, speed):
    return speed


def draw(flows):
    Path("plots").write_text(str(flows))


def align(id, fq, fastq):
    Path(f"{id}.sam").touch()


def peak(x, width):
    return x * width
