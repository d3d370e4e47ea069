"""The forks that stand in for the tests' Python processes behave as true starts do."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from fork_server import COLD_START

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere every start is a true one")

# Triton, which comes with torch's CUDA builds, reports at the exit what the server has kept from the collector.
OF_FROZEN_OBJECTS = re.compile(rb"nanobind: leaked.*?refleaks\.html\n?", re.DOTALL)

DESCRIBES_ITSELF = """
import atexit, json, os, signal, subprocess, sys

facts = {"argv": sys.argv, "path": sys.path, "name": __name__, "folder": os.getcwd(), "input": sys.stdin.read()}
facts |= {"parent": os.getppid(), "leads a session": os.getsid(0) == os.getpid(), "colour": os.environ["COLOUR"]}
facts |= {"SIGHUP": signal.getsignal(signal.SIGHUP), "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, []))}
inner = "import os, sys; print(os.getppid(), 'torch' in getattr(sys, 'modules'))"
parent, has_torch = subprocess.check_output([sys.executable, "-c", inner], text=True).split()
facts["is its child's parent"] = int(parent) == os.getpid()
os.write(int(os.environ["PIPE"]), has_torch.encode())
atexit.register(print, json.dumps(facts))
sys.exit("the last words")
"""


@pytest.mark.parametrize("program", [["-c", DESCRIBES_ITSELF], ["-u", "script.py"], ["-P", "-m", "trainrig_script"]])
def test_a_fork_and_its_own_child_find_what_a_true_start_finds(tmp_path, program):
    (folder := tmp_path / "elsewhere").mkdir()
    for file in (folder / "script.py", tmp_path / "trainrig_script.py"):
        file.write_text(DESCRIBES_ITSELF)

    def start(**variables):
        reader, writer = os.pipe()
        environment = os.environ | {"COLOUR": "red", "PIPE": str(writer), "PYTHONPATH": str(tmp_path)} | variables
        options = {"cwd": folder, "env": environment, "pass_fds": [writer], "start_new_session": "-P" in program}
        done = subprocess.run([sys.executable, *program, "a b"], input=b"typed", capture_output=True, **options)
        os.close(writer)
        with open(reader) as pipe:
            return (done.returncode, OF_FROZEN_OBJECTS.sub(b"", done.stderr), json.loads(done.stdout)), pipe.read()

    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        (forked, fork_has_torch), (true, true_start_has_torch) = start(), start(**{COLD_START: "1"})
    finally:
        signal.signal(signal.SIGHUP, before)
    assert forked == true
    assert (fork_has_torch, true_start_has_torch) == ("True", "False")


def test_a_fork_takes_signals_and_shows_no_children_that_it_did_not_start():
    code = "import time; print(flush=True); time.sleep(60)"
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as fork:
            fork.stdout.readline()
            assert psutil.Process(fork.pid).children() == []
            fork.send_signal(number)
            assert fork.wait(30) == -number


def test_forks_draw_their_own_random_numbers_and_lightning_knows_their_rank():
    Path("draw.py").write_text(
        "import random, numpy, torch, lightning.pytorch.utilities as u\n"
        "print(u.rank_zero_only.rank, random.random(), numpy.random.rand(), torch.rand(1).item())"
    )
    command = [sys.executable, "draw.py"]
    first, second = (subprocess.check_output(command, env=os.environ | {"RANK": rank}).split() for rank in "01")
    assert (first[0], second[0], set(first) & set(second)) == (b"0", b"1", set())
