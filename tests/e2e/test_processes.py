"""What only a real process can show."""

import json
import re
import signal
import subprocess
import sys

import pytest

from e2e import lost_machines
from e2e.soak import soak
from support import ENGINE, PLAIN, REPO, wait_until, zoo
from trainrig import Run


def test_runs_that_are_killed_at_random_end_bit_identical(tmp_path):
    assert soak(tmp_path, kills=3, seed=1).startswith("3 kills")


def test_an_elastic_run_that_loses_its_machines_ends_bit_identical(tmp_path, s3):
    assert lost_machines.soak(tmp_path, s3, kills=3, seed=1).startswith("3 kills")


def test_runs_of_random_configs_that_crash_hold_the_five_invariants():
    command = [sys.executable, REPO / "tests" / "e2e" / "random_runs.py", "configs", "40", "4", "0"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Every run holds the invariants" in done.stdout
    assert all(re.search(f"'{each}': [1-9]", done.stdout) for each in ("Reload", "Split", "Agreement", "Coverage"))


def test_random_scripts_equal_stock_and_end_alike_after_crashes():
    command = [sys.executable, REPO / "tests" / "e2e" / "random_runs.py", "scripts", "20", "2", "0"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(re.search(rf"'on {ranks} rank\(s\)': [1-9]", done.stdout) for ranks in (1, 3))


@pytest.mark.cold_start
def test_a_lock_keeps_a_second_process_out_and_a_second_ctrl_c_exits_at_once(tmp_path, engine):
    (tmp_path / "c.json").write_text(
        json.dumps(PLAIN | {"callbacks": [zoo("Stuck")], "data": PLAIN["data"] | {"num_workers": 1}})
    )
    with subprocess.Popen([*ENGINE, "train", "c.json"], stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until((tmp_path / "stuck").exists)
            second = engine("train", "c.json", "--resume")
            assert (second.status, "another process is training" in second.err) == (75, True)
            assert Run.open("runs/t").status == "running"
            process.send_signal(signal.SIGINT)
            assert any("Ctrl-C again" in line for line in process.stderr)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
        finally:
            process.kill()
    assert Run.open("runs/t").status == "interrupted", "a loader worker must not hold on to the lock"
