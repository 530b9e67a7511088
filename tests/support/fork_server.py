"""Starts Python subprocesses by forking a server that has already imported the third-party libraries.

A new interpreter spends about 10 CPU seconds importing torch, Lightning, TorchRL and transformers, and an
environment worker spends most of its time importing NumPy and Gymnasium. After `install`, `subprocess.Popen`
forks these instead: `python -m pr2l` and its ranks, `python SCRIPT.py`, torchrun, and the test process's
environment workers. Each is still a child of the caller, with its own arguments, environment, working
directory, standard streams, session and exit status, and it imports pr2l itself.

Forked processes share one hash seed, and do not repeat the libraries' import-time warnings. These always get
a new interpreter:

- `python -c PROGRAM`, the `lightning` executable, and whatever a shell starts;
- a process whose environment differs in a variable that is read at start-up, such as `PYTHONPATH`;
- a process with a `preexec_fn`, or with its own user, groups or umask;
- every process while `PR2L_TEST_FORK_SERVER=0`, which the `fresh_interpreters` fixture sets;
- every process on a system other than Linux, and every command on a machine with a GPU.

This file is also the server's script. It imports nothing from pr2l or `tests` at module level.
"""

import atexit
import ctypes
import fcntl
import gc
import importlib
import io
import os
import pickle
import runpy
import socket
import subprocess
import sys
import threading
import time
import types
from pathlib import Path

SWITCH_VARIABLE = "PR2L_TEST_FORK_SERVER"

_PRELOADED_MODULES = {
    "worker": ["gymnasium", "numpy.random", "PIL.Image", "ast", "dis", "hashlib", "inspect", "sysconfig"],
    "command": [
        "av",
        "gymnasium",
        "lightning.pytorch.cli",
        "torch.distributed.launcher.api",
        "torch.utils.tensorboard",
        "torchrl.collectors",
        "torchrl.objectives",
        "transformers.modeling_utils",
        "transformers.processing_utils",
    ],
}
_FORKED_MODULES = ("pr2l", "pr2l.__main__", "torch.distributed.run")
_STARTUP_VARIABLE_PREFIXES = ("PYTHON", "OMP_", "MKL_", "HF_", "HOME", "LANG", "LC_", "LD_", "XDG_CACHE_")
_MAX_REQUEST_BYTES = 128 * 1024
_MAX_DESCRIPTORS = 16
# The room that a server reserves for a child's /proc/PID/cmdline, and again for its /proc/PID/environ.
_PADDING_BYTES = 32 * 1024
_PR_SET_CHILD_SUBREAPER = 36

_SCRIPT_PATH = __file__
_libc = ctypes.CDLL(None)
_original_fork_exec = subprocess._fork_exec
# The subreaper flag belongs to the whole process, so threads must fork one at a time.
_fork_lock = threading.Lock()
_servers = {}


def _get_startup_variables(environment):
    return {name: value for name, value in environment.items() if name.startswith(_STARTUP_VARIABLE_PREFIXES)}


class _ServerHandle:
    """The client's side of a server. Without a `connection`, the first `fork` starts the server."""

    def __init__(self, kind, environment, connection=None):
        self._kind = kind
        self._environment = environment
        self._connection = connection

    def accepts_environment(self, environment):
        if environment.get(SWITCH_VARIABLE) == "0":
            return False
        return _get_startup_variables(environment) == _get_startup_variables(self._environment)

    def _start_server(self):
        self._connection, server_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        atexit.register(self._connection.close)
        padding = "x" * _PADDING_BYTES
        with server_end:
            os.posix_spawn(
                sys.executable,
                [sys.executable, _SCRIPT_PATH, self._kind, padding],
                self._environment | {"PADDING": padding},
                file_actions=[(os.POSIX_SPAWN_DUP2, server_end.fileno(), 0)],
            )
        self._receive_pid()

    def _receive_pid(self):
        reply = self._connection.recv(32)
        if not reply:
            raise RuntimeError(f"the {self._kind} fork server has exited; {SWITCH_VARIABLE}=0 disables it")
        return int(reply)

    def fork(self, request, descriptors):
        """Start the process that `request` describes, and return its PID."""
        with _fork_lock:
            if self._connection is None:
                self._start_server()
            # The server forks twice, and Linux gives the orphan to its nearest ancestor with this flag.
            _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
            try:
                socket.send_fds(self._connection, [pickle.dumps(request)], descriptors)
                return self._receive_pid()
            finally:
                _libc.prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def _strip_interpreter(arguments):
    """Return the command line without the interpreter and its `-u` option."""
    return arguments[2:] if arguments[1:2] == ["-u"] else arguments[1:]


def _select_server(arguments):
    """Return the server for a command line, or None if the command needs a new interpreter."""
    if arguments[0] != sys.executable:
        return None
    match _strip_interpreter(arguments):
        case ["-c", program, *_] if "from pr2l.envs.vector.worker import" in program:
            return _servers.get("worker")
        case ["-m", module, *_] if module in _FORKED_MODULES:
            return _servers.get("command")
        case [script, *_] if script.endswith(".py"):
            return _servers.get("command")
    return None


def _fork_exec(*parameters):
    """Replace `_posixsubprocess.fork_exec`, which `Popen` calls after it has created the pipes."""
    raw_arguments, _, _, kept_descriptors, directory, environment_entries = parameters[:6]
    stdin, _, _, stdout, _, stderr, _, error_pipe, _, start_new_session, process_group = parameters[6:17]
    arguments = [os.fsdecode(argument) for argument in raw_arguments]
    environment = dict(os.environ)
    if environment_entries is not None:
        environment = dict(os.fsdecode(entry).split("=", 1) for entry in environment_entries)
    # These options are `group`, `extra_groups`, `user`, `umask` and `preexec_fn`.
    has_unsupported_options = parameters[17:22] != (None, None, None, -1, None)
    server = _select_server(arguments)
    if server is None or has_unsupported_options or not server.accepts_environment(environment):
        return _original_fork_exec(*parameters)

    # Maps each descriptor of the child to one of this process. -1 means that a stream is inherited.
    descriptors = {kept: kept for kept in kept_descriptors if kept != error_pipe}
    for target, source in enumerate([stdin, stdout, stderr]):
        descriptors[target] = target if source == -1 else source
    request = types.SimpleNamespace(
        arguments=arguments,
        environment=environment,
        directory=Path(directory or ".").absolute(),
        target_descriptors=list(descriptors),
        parent_pid=os.getpid(),
        start_new_session=start_new_session,
        process_group=process_group,
    )
    return server.fork(request, list(descriptors.values()))


def _patch_subprocess():
    subprocess._USE_POSIX_SPAWN = False
    subprocess._fork_exec = _fork_exec


def install():
    """Make `subprocess.Popen` use the fork servers in this process."""
    if sys.platform != "linux":
        return
    _servers["worker"] = _ServerHandle("worker", {"OMP_NUM_THREADS": "1", **os.environ})
    # An import may initialize CUDA, which a forked process then cannot use.
    if not Path("/dev/nvidiactl").exists():
        _servers["command"] = _ServerHandle("command", dict(os.environ))
    _patch_subprocess()


def _serve_requests(connection):
    """Fork a process for each request, until the client exits. Return only in such a process."""
    while True:
        message, descriptors, _, _ = socket.recv_fds(connection, _MAX_REQUEST_BYTES, _MAX_DESCRIPTORS)
        if not message:
            os._exit(0)
        intermediate_pid = os.fork()
        if intermediate_pid == 0:
            if os.fork() != 0:
                os._exit(0)
            request = pickle.loads(message)
            _enter_process_tree(request, connection)
            _move_descriptors(descriptors, request.target_descriptors)
            return request
        os.waitpid(intermediate_pid, 0)
        for descriptor in descriptors:
            os.close(descriptor)


def _enter_process_tree(request, connection):
    """Wait to become the client's child, enter the requested session or group, and reply with the PID."""
    deadline = time.monotonic() + 60
    while os.getppid() != request.parent_pid:
        if time.monotonic() > deadline:
            os._exit(1)
        time.sleep(0.001)
    if request.start_new_session:
        os.setsid()
    if request.process_group >= 0:
        os.setpgid(0, request.process_group)
    with connection:
        connection.send(str(os.getpid()).encode())


def _move_descriptors(sources, targets):
    # The copies lie above every target, so that no `dup2` overwrites a source.
    copies = [fcntl.fcntl(source, fcntl.F_DUPFD, max(targets) + 1) for source in sources]
    for source in sources:
        os.close(source)
    for copy, target in zip(copies, targets, strict=True):
        os.dup2(copy, target)
        os.close(copy)


def _fork_nested_server(request):
    """Give this process a server of its own, so that its ranks can become its children.

    Return `request` in this process, and a later request in each process that the new server forks.
    """
    while True:
        client_end, server_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork() != 0:
            server_end.close()
            atexit.register(client_end.close)
            _servers["command"] = _ServerHandle("command", request.environment, client_end)
            _patch_subprocess()
            return request
        client_end.close()
        # The server must not keep the command's pipes open.
        null_descriptor = os.open(os.devnull, os.O_RDWR)
        for descriptor in request.target_descriptors:
            os.dup2(null_descriptor, descriptor)
        os.close(null_descriptor)
        request = _serve_requests(server_end)


def _replace_arguments_and_environment(arguments, environment):
    """Set `os.environ`, and overwrite the memory that /proc/PID/cmdline and /proc/PID/environ show."""
    os.environ.clear()
    os.environ.update(environment)
    # Fields 48 to 51 of the file are these addresses. Field 2 is in parentheses, and may contain spaces.
    fields = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
    arguments_start, arguments_end, environment_start, environment_end = map(int, fields[45:49])

    # Leading slashes fill the region, and leave the interpreter's path valid.
    size = arguments_end - arguments_start
    command_line = os.fsencode("\0".join([*arguments, ""]))
    ctypes.memmove(arguments_start, command_line.rjust(size, b"/"), size)

    size = environment_end - environment_start
    entries = os.fsencode("\0".join(f"{name}={value}" for name, value in environment.items()))
    ctypes.memmove(environment_start, entries.ljust(size, b"\0"), size)


def _reopen_standard_streams(is_unbuffered):
    """Replace the server's stream objects, which have cached the properties of other files."""
    for descriptor, name in enumerate(["stdin", "stdout", "stderr"]):
        previous = getattr(sys, name)
        buffering = 0 if is_unbuffered and name != "stdin" else -1
        stream = io.TextIOWrapper(
            open(descriptor, f"{previous.mode}b", buffering, closefd=False),  # noqa: SIM115
            previous.encoding,
            previous.errors,
            line_buffering=name == "stderr",
            write_through=is_unbuffered,
        )
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def _reset_library_state():
    """Recompute what the preloaded libraries derive from the environment or from entropy."""
    sys.modules["numpy.random"].seed()
    if "tempfile" in sys.modules:
        sys.modules["tempfile"].tempdir = None
    if "lightning" in sys.modules:
        sys.modules["torch"].default_generator.seed()
        rank_zero = sys.modules["lightning.fabric.utilities.rank_zero"]
        rank_zero.rank_zero_only.rank = rank_zero._get_rank() or 0


def _run_program(arguments):
    """Run a module, a string or a script as `__main__`, as the interpreter would."""
    sys.orig_argv = arguments
    main_module = types.ModuleType("__main__")
    # The import of multiprocessing has added the second name.
    sys.modules.update(__main__=main_module, __mp_main__=main_module)
    match _strip_interpreter(arguments):
        case ["-m", module, *options]:
            sys.argv = ["-m", *options]
            sys.path.insert(0, str(Path.cwd()))
            runpy._run_module_as_main(module)
        case ["-c", program, *options]:
            sys.argv = ["-c", *options]
            sys.path.insert(0, "")
            exec(program, vars(main_module))
        case [script, *options]:
            sys.argv = [script, *options]
            sys.path.insert(0, str(Path(script).resolve().parent))
            main_module.__file__ = str(Path(script).absolute())
            exec(compile(Path(script).read_bytes(), main_module.__file__, "exec"), vars(main_module))


def _discard_stderr():
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _preload_modules(kind):
    """Import the libraries, and return the environment variables that they have set."""
    # As `pr2l.cli.main` does before it imports TorchRL.
    os.environ.setdefault("RL_WARNINGS", "0")
    initial_environment = dict(os.environ)
    gc.disable()
    for module in _PRELOADED_MODULES[kind]:
        importlib.import_module(module)
    # A child's garbage collections then neither visit these objects nor copy their memory pages.
    gc.freeze()
    gc.enable()
    return dict(os.environ.items() - initial_environment.items())


def main():
    kind = sys.argv[1]
    del sys.path[0]
    os.chdir("/")
    connection = socket.socket(fileno=os.dup(0))
    if kind == "command":
        # This exit handler runs last. After it, Triton's bindings report the frozen objects as leaks.
        atexit.register(_discard_stderr)
    library_variables = _preload_modules(kind)
    connection.send(str(os.getpid()).encode())
    request = _serve_requests(connection)
    if kind == "command":
        request = _fork_nested_server(request)
    os.chdir(request.directory)
    _replace_arguments_and_environment(request.arguments, library_variables | request.environment)
    _reopen_standard_streams(request.arguments[1] == "-u" or bool(os.environ.get("PYTHONUNBUFFERED")))
    _reset_library_state()
    _run_program(request.arguments)


if __name__ == "__main__":
    main()
