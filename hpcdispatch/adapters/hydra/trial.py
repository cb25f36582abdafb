"""One trial of a sweep: what makes it the same as an earlier one, and how a slot runs it."""

import copy
import os
import pickle
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.core.utils import run_job, setup_globals
from hydra.types import HydraContext, TaskFunction
from hydra.utils import get_object
from omegaconf import DictConfig, OmegaConf, flag_override
from omegaconf.resolvers import oc

from hpcdispatch.journal.records import HIDDEN
from hpcdispatch.tasks import values
from hpcdispatch.tasks.code.modules import OwnModules, is_users, script_source
from hpcdispatch.tasks.context import task_runtime

_OUTPUT_DIR = "hydra.runtime.output_dir"
_DOTTED_NAME = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)+")
_NUMBER = re.compile(rb"\bjob\b['\"\]]*[.\['\"]+(num|id)\b")


class Trial:
    """A trial's whole configuration, as it was composed when the sweep was launched."""

    def __init__(self, config: DictConfig) -> None:
        self.config = config

    @classmethod
    def numbered(cls, config: DictConfig, number: int) -> "Trial":
        with flag_override(config, ["readonly", "struct"], False):
            job = config.hydra.job
            job.id, job.num = str(number), number
            for name in job.env_copy:  # They may be secrets, and all variables travel anyway.
                job.env_set.pop(name, None)
        outer = HydraConfig.instance().cfg
        try:
            HydraConfig.instance().set_config(config)
            folder = os.path.join(config.hydra.sweep.dir, str(config.hydra.sweep.subdir))
        finally:
            HydraConfig.instance().cfg = outer
        (trial := cls(config)).output_dir = os.path.abspath(folder)
        return trial

    @property
    def output_dir(self) -> str:
        return str(self.config.hydra.runtime.output_dir)

    @output_dir.setter
    def output_dir(self, folder: str) -> None:
        runtime = self.config.hydra.runtime
        with flag_override(runtime, "readonly", False):
            runtime.output_dir = folder.replace("${", r"\${")

    @property
    def task_config(self) -> DictConfig:
        return OmegaConf.masked_copy(self.config, [str(k) for k in self.config if k != "hydra"])

    def identity(self, code_reads_number: bool) -> tuple[Any, ...]:
        """What its result rests on. Interpolations count as they are written, so no date does."""
        hydra: Any = OmegaConf.to_container(self.config.hydra)
        own, job = OmegaConf.to_container(self.task_config), hydra["job"]
        # In a folder that every sweep uses, a trial's number is all that keeps its files its own.
        is_dated = "${now:" in f"{hydra['sweep']['dir']}{hydra['sweep']['subdir']}"
        texts = own, job["env_set"], None if is_dated else hydra["sweep"]
        has_number = code_reads_number or _NUMBER.search(ascii(texts).encode())
        return own, job["env_set"], job["chdir"], job["num"] if has_number else None, self.code()

    def code(self) -> list[Any]:
        """The user's classes and functions that the configuration names, as in `_target_`."""
        return list(dict.fromkeys(_code_in(self.task_config)))

    def dump(self) -> tuple[str, bytes]:
        """Its folder, and the rest as bytes, so that rows can be read where Hydra is not."""
        of_script = [each for each in self.code() if each.__module__ == "__main__"]
        return self.output_dir, zlib.compress(values.dumps((self.config, of_script)), 1)

    @classmethod
    def load(cls, dumped: tuple[str, bytes]) -> "Trial":
        config, of_script = pickle.loads(zlib.decompress(dumped[1]))
        for each in of_script:  # A slot has only those that the function itself uses.
            vars(sys.modules["__main__"]).setdefault(each.__name__, each)
        return cls(config)


def _code_in(node: Any) -> Iterator[Any]:
    if is_users((kind := OmegaConf.get_type(node) or dict).__module__):
        yield kind
    keys: Any = node.keys() if isinstance(node, DictConfig) else range(len(node))
    for key in keys:
        if OmegaConf.is_missing(node, key):
            continue
        if OmegaConf.is_interpolation(node, key) and key != "_target_":
            continue
        if OmegaConf.is_config(value := node[key]):
            yield from _code_in(value)
        elif isinstance(value, str) and _DOTTED_NAME.fullmatch(value):
            yield from _located(value, may_import=key == "_target_")


def _located(name: str, *, may_import: bool) -> Iterator[Any]:
    """A module that is imported only by the trial is compared as a file that it has read."""
    module, _, member = name.rpartition(".")
    homes = module, module.rpartition(".")[0]
    if any(map(is_users, homes)) or (may_import and any(map(OwnModules().source, homes))):
        with suppress(Exception):  # The trial reports that, if it is a name at all.
            found = get_object(name) if may_import else getattr(sys.modules[module], member)
            if callable(found) and hasattr(found, "__name__"):
                yield found


def code_reads_number() -> bool:
    """Whether the application may use `hydra.job.num`, as a seed for instance."""
    modules = OwnModules()
    sources = script_source(), *map(modules.source, modules.loaded())
    return any(_NUMBER.search(source.text) for source in sources if source)


class TrialRunner:
    """What all trials of a sweep share. Part of the run format."""

    def __init__(self, function: TaskFunction, context: HydraContext) -> None:
        self._function, self._state = function, Singleton.get_state()
        self._context = HydraContext(context.config_loader, copy.copy(context.callbacks))
        self._context.callbacks.callbacks = [*context.callbacks.callbacks]

    def resolvers(self) -> dict[str, Any]:
        """Those that are not built in, whose code is the application's."""
        built_in = re.compile(r"oc\..*|now|hydra|python_version").fullmatch
        return {k: v for k, v in self._state["omegaconf_resolvers"].items() if not built_in(k)}

    def __call__(self, /, **columns: Any) -> Any:
        Singleton.set_state(self._state)
        setup_globals()
        OmegaConf.register_new_resolver("oc.env", _variable, replace=True)
        config = Trial.load(columns[HIDDEN]).config
        return run_job(self._function, config, _OUTPUT_DIR, None, self._context).return_value


def _variable(name: str, *default: Any) -> Any:
    """`oc.env`, but so that a result is known to rest on the variable."""
    task_runtime().note_variable(name)
    return oc.env(name, *default)
