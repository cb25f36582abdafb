"""Training with torch.distributed over two nodes, across walltimes. It needs `pip install torch`.

    scripts/private_slurm.py python examples/all_reduce.py

For GPUs, give the scheduler and the options `gpus`, and use the backend "nccl".
"""

import time

import hpcdispatch as hd


def train(steps):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    first, weight = hd.restore((0, torch.zeros(1)))
    for step in range(first, steps):
        gradient = 2 * (weight - dist.get_rank())  # Each rank pulls toward its own number.
        dist.all_reduce(gradient)
        weight -= 0.05 * gradient / dist.get_world_size()
        time.sleep(0.5)
        hd.checkpoint((step + 1, weight), every="10m")
    dist.destroy_process_group()
    return {"weight": round(weight.item(), 4), "attempt": hd.current_task().attempt}


with hd.Dispatcher("run", hd.SLURM(nodes=2, cores=2, walltime="1m", poll_interval="5s")) as d:
    print(d.options(ranks=4).submit(train, steps=150).result())
