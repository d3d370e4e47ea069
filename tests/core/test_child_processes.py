"""The public API for child processes, with real ones. None of them imports torch."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest

from support import wait_until
from trainrig import STOP_SIGNALS, ChildProcess, handle_stop_signals

CHILD = """
import multiprocessing, os, subprocess, sys, threading, time
import trainrig
from trainrig import ChildProcess, connect_to_parent, end_with_parent


def with_a_helper(connection):
    helper = subprocess.Popen(["sleep", "60"])
    connection.send([os.getpid(), helper.pid])
    time.sleep(60)


def leader(connection):
    os.setsid()
    end_with_parent()
    with_a_helper(connection)


if __name__ == "__main__":
    role = sys.argv[1]
    parent = connect_to_parent(end_with_it=role != "threadless")
    if role == "describe":
        names = [getattr(trainrig, name) for name in ("handle_stop_signals", "forks_can_use_devices")]
        parent.send((parent.recv(), sys.argv[1:], sys.path, os.getsid(0), "torch" in sys.modules))
    elif role == "threadless":
        parent.send((threading.active_count(), sys.stdin.read()))
    elif role == "with_a_helper":
        with_a_helper(parent)
    elif role == "ChildProcess":
        child = ChildProcess("family", "with_a_helper")
        parent.send(child.connection.recv())
    elif role == "os.fork":
        if os.fork() == 0:
            leader(parent)
    else:
        multiprocessing.get_context(role).Process(target=leader, args=(parent,)).start()
    time.sleep(60)
"""


@pytest.fixture(autouse=True)
def installed_module(tmp_path, monkeypatch):
    (tmp_path / "family.py").write_text(CHILD)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.syspath_prepend(tmp_path)


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@contextmanager
def reported_by(child):
    assert child.connection.poll(30)
    processes = [psutil.Process(pid) for pid in child.connection.recv()]
    try:
        yield processes
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def test_a_child_gets_its_arguments_our_path_and_a_session_and_imports_no_torch(monkeypatch):
    monkeypatch.syspath_prepend("somewhere")
    with ChildProcess("family", "describe", "more") as child:
        child.connection.send({"a": 1})
        assert child.connection.recv() == ({"a": 1}, ["describe", "more"], sys.path, child.pid, False)
    assert child.returncode == -signal.SIGKILL


def test_a_child_that_will_fork_can_do_without_the_thread():
    with ChildProcess("family", "threadless") as child:
        assert child.connection.poll(30)
        assert child.connection.recv() == (1, "")


def test_a_child_that_cannot_start_shows_in_its_connection_and_its_status():
    with ChildProcess("no_such_module") as child:
        with pytest.raises((EOFError, ConnectionError)):
            child.connection.recv()
        assert child.wait(30) == 1


@pytest.mark.parametrize("with_group", [True, False])
def test_closing_a_child_kills_what_it_has_started_unless_told_not_to(with_group):
    with ChildProcess("family", "with_a_helper") as child, reported_by(child) as (own, helper):
        child.close(with_group=with_group)
        assert not own.is_running()
        time.sleep(0.3)
        wait_until(lambda: is_gone(helper) == with_group, 10)


@pytest.mark.parametrize("start", ["ChildProcess", "os.fork", "fork", "spawn"])
@pytest.mark.parametrize("is_stopped", [False, *([True] if sys.platform == "linux" else [])])
def test_a_process_and_its_group_end_with_a_parent_that_is_killed(start, is_stopped):
    with ChildProcess("family", start) as parent, reported_by(parent) as family:
        if is_stopped:
            family[0].suspend()
            wait_until(lambda: family[0].status() == psutil.STATUS_STOPPED, 10)
        assert not any(map(is_gone, family))
        parent.kill()
        wait_until(lambda: all(map(is_gone, family)), 10)


def test_stop_signals_reach_the_handler_with_echoes_marked_and_the_earlier_handlers_come_back():
    before, heard = list(map(signal.getsignal, STOP_SIGNALS)), []
    with handle_stop_signals(lambda *arguments: heard.append(arguments)):
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGUSR1)
        time.sleep(1.1)
        signal.raise_signal(signal.SIGINT)
    assert heard == [(signal.SIGTERM, False), (signal.SIGUSR1, True), (signal.SIGINT, False)]
    assert list(map(signal.getsignal, STOP_SIGNALS)) == before


def test_nohup_keeps_sighup_ignored_and_another_thread_changes_no_handler():
    def handlers_within():
        with handle_stop_signals(print):
            return signal.getsignal(signal.SIGHUP), signal.getsignal(signal.SIGTERM)

    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert handlers_within()[0] == signal.SIG_IGN
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(handlers_within).result() == (signal.SIG_IGN, signal.getsignal(signal.SIGTERM))
    finally:
        signal.signal(signal.SIGHUP, before)
