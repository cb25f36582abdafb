"""Job headers for six centres, by options alone. None has been run at its centre.

The options follow the centres' guides and their users' reports, and limits change: check the
script against your centre's guide. To print one: python examples/centres.py perlmutter
"""

import sys

import hpcdispatch as hd

CENTRES = {
    "perlmutter": hd.SLURM(cores=128, gpus=4, constraint="gpu", qos="regular", account="m1234_g"),
    # It refuses --mem and --gres, so leave memory and gpus out.
    "stampede3": hd.SLURM(cores=48, partition="skx"),
    "delftblue": hd.SLURM(cores=16, memory_per_core="2G", partition="compute"),
    "polaris": hd.PBS(
        nodes=10,
        cores=32,
        chunk="system=polaris",
        account="MyProject",
        directives=["-l filesystems=home:eagle"],
    ),
    "derecho": hd.PBS(cores=64, memory="480G", gpus=4, queue="main", account="UABC0001"),
    "gadi": hd.PBS(
        resources="ncpus",
        cores=48,
        memory="190G",
        project="ab12",
        directives=["-l storage=scratch/ab12+gdata/ab12", "-l jobfs=10GB"],
    ),
}

if __name__ == "__main__":
    print(CENTRES[sys.argv[1]].job_script(), end="")
