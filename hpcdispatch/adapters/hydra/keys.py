"""The launcher's keys. Hydra loads this for every application, so it imports little."""

from hydra.core.config_store import ConfigStore

from hpcdispatch.client.option_names import JOB_KEYS, RUN_KEYS, TASK_KEYS

#: The options of tasks that a profile cannot hold.
OF_THE_SWEEP = ("name", "version", "force")


def register(launcher: type) -> None:
    """Offer it as `hydra/launcher=hpcdispatch`."""
    defaults = {
        "_target_": f"{launcher.__module__}.{launcher.__name__}",
        "run_dir": "${hydra.sweep.dir}/.hpcdispatch/${now:%Y%m%d-%H%M%S}",
        **dict.fromkeys(("profile", "scheduler", *OF_THE_SWEEP)),
        **dict.fromkeys(sorted(JOB_KEYS | RUN_KEYS | TASK_KEYS)),
    }
    ConfigStore.instance().store("hpcdispatch", defaults, "hydra/launcher", provider="hpcdispatch")
