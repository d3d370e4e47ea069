"""`engine clean`. What must stay is worked out from the scores that the tests dictate."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from rich.filesize import decimal

from support import PLAIN, assert_identical, train, weights, zoo
from trainrig import Engine, Run

SCORES = [5, 1, 4, 3, 6, 7]
SCORED = [
    PLAIN,
    {"callbacks": [zoo("Scripted", values=SCORES)], "max_epochs": 6},
    {"checkpoint": {"monitor": "val/scripted", "mode": "min", "top_k": -1}},
]
SPARE = {f"main-step{step}.ckpt" for step in (5, 15, 20)}
"""Not the best (10), the last (30), or the twin of the one before it (25)."""


def files(folder="runs"):
    return {each: each.read_bytes() for each in Path(folder).rglob("*") if each.is_file()}


def deleted_by_clean(engine, folder="runs"):
    before = files(".")
    said = engine("clean", folder, "--yes")
    after = files(".")
    assert said.status == 0
    assert after.items() <= before.items()
    return {each.name for each in before.keys() - after.keys()}, said.out


def test_it_shows_what_can_go_and_deletes_only_that_and_only_when_told(engine):
    run = train(*SCORED)
    folder, tested = run.folder / "checkpoints", run.test()
    (folder / ".new.partial").write_bytes(b"x" * 50_000)
    os.link(folder / "main-step5.ckpt", "elsewhere")
    for mine in ("notes.partial", "mine.ckpt", "other-step5.ckpt"):
        shutil.copy(folder / "main-step10.ckpt", folder / mine)
    room = decimal(50_000 + sum((folder / f"main-step{step}.ckpt").stat().st_size for step in (15, 20)))

    before, shown = files(), engine("clean").out
    assert files() == before
    assert f"4 files can go, which frees {room}." in shown
    assert all(name in shown for name in SPARE)
    gone, said = deleted_by_clean(engine)
    assert (gone, f"has freed {room}." in said) == (SPARE | {".new.partial"}, True)
    assert "Nothing can go" in engine("clean").out

    assert run.test() == tested
    assert "v0" in engine("runs").out
    unbroken = weights(train(*SCORED, "max_epochs=7", "name=unbroken"))
    assert_identical(weights(Engine.from_config(*SCORED, "max_epochs=7", "name=b").train(parent=run)), unbroken)
    (folder / "last.ckpt").write_bytes(b"torn")
    assert_identical(weights(train(*SCORED, "max_epochs=7", resume=True)), unbroken)
    assert "last.ckpt.damaged" in deleted_by_clean(engine, "runs/t/v0")[0]


@pytest.mark.parametrize(("monitor", "kept"), [("val/scripted", {10, 20, 30}), (None, {20})])
def test_each_stage_keeps_its_best_and_its_last(engine, monitor, kept):
    ranking = {"monitor": monitor, "mode": "min", "top_k": -1} if monitor else {"top_k": -1}
    stages = {"stages": [{"name": "a"}, {"name": "b"}], "max_epochs": 4, "checkpoint": ranking}
    run = train(*SCORED[:2], stages)
    deleted_by_clean(engine)
    steps = {int(file.stem.partition("-step")[2]) for file in run.folder.glob("checkpoints/*-step*")}
    assert steps == kept | {35, 40}


def start_from(file):
    train(PLAIN, "name=other", "max_steps=1", f"start_from={file}")


def start_from_and_move(file):
    start_from(file)
    Path("runs/t").rename("runs/moved")


def queue_a_job(file):
    Path("runs/other/v0/job/frozen").mkdir(parents=True)
    Path("runs/other/v0/job/job.sh").write_text(f"engine train --from {file.relative_to(Path.cwd())}\n")


def plan_a_sweep(file):
    Path("runs/search").mkdir()
    Path("runs/search/sweep.json").write_text(f'{{"config": {{"start_from": "{file}"}}}}')


def branch(file):
    Engine.from_config(*SCORED, "name=other", "max_epochs=4", "checkpoint.top_k=1").train(parent=file)


def link(file):
    Path("runs/chosen").symlink_to(file)


@pytest.mark.parametrize("need", [start_from, start_from_and_move, queue_a_job, plan_a_sweep, branch, link])
def test_what_another_run_job_or_sweep_names_stays(engine, need):
    need(train(*SCORED).folder / "checkpoints" / "main-step15.ckpt")
    gone, said = deleted_by_clean(engine, next(Path("runs").glob("[tm]*")))
    assert (gone, "main-step15.ckpt is kept" in said) == (SPARE - {"main-step15.ckpt"}, True)


def test_a_name_with_a_space_is_recognised_too(engine):
    start_from(train(*SCORED, {"stages": [{"name": "warm up"}]}).folder / "checkpoints" / "warm up-step15.ckpt")
    assert deleted_by_clean(engine)[0] == {"warm up-step5.ckpt", "warm up-step20.ckpt"}


def damage(file):
    data = bytearray(file.read_bytes())
    data[data.index(b"/data/0") : data.index(b"/data/3")] = bytes(data.index(b"/data/3") - data.index(b"/data/0"))
    file.write_bytes(data)


def test_where_a_kept_checkpoint_is_in_doubt_all_of_them_stay(engine):
    folder, stranger = train(*SCORED).folder, train(*SCORED, "work_dir=elsewhere").folder
    shutil.copytree(folder, "whole")
    mishaps = [(name, damage) for name in ("last", "previous", "best")]
    mishaps += [(name, Path.unlink) for name in ("last", "main-step10")]
    mishaps += [("main-step5", lambda file: shutil.copy(stranger / "checkpoints" / file.name, file))]
    mishaps += [("main-step5", lambda file: shutil.copy(file.with_name("main-step20.ckpt"), file))]
    for name, mishap in mishaps:
        mishap(folder / "checkpoints" / f"{name}.ckpt")
        gone, said = deleted_by_clean(engine)
        assert (gone, f"since {name}.ckpt" in said) == (set(), True)
        shutil.rmtree(folder)
        shutil.copytree("whole", folder)
    assert deleted_by_clean(engine)[0] == SPARE


def test_a_live_run_and_whatever_is_behind_a_link_are_left_alone(engine):
    run = train(*SCORED, "work_dir=outside")
    with run.locked():
        assert deleted_by_clean(engine, "outside") == (
            set(),
            "t/v0 is live, and is left alone.\nNothing can go from outside.\n",
        )
    Path("runs/b").mkdir(parents=True)
    Path("runs/a").symlink_to(run.folder.parent)
    shutil.copytree(run.folder, "runs/b/v0", ignore=shutil.ignore_patterns("checkpoints"))
    Path("runs/b/v0/checkpoints").symlink_to(run.folder / "checkpoints")
    assert deleted_by_clean(engine)[0] == set()
    assert len(Run.find("runs")) == 2


@pytest.mark.cold_start
def test_it_imports_no_torch():
    train(*SCORED)
    said = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "trainrig", "clean"], capture_output=True, text=True
    )
    assert "3 files can go" in said.stdout
    assert " torch\n" not in said.stderr
