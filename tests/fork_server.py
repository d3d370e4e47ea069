"""Starts the tests' Python processes as forks of a server that has imported Lightning, which saves seconds for each.

`install` puts this under subprocess.Popen and multiprocessing's "spawn", so tests and product start processes as ever.
A fork becomes a real child of its caller, with the streams, folder, environment, session and signals that it would
have had. It keeps a server of its own, so that the ranks which it launches are forks too.

A fork shares the server's hash seed and has its modules, and `ps` shows the server's command. A test that needs a true
start is marked `cold_start`. Commands that a fork would serve badly get one anyway: see `_may_fork`.
"""

import ctypes
import fcntl
import gc
import inspect
import io
import multiprocessing.util
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from importlib import import_module, invalidate_caches, machinery
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import psutil

COLD_START = "TEST_COLD_START"
"""With this variable in its environment, a process is started in the usual way."""
_PRELOADED = ["lightning.pytorch", "torch._dynamo", "torch.distributed.run", "torch.distributed.fsdp"]
_PRELOADED += ["trainrig._cli.main", "trainrig._cli.engine", "trainrig._stages.run"]
_READ_AT_START = ("PYTHON", "OMP_", "MKL_", "LD_", "LC_", "LANG", "TRAINRIG_FROZEN")
_ANY_HASH_SEED = ("PYTHONHASHSEED", "0")
"""Tests set it so that `engine run` does not start Python again."""
_PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 15, 36
_NAME = "fork-server"

_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
_execute_child = subprocess.Popen._execute_child
_spawnv_passfds = multiprocessing.util.spawnv_passfds
_children = psutil.Process.children
_lock = threading.Lock()
_server = _server_process = _servers_environment = _owner = None


def install():
    """Only on Linux, where a process can adopt its descendants. The server starts when it is first needed."""
    global _owner, _servers_environment
    if _prctl:
        _owner, _servers_environment = os.getpid(), dict(os.environ)
        subprocess.Popen._execute_child = _execute_or_fork
        multiprocessing.util.spawnv_passfds = _spawn_or_fork
        psutil.Process.children = _children_but_servers
        os.register_at_fork(after_in_child=lambda: _server and _server.close())


def _execute_or_fork(process, *arguments):
    given = inspect.signature(_execute_child).bind(process, *arguments).arguments
    is_plain = not any(given[name] for name in ("executable", "preexec_fn", "shell"))
    is_plain &= given["process_group"] == -1 and isinstance(given["args"], list | tuple)
    environment = {name: os.fsdecode(value) for name, value in (given["env"] or os.environ).items()}
    if not (is_plain and _may_fork(command := list(map(os.fsdecode, given["args"])), environment)):
        return _execute_child(process, *arguments)
    streams = [given[name] for name in ("p2cread", "c2pwrite", "errwrite")]
    files = {number: number if each == -1 else each for number, each in enumerate(streams)}
    files |= {each: each for each in given["pass_fds"]}
    process.pid = _fork(command, environment, files, given["cwd"] or ".", given["start_new_session"])
    process._child_created = True
    process._close_pipe_fds(*(given[pipe + end] for pipe in ("p2c", "c2p", "err") for end in ("read", "write")))


def _spawn_or_fork(program, arguments, passed):
    command, environment = list(map(os.fsdecode, arguments)), dict(os.environ)
    if "--multiprocessing-fork" in command and _may_fork(command, environment):
        return _fork(command, environment, {each: each for each in (0, 1, 2, *passed)}, ".", False)
    return _spawnv_passfds(program, arguments, passed)


def _children_but_servers(process, recursive=False):
    found = []
    for child in _children(process, recursive):
        with suppress(psutil.NoSuchProcess):
            found += [child] if child.name() != _NAME else []
    return found


def _may_fork(command, environment):
    def read_at_start(variables):
        read = {(name, variables[name]) for name in variables if name.startswith(_READ_AT_START)}
        return {each for each in read if each[0] != "PYTHONPATH" and each != _ANY_HASH_SEED}

    if command[0] != sys.executable or COLD_START in environment or os.getpid() != _owner:
        return False
    if read_at_start(environment) != read_at_start(_servers_environment):
        return False
    if any(Path(each, "sitecustomize.py").exists() for each in environment.get("PYTHONPATH", "").split(os.pathsep)):
        return False
    match _without_flags(command):
        case ["-m", module, *_]:  # The others, such as pip and the stall sentinel, need no Lightning.
            is_ours = module == "trainrig" or module.startswith(("trainrig_", "torch."))
            return is_ours and module != "trainrig_buckets.worker"
        case ["-c", code, *_]:
            return "sys.modules" not in code  # It asks what has been imported.
        case [script, *_]:
            return script.endswith(".py")
    return False


def _without_flags(command):
    return _without_flags(command[1:]) if command[1:2] in (["-B"], ["-P"], ["-u"]) else command[1:]


def _fork(command, environment, files, folder, has_own_session):
    """The new process's id. `files` has, for each of its file descriptors, the one of ours that it is a copy of."""
    ignored, blocked = _ignored_signals(), signal.pthread_sigmask(signal.SIG_BLOCK, [])
    ours, theirs = Pipe()
    with _lock, ours:
        with theirs:
            socket.send_fds(_server or _start_server(), [b"!"], [theirs.fileno(), *files.values()])
        ours.send((command, environment, list(files), os.path.abspath(folder), has_own_session, ignored, blocked))
        go_between = ours.recv()
        # The new process's parent now exits, and the nearest ancestor with this flag adopts it.
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        try:
            os.kill(go_between, signal.SIGKILL)
            return ours.recv()
        finally:
            _prctl(_PR_SET_CHILD_SUBREAPER, 0)


def _ignored_signals():
    return [number for number in signal.valid_signals() if signal.getsignal(number) == signal.SIG_IGN]


def _start_server():
    global _server, _server_process
    _server, theirs = socket.socketpair()
    # This leaves __main__ empty, for the forks' own programs.
    code = "import sys; del sys.path[0]; "  # With -P, each fork would take that flag for its own.
    code += f"exec(compile(open({__file__!r}).read(), {__file__!r}, 'exec'), {{'__name__': {_NAME!r}}})"
    environment = {name: value for name, value in _servers_environment.items() if name != "PYTHONPATH"}
    with theirs:
        command = [sys.executable, "-c", code]
        _server_process = subprocess.Popen(command, stdin=theirs, env=environment | {COLD_START: "1"})
    return _server


def _main():
    global _owner, _server
    _prctl(_PR_SET_NAME, _NAME.encode())
    install()
    gc.disable()
    for module in _PRELOADED:
        import_module(module)
    gc.freeze()
    gc.enable()
    set_by_imports = dict(os.environ.items() - _servers_environment.items())
    requests = socket.socket(fileno=os.dup(0))
    while True:
        caller, files = _serve(requests)
        command, environment, numbers, folder, has_own_session, ignored, blocked = caller.recv()
        _be_adopted(caller)
        if has_own_session:
            os.setsid()
        caller.send(os.getpid())
        caller.close()
        _take_files(dict(zip(numbers, files, strict=True)))
        _server, requests = socket.socketpair()
        if os.fork():
            break
        for number in numbers:  # This is the new process's own server, which must not keep its pipes open.
            os.close(number)
        for _ in range(3):
            os.open(os.devnull, os.O_RDWR)
    requests.close()
    _owner = os.getpid()
    _prctl(_PR_SET_NAME, Path(sys.executable).name.encode())
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(set_by_imports | environment)
    _redo_what_imports_did()
    for number in _ignored_signals():
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    _run(command)


def _serve(requests):
    """Returns in a new fork for each request, and exits when its owner has gone."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # Those for the owner's group are not for us.
    while files := socket.recv_fds(requests, 1, 64)[1]:
        if (go_between := os.fork()) == 0:
            requests.close()
            return Connection(files[0]), files[1:]
        for each in files:
            os.close(each)
        os.waitpid(go_between, 0)
    os._exit(0)


def _be_adopted(caller):
    go_between = os.getpid()
    if os.fork():
        caller.send(go_between)
        caller.poll(None)  # The caller kills this process, unless it dies first.
        os._exit(0)
    while os.getppid() == go_between:
        time.sleep(0.001)


def _take_files(files):
    out_of_the_way = {number: fcntl.fcntl(each, fcntl.F_DUPFD, max(files) + 1) for number, each in files.items()}
    for each in files.values():
        os.close(each)
    for number, each in out_of_the_way.items():
        os.dup2(each, number)
        os.close(each)


def _redo_what_imports_did():
    import numpy
    import torch
    from lightning.fabric.utilities import rank_zero

    numpy.random.seed()
    torch.default_generator.seed()
    rank_zero.rank_zero_only.rank = rank_zero._get_rank() or 0
    tempfile.tempdir = None
    invalidate_caches()


def _run(command):
    """As Python would run it. Exceptions and the exit are left to the interpreter."""
    arguments = _without_flags(command)
    flags = command[1 : -len(arguments)]
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        old, file = getattr(sys, name), io.FileIO(number, "w" if number else "r", closefd=False)
        is_direct = number > 0 and ("-u" in flags or "PYTHONUNBUFFERED" in os.environ)
        buffer = file if is_direct else (io.BufferedWriter if number else io.BufferedReader)(file)
        stream = io.TextIOWrapper(buffer, old.encoding, old.errors, None, number == 2 or file.isatty(), is_direct)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    first = {"-m": os.getcwd(), "-c": ""}.get(arguments[0], str(Path(arguments[0]).resolve().parent))
    added = [os.path.abspath(each) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    sys.path[:0] = added if "-P" in flags else [first, *added]
    sys.orig_argv, main = command, vars(sys.modules["__main__"])
    match arguments:
        case ["-m", module, *rest]:
            sys.argv = ["-m", *rest]
            runpy._run_module_as_main(module)
        case ["-c", code, *rest]:
            sys.argv = ["-c", *rest]
            exec(code, main)
        case [script, *_]:
            sys.argv, file = arguments, os.path.abspath(script)
            main.update(__file__=file, __loader__=machinery.SourceFileLoader("__main__", file))
            exec(compile(Path(file).read_bytes(), file, "exec"), main)


if __name__ == _NAME:
    _main()
