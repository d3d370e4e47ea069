"""Holds runs of random configs to the five invariants, while it crashes and resumes them. Random scripts must end with
the weights, logs and files of an unbroken run, and that with those of the stock Trainer.

python tests/e2e/random_runs.py configs|scripts CRASHES REAL_SIGNALS [SEED [NUMBER]]

Each start of a run is a process of its own, forked from this one so that it need not import torch again. A planned
crash is an exception, an exit or a SIGTERM, in a random hook. A real signal comes from outside, at a random time.
"""

import json
import os
import random
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections import Counter
from functools import partial
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", HF_DATASETS_OFFLINE="1", GLOO_SOCKET_IFNAME=socket.if_nameindex()[0][1])
sys.path[:0] = [str(Path(__file__).parent), str(Path(__file__).parents[1])]  # A script takes the first place.
import invariants  # noqa: E402
import pydantic  # noqa: E402
import scripts  # noqa: E402
import torch._dynamo  # noqa: E402 (the first optimizer would import it, in every process)
import variety  # noqa: E402

import trainrig._script.attaching  # noqa: E402
import trainrig._script.fit  # noqa: E402
import trainrig._stages.run  # noqa: E402, F401
from support import train  # noqa: E402
from trainrig import ConfigError, Interrupted  # noqa: E402
from trainrig._script.program import run_program  # noqa: E402

REFUSED, STOPPED, CRASHED = 2, 143, 99
REAL_SIGNALS = [signal.SIGKILL] * 4 + [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2]


def build_schemas(model=pydantic.BaseModel):
    """Every process would build them again, and pydantic turns a Ctrl-C meanwhile into an error of its own."""
    for each in model.__subclasses__():
        if each.__module__.startswith("trainrig"):
            each.model_rebuild()
        build_schemas(each)


build_schemas()


def run_rank(work, rank, ranks, port, crash):
    log = os.open(f"log{rank}", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    for stream in (1, 2):
        os.dup2(log, stream)
    os.setsid()
    if ranks > 1:
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        place |= (
            {"LOCAL_WORLD_SIZE": ranks, "GROUP_RANK": 0, "TORCHELASTIC_RUN_ID": "soak"}
            if work.func is run_script
            else {}
        )
        os.environ.update({name: str(value) for name, value in place.items()})
    variety.Crash.strikes_at, variety.Crash.how = crash
    try:
        work()
        return 0
    except Interrupted:
        return STOPPED
    except KeyboardInterrupt:
        return after_ctrl_c(ranks)
    except SystemExit as end:  # As `engine run` ends. Lightning answers an early Ctrl-C with status 1.
        if isinstance(end.__context__, KeyboardInterrupt):
            return after_ctrl_c(ranks)
        is_stop = (end.code or 0) > 128
        return STOPPED if is_stop else CRASHED if "planned crash" in str(end.__context__) else end.code or 0
    except BaseException as error:
        traceback.print_exc()
        return REFUSED if isinstance(error, ConfigError) else CRASHED if "planned crash" in str(error) else 1


def after_ctrl_c(ranks):
    """Before the ranks have met, the others wait for this one in torch's rendezvous, and only a launcher ends them."""
    if ranks > 1 and not torch.distributed.is_initialized():
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    return STOPPED


def trained(config, version):
    train(config | {"version": version}, resume=True)
    Path(f"hooks{os.environ.get('RANK', 0)}").write_text(str(variety.Crash.seen))


def start(work, ranks, crash=(None, None), victim=0, real=None):
    """Runs to an end, and returns the first status that is not 0. `real` is a signal with its delay."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    sys.stdout.flush()
    living = []
    for rank in range(ranks):
        if (pid := os.fork()) == 0:
            status = run_rank(work, rank, ranks, port, crash if rank == victim else (None, None))
            sys.stdout.flush()
            os._exit(status)
        living.append(pid)
    groups, began, status = list(living), time.monotonic(), 0
    try:
        while living and status in (0, STOPPED):
            assert time.monotonic() < began + 120, "it hangs"
            if real and time.monotonic() > began + real[1] and groups[victim] in living:
                os.kill(groups[victim], real[0])
                real = None
            time.sleep(0.002)
            for pid in list(living):
                if (found := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)) is not None:
                    living.remove(pid)
                    status = status or (found.si_status if found.si_code == os.CLD_EXITED else -found.si_status)
    finally:  # As a launcher would. None has been reaped yet, so these ids are still theirs.
        for pid in groups:
            os.kill(pid, signal.SIGKILL)
            if os.getpgid(pid) == pid:
                os.killpg(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    return status


def run_script(recipe, folder):
    Path(folder).mkdir(exist_ok=True)
    os.chdir(folder)
    if folder == "stock":
        return scripts.main(recipe)
    os.environ.update(RECIPE=json.dumps(recipe), PYTHONHASHSEED="0")  # A fork has the hashes of this process.
    return run_program(["--resume", f"checkpoint={json.dumps(recipe['saving'])}", scripts.__file__])


def soak_config(rng, drawn, wants_real, done):
    began = time.monotonic()
    status = start(partial(trained, drawn.config, "whole"), drawn.ranks)
    if status == REFUSED:
        done["refused configs"] += 1
        print("Refused:", Path("log0").read_text().splitlines()[-1].partition("Error: ")[2][:160])
        return
    assert status == 0, f"the unbroken run gave status {status}"
    length = time.monotonic() - began, int(Path("hooks0").read_text())
    strike(rng, partial(trained, drawn.config, "struck"), drawn.ranks, length, wants_real, done)
    check(drawn, done)
    done["configs"] += 1
    done[f"on {drawn.ranks} rank(s)"] += 1


def soak_script(rng, recipe, wants_real, done):
    ranks, (stock, whole, struck) = recipe["ranks"], map(Path, ("stock", "whole", "struck"))
    # On ranks, the stock Trainer lets weights drift apart that are thawed, or trained by a plain `backward`.
    has_stock = ranks == 1 or ("thaws" not in recipe["callbacks"] and recipe["model"] != "by hand")
    if has_stock and start(partial(run_script, recipe, "stock"), ranks):
        done["scripts that fail under stock"] += 1
        print("Fails under stock:", Path("log0").read_text().splitlines()[-1][:160])
        return
    began = time.monotonic()
    assert (status := start(partial(run_script, recipe, "whole"), ranks)) == 0, f"the unbroken run gave status {status}"
    length = time.monotonic() - began, int((whole / "hooks0").read_text())
    if has_stock:
        scripts.check_same(whole, stock, ranks)
    strike(rng, partial(run_script, recipe, "struck"), ranks, length, wants_real, done)
    scripts.check_same(struck, whole, ranks)
    rows, expected = ((each / "runs/scripts/v0/metrics.jsonl").read_text() for each in (struck, whole))
    assert rows == expected, f"\n{rows}\n{expected}"
    done["scripts"] += 1
    done[f"on {ranks} rank(s)"] += 1


def strike(rng, resumed, ranks, length, wants_real, done):
    """A few times, and then to the end. `length` has the unbroken run's seconds and hooks."""
    (seconds, hooks), count = length, rng.randint(2, 5)
    for _ in range(count):
        victim, share = rng.randrange(ranks), rng.uniform(0, 1.6 / count)
        if wants_real:
            number = rng.choice(REAL_SIGNALS)
            status, what = start(resumed, ranks, victim=victim, real=(number, seconds * (0.25 + share))), number.name
            # A Ctrl-C while the ranks connect closes that rank's sockets, so another may be first to exit.
            logs = (Path(f"log{rank}").read_text()[-400:] for rank in range(ranks) if rank != victim)
            is_cut_off = number == signal.SIGINT and status == 1 and any("by peer" in each for each in logs)
            assert status in (0, STOPPED, -number) or is_cut_off, f"{what} gave status {status}"
        else:
            what = rng.choice(["exception", "exit", "stop"])
            status = start(resumed, ranks, (1 + int(share * hooks), what), victim)
            # Another rank may be first to exit, over its lost connection.
            assert status in (0, STOPPED if what == "stop" else CRASHED) or (ranks > 1 and status == 1), (what, status)
        if status == 0:
            break
        done["crashes"] += 1
        done["real signals"] += wants_real
        done[what] += 1
    else:
        assert start(resumed, ranks) == 0, "the last resume failed"


def check(drawn, done):
    """All but the first are asked of the run that was struck. They say the same of the other, which equals it."""
    struck, whole, uncut = (Path("runs/t", name) for name in ("struck", "whole", "uncut"))
    invariants.check_resume(struck, whole)
    if drawn.reloads:
        assert start(partial(invariants.check_reload, struck, drawn.reloads), drawn.ranks) == 0, "Reload"
        done["Reload"] += 1
    if drawn.uncut:
        assert start(partial(trained, drawn.uncut, "uncut"), 1) == 0, "the run in one batch failed"
        invariants.check_split(struck, uncut)
        done["Split"] += 1
    if drawn.ranks > 1:
        invariants.check_agreement(struck, drawn.ranks)
        done["Agreement"] += 1
    for split, count in drawn.covers.items():
        invariants.check_coverage(struck, split, count)
    done["Coverage"] += bool(drawn.covers)


def soak(kind, crashes, real_signals, seed, only=None):
    done, failures, number = Counter(), 0, only or 0
    seen = ["on 3 rank(s)"] if kind == "scripts" else ["Reload", "Split", "Agreement", "Coverage"]
    least = {"crashes": crashes, "real signals": real_signals} | dict.fromkeys(seen, 1)
    draw, soak_one = (scripts.draw, soak_script) if kind == "scripts" else (variety.draw, soak_config)
    while any(done[key] < count for key, count in least.items()):
        rng = random.Random(f"{seed} {number}")
        drawn = draw(rng)
        wants_real = done["real signals"] < real_signals * (done["crashes"] + 1) / crashes
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            try:
                soak_one(rng, drawn, wants_real, done)
            except (AssertionError, FileNotFoundError):
                failures += 1
                print(f"Number {number}: {json.dumps(drawn, default=vars)}\n{traceback.format_exc()}")
                print(*Path("log0").read_text().splitlines()[-12:], "", sep="\n")
        if only is not None or failures == 20:
            break
        number += 1
    print(f"{failures} runs break an invariant." if failures else "Every run holds the invariants.", dict(done))
    return failures


if __name__ == "__main__":
    crashes, real_signals, *rest = map(int, sys.argv[2:])
    seed, *only = rest or [random.randrange(10**6)]
    print(f"seed {seed}", flush=True)
    sys.exit(bool(soak(sys.argv[1], crashes, real_signals, seed, *only)))
