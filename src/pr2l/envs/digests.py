"""Reads the source digests of an environment that is not running."""

import logging
from collections.abc import Iterable

from pr2l.envs.config import EnvConfig
from pr2l.envs.vector.process import WorkerProcess
from pr2l.envs.vector.worker_digests import get_root_module
from pr2l.errors import Pr2lError
from pr2l.runtime.source_digests import SourceDigests, is_external_module

log = logging.getLogger(__name__)


def read_env_digests(env: EnvConfig, extra_modules: Iterable[str] = ()) -> SourceDigests:
    """Import the environment's modules under `env.python`, without constructing it, and return their digests.

    The result is empty for pr2l's own environments, and if that interpreter cannot run on this machine.
    """
    root_module = get_root_module(env.factory, env.id)
    if not any(map(is_external_module, [root_module, *env.wrapper_modules])):
        return {}
    try:
        worker = WorkerProcess(env.python, env.name)
        try:
            modules = [*extra_modules, *env.wrapper_modules]
            return worker.call("compute_env_digests", env.factory, env.id, modules, timeout=env.start_timeout)
        finally:
            worker.close()
    except Pr2lError as error:
        log.info("Cannot check the source code of %s for edits: %s", env.name, str(error).splitlines()[0])
        return {}
