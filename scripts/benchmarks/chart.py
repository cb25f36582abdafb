"""The no-op rates as bars."""

from matplotlib.figure import Figure

DURABLE = ("hpcdispatch", "Parsl")


def draw(rates, path):
    tools = sorted(rates, key=rates.get)
    is_durable = [tool.startswith(DURABLE) or tool == "submitit" for tool in tools]
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    colours = ["#2f7ebc" if each else "#b8c2cc" for each in is_durable]
    bars = axes.barh(tools, [rates[tool] for tool in tools], color=colours, log=True)
    axes.bar_label(bars, fmt="{:,.0f}", padding=3)
    axes.set_xlabel("No-op tasks a second on two cores. Blue: each result is stored as it is made.")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
