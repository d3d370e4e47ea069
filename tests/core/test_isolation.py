"""A plugin harms nothing that does not need it. The reference is the same command without the plugin."""

import json
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import trainrig
from support import ENGINE, LIT, PLAIN, assert_identical, record, train, weights
from trainrig import STOP_SIGNALS, ConfigError, Engine, Interrupted, RunFailed
from trainrig._registry import discovery, hooks

HEARS = "@hookimpl\ndef trainrig_run_started(run):\n    print('HEARD', run.purpose)\n"
DRAWS = "random.random(), np.random.rand(), torch.rand(1)"
IMPORTS = "import os, random, signal, sys, time\n"
MODEL = f"""
import random, numpy as np, torch, lightning as L
SHARED = {{"scale": 1.0}}

class Noisy(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(2, 1)
    def training_step(self, batch):
        loss = (self.net(batch) * SHARED["scale"] - sum(map(float, [{DRAWS}]))).square().mean()
        self.log("loss", loss)
        return loss
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)
    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.arange(16.0).view(8, 2) / 16, 2, shuffle=True)

def fit(prepare=lambda trainer: None):
    L.seed_everything(1)
    trainer = L.Trainer(max_epochs=2, accelerator="cpu", log_every_n_steps=1, enable_progress_bar=False)
    prepare(trainer)
    trainer.fit(model := Noisy())
    return model.state_dict() | {{"next": torch.tensor([float(each) for each in [{DRAWS}]])}}

if __name__ == "__main__":
    fit()
"""
NOISY = {key: value for key, value in LIT.items() if key != "data"} | {"model": "noisy.py:Noisy"}


@pytest.fixture
def noisy(tmp_path):
    (tmp_path / "noisy.py").write_text(MODEL)
    exec(MODEL, names := {"__name__": "noisy_script"})
    return names["fit"]


def command(site, *words, **variables):
    variables = os.environ | {"PYTHONPATH": str(site)} | variables
    return subprocess.run([*ENGINE, *map(str, words)], capture_output=True, text=True, env=variables, check=False)


def listed(engine):
    return {row["name"]: row for row in json.loads(engine("list-plugins", "--json").out)}


def on_every_event(body):
    return "".join(f"@hookimpl\ndef {event}():\n    {body}\n" for event in hooks.EVENTS)


# Generators and the working folder.

MEDDLES = f"""{IMPORTS}import numpy as np, torch, lightning as L
def meddle():
    L.seed_everything(99, verbose=False), {DRAWS}, torch.set_grad_enabled(False), os.chdir(os.path.dirname(__file__))
meddle()
{on_every_event("meddle()")}
@hookimpl(wrapper=True, specname="trainrig_metrics_logged")
def around():
    meddle()
    answers = yield
    meddle()
    return answers
class Meddler(L.pytorch.loggers.logger.DummyLogger):
    def __init__(self):
        super().__init__(), meddle()
    def log_metrics(self, *arguments):
        meddle()
    log_hyperparams = finalize = log_metrics
@hookimpl
def trainrig_loggers():
    return Component("meddler", "plugin_meddles:Meddler")
"""


def test_a_plugin_moves_neither_the_generators_nor_the_folder_of_a_run(noisy, install, tmp_path, caplog):
    alone = train(NOISY)
    install("meddles", MEDDLES)
    run = train(NOISY, "loggers=[meddler]")
    assert "meddles" in record(run)["plugins"]
    assert "failed" not in caplog.text
    assert_identical(weights(run), weights(alone))
    assert (Path.cwd(), run.folder.parent) == (tmp_path, alone.folder.parent)
    assert Engine.from_config(NOISY, "seed=-1").new_seed() != 99


def test_nor_those_of_a_script(noisy, install, tmp_path, caplog, monkeypatch):
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "0")  # So that they are put back.
    stock = noisy()
    install("meddles", MEDDLES)
    assert_identical(noisy(lambda trainer: trainrig.attach(trainer, name="s", loggers=["meddler"])), stock)
    assert "meddles" in record(tmp_path / "runs" / "s" / "v0")["plugins"]
    assert (Path.cwd(), "failed" in caplog.text) == (tmp_path, False)


def test_nor_does_a_hook_that_a_plugin_defines(install, tmp_path, capsys):
    spec = "def spec(size): ...\nspec.__name__ = 'trainrig_mined'\n@hookimpl\ndef trainrig_hookspecs(): return [spec]\n"
    install("meddles", f"{MEDDLES}{spec}@hookimpl\ndef trainrig_mined(size=0):\n    return print(meddle()) or size")
    before = torch.get_rng_state()
    assert trainrig.call_hook("trainrig_mined", size=3) == [3]
    assert (Path.cwd(), torch.get_rng_state().equal(before), capsys.readouterr().out) == (tmp_path, True, "")


@pytest.mark.cold_start
def test_nor_a_generator_that_it_is_the_first_to_import(install, tmp_path):
    site = install("seeds", f"import numpy.random\nnumpy.random.seed(99)\n{HEARS}")
    (tmp_path / "s.py").write_text("import numpy.random\nprint(numpy.random.rand())")
    code = "import trainrig; trainrig.enable(); import s"
    variables = os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=variables, check=True)
    assert float(done.stdout) != np.random.RandomState(99).rand()


def test_a_listener_leaves_the_generator_of_the_runs_device(install, monkeypatch):
    from trainrig._ranks.devices import Cpu

    generator = torch.Generator()
    monkeypatch.setattr(Cpu, "rng_state", lambda self, index: generator.get_state())
    monkeypatch.setattr(Cpu, "set_rng_state", lambda self, state, index: generator.set_state(state))
    body = (
        "g = torch.Generator(); g.set_state(run.device.rng_state(0)); print('DREW', torch.rand(1, generator=g).item()"
    )
    body += ", file=open('drawn', 'a')); run.device.set_rng_state(g.get_state(), 0)"
    install("draws", "import torch\n" + on_every_event(body).replace("():", "(run):"))
    train(PLAIN)
    drawn = Path("drawn").read_text().splitlines()
    assert (len(drawn) > 10, len(set(drawn))) == (True, 1)


def test_a_hook_on_another_thread_takes_back_nothing_that_training_has_drawn():
    from concurrent.futures import ThreadPoolExecutor

    from trainrig._ranks.devices import Cpu
    from trainrig._registry.isolation import state_kept, training_on

    with training_on(Cpu(), 0), ThreadPoolExecutor(1) as other:
        other.submit((block := state_kept()).__enter__).result()
        drawn = random.random()
        other.submit(block.__exit__, None, None, None).result()
    assert random.random() != drawn


# Signals.

KILL = "os.kill(os.getpid(), signal.SIGTERM); time.sleep(0.05)"
SWALLOWS = {
    "lets it pass": KILL,
    "catches everything": f"try:\n    {KILL}\nexcept BaseException:\n    pass",
    "has a handler": f"signal.signal(signal.SIGTERM, lambda *_: None); {KILL}",
    "ignores it": f"signal.signal(signal.SIGTERM, signal.SIG_IGN); {KILL}",
    "blocks it": f"signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]); {KILL}",
}


@pytest.mark.parametrize("how", SWALLOWS)
def test_a_signal_while_a_plugin_loads_ends_the_command(engine, install, config_file, how):
    install("slow", f"{IMPORTS}{SWALLOWS[how]}\n{HEARS}")
    assert (engine("train", config_file).status, Path("runs").exists()) == (143, False)


def test_also_under_engine_run(install, tmp_path):
    site = install("deaf", f"{IMPORTS}{SWALLOWS['ignores it']}\n{HEARS}")
    (tmp_path / "s.py").write_text("print('ran')")
    done = command(site, "run", "s.py")
    assert (done.returncode, done.stdout) == (-signal.SIGTERM, "")


def test_a_listener_cannot_take_the_signals_from_a_run(install):
    code = f"""{IMPORTS}
@hookimpl
def trainrig_metrics_logged(row):
    if row["step"] == 3:
        try:
            {KILL}
        except BaseException:
            pass
    signal.signal(signal.SIGTERM, signal.SIG_IGN), signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
"""
    install("deaf", code)
    before = list(map(signal.getsignal, STOP_SIGNALS))
    with pytest.raises(Interrupted, match="SIGTERM at step 4"):
        train(PLAIN)
    assert (list(map(signal.getsignal, STOP_SIGNALS)), signal.pthread_sigmask(signal.SIG_BLOCK, ())) == (before, set())


def test_a_slow_plugin_is_named_while_it_still_loads(engine, install, monkeypatch, caplog):
    monkeypatch.setattr(discovery, "SLOW_SECONDS", 0.05)
    monkeypatch.setattr(sys, "notices", caplog, raising=False)
    wait = "for _ in range(3000):\n    if 'plugin slow takes' in sys.notices.text: break\n    time.sleep(0.01)\n"
    install("slow", f"{IMPORTS}{wait}else:\n    raise TimeoutError\n{HEARS}")
    row = listed(engine)["slow"]
    assert (row["status"], "s to load" in row["detail"]) == ("ok", True)
    assert "TRAINRIG_DISABLE_PLUGINS=slow" in caplog.text


# Output that programs read.

LOUD = f"""{IMPORTS}import atexit, ctypes, io, threading, typing, pydantic
def shout(*_):
    print("NOISE"), os.write(1, b"NOISE"), ctypes.CDLL(None).printf(b"NOISE"), sys.__stdout__.write("NOISE")
shout(), os.system("echo NOISE"), atexit.register(shout), threading.Timer(0.2, shout).start()
sys.stdout = io.TextIOWrapper(sys.stdout.buffer)
class Odd(Options, json_schema_extra=shout):
    function: typing.Callable = abs
    most: float = float("inf")
    size: int = 3
    @pydantic.model_validator(mode="after")
    def checked(self):
        return shout() or self
class Unfinished(Options):
    what: "Undefined" = None
@hookimpl
def trainrig_callbacks():
    return [Component("odd", "plugin_loud:shout", Odd), Component("unfinished", "plugin_loud:shout", Unfinished)]
@hookimpl(wrapper=True)
def trainrig_loggers():
    shout()
    return (yield)
"""


def test_no_plugin_spoils_what_programs_read(install, config_file, tmp_path):
    site = install("loud", LOUD)
    outputs = []
    for words in (["list-plugins", "--json"], ["config", "--schema"], ["config", config_file, "callbacks=[odd]"]):
        done = command(site, *words)
        assert (done.returncode, "NOISE" in done.stdout, "NOISE" in done.stderr) == (0, False, True), done.stderr
        outputs.append(done.stdout)
    assert {row["name"]: row["status"] for row in json.loads(outputs[0])}["loud"] == "ok"
    cases = json.loads(outputs[1], parse_constant=pytest.fail)["$defs"]["callback slot"]["anyOf"][1]["allOf"]
    arguments = {x["if"]["properties"]["name"]["enum"][0]: x["then"]["properties"]["args"] for x in cases}
    function, size = (arguments["odd"]["properties"][name]["anyOf"][0] for name in ("function", "size"))
    assert ("type" in function, size["type"], arguments["unfinished"]) == (False, "integer", {})


def test_nor_what_a_script_prints(install, tmp_path):
    site = install("loud", LOUD.replace(", atexit.register(shout), threading.Timer(0.2, shout).start()", ""))
    (tmp_path / "s.py").write_text("print('{}')")
    assert command(site, "run", "s.py").stdout == "{}\n"


def test_an_odd_answer_about_jobs_is_the_plugins_failure(install, caplog):
    from trainrig._registry.registry import Registry

    install("odd", "@hookimpl\ndef trainrig_job_states(folders):\n    return ['running']")
    assert all(isinstance(each, dict) for each in Registry().manager.fire(hooks.JOB_STATES, folders=[]))
    assert "The plugin odd failed in trainrig_job_states" in caplog.text


# Broken plugins and packages.

ENDED = "@hookimpl\ndef trainrig_run_ended(status):\n    "
FAULTS = {
    "cancelled": ("import asyncio\nraise asyncio.CancelledError", "broken", "CancelledError"),
    "interrupts": ("raise KeyboardInterrupt", "broken", "KeyboardInterrupt"),
    "unprintable": ("class Odd(Exception):\n    __str__ = None\nraise Odd", "broken", "Odd"),
    "summary": ("@hookimpl\ndef trainrig_losses():\n    return Component('x', 'a:b', None, abs)", "broken", "text"),
    "waits": (ENDED.replace("def", "async def") + "pass", "incompatible", "asyncio.run"),
    "yields": (ENDED + "yield", "incompatible", "wrapper=True"),
    "star": (ENDED.replace("status", "*, status") + "pass", "incompatible", "Remove the *"),
    "classy": (
        "class P:\n    @hookimpl\n    def trainrig_run_ended(self): pass",
        "incompatible",
        "plugin_classy:plugin",
    ),
}


def test_each_that_cannot_be_heard_is_listed_with_its_fix_and_named_by_train(engine, install, caplog):
    site = [install(name, code) for name, (code, _, _) in FAULTS.items()][-1]
    (site / "plugin_classy-1.2.dist-info" / "entry_points.txt").write_text("[trainrig]\nclassy = plugin_classy:P\n")
    rows = listed(engine)
    assert train(PLAIN).status == "finished"
    for name, (_, status, detail) in FAULTS.items():
        assert (rows[name]["status"], detail in rows[name]["detail"]) == (status, True), rows[name]
        assert caplog.text.count(f"The plugin {name} hears nothing of this run, as it is {status}") == 1


@pytest.mark.parametrize(
    "listener",
    [
        "@hookimpl\ndef trainrig_metrics_logged(row):\n    raise asyncio.CancelledError",
        "@hookimpl\ndef trainrig_metrics_logged(row):\n    return asyncio.sleep(0)",
        "@hookimpl(hookwrapper=True)\ndef trainrig_metrics_logged():\n    (yield).force_exception(KeyError())",
    ],
)
def test_no_listener_fails_a_run(install, caplog, listener):
    install("faulty", f"import asyncio\n{listener}")
    assert train(PLAIN).status == "finished"
    assert caplog.text.count("The plugin faulty failed in trainrig_metrics_logged") == 1


def test_a_listener_gets_the_arguments_that_have_defaults(install, capsys):
    code = "@hookimpl\ndef trainrig_run_ended(run, status=None, own=7):\n    print('GOT', status, own)\n"
    code += (
        "@hookimpl(wrapper=True)\ndef trainrig_stage_started(stage=None):\n    print('GOT', stage)\n    return (yield)"
    )
    install("defaults", code)
    train(PLAIN)
    assert [x for x in capsys.readouterr().out.splitlines() if "GOT" in x] == ["GOT main", "GOT finished 7"]


def test_a_plugin_is_heard_once_however_many_ways_lead_to_it(engine, install, capsys, monkeypatch):
    site = install(
        "team", HEARS + "@hookimpl\ndef trainrig_callbacks():\n    return Component('c', 'lightning:Callback')"
    )
    points = "[trainrig]\nold_name = plugin_team\nteam = plugin_team\n"
    (site / "plugin_team-1.2.dist-info" / "entry_points.txt").write_text(points)
    install("the_shim", "from plugin_team import *")
    install("wider", f"from plugin_team import trainrig_run_started\n{ENDED}pass")
    train(PLAIN, {"plugins": [str(site / "plugin_team.py")]}, "callbacks=[c]")
    assert capsys.readouterr().out.count("HEARD") == 1
    for owner in ("team", "old_name", "the_shim"):
        Engine.from_config(PLAIN, f"callbacks=[{owner}/c]")
    assert listed(engine).keys() & {"team", "old_name", "the_shim", "wider"} == {"team", "wider"}
    monkeypatch.setenv("TRAINRIG_DISABLE_PLUGINS", "old_name")
    assert listed(engine)["team"]["status"] == "disabled"


def test_hardware_that_fails_stops_no_run_on_other_hardware(install, caplog):
    code = "from trainrig._ranks.devices import Cpu\nclass Chip(Cpu):\n    name = 'chip'\n"
    code += "    def unavailable(self):\n        raise OSError('no driver')\n@hookimpl\ndef trainrig_strategies():\n"
    code += "    return [Component(x, 'a:b', device=f'plugin_chips:{x}') for x in ('Chip', 'Absent')]"
    install("chips", code)
    assert train(PLAIN, "accelerator=auto").status == "finished"
    assert "no driver" in caplog.text
    with pytest.raises(ConfigError, match="Did you mean 'chip'"):
        Engine.from_config(PLAIN, "accelerator=chipp")


def package(site, name, points, metadata=None):
    (folder := site / f"{name}.dist-info").mkdir()
    (folder / "entry_points.txt").write_bytes(points)
    if metadata is not None:
        (folder / "METADATA").write_bytes(metadata)


def test_a_damaged_package_stops_nothing(engine, install, config_file):
    site, sound = install("sound", HEARS), b"Name: x\nVersion: 1\n"
    damaged = {
        "gone": (b"[trainrig]\ngone = gone\n", None),
        "empty": (b"[trainrig]\nempty = empty\n", b""),
        "latin": (b"[trainrig]\nlatin = latin\n", sound + b"Author: Andr\xe9\n"),
        "points": (b"# \xe9\n[trainrig]\npoints = points\n", sound),
        "cut": (b"[trainrig]\ncut", sound),
    }
    for name, files in damaged.items():
        package(site, f"{name}-1", *files)
    package(site, "other-1", b"[console_scripts]\ncut", sound)
    package(site, "another-1", b"\xff\xfe", sound)
    package(site, "plugin_sound-0.1", b"[trainrig]\nleft_behind = x\n")
    rows = listed(engine)
    assert (rows["sound"]["status"], rows.keys() & {"other", "another", "left_behind"}) == ("ok", set())
    for name in damaged:
        assert (rows[name]["status"], str(site / f"{name}-1.dist-info") in rows[name]["detail"]) == ("broken", True)
    done = command(site, "train", config_file)  # Lightning reads the entry points too.
    assert (done.returncode, "HEARD" in done.stdout) == (0, True), done.stderr


@pytest.mark.cold_start
def test_nor_does_it_stop_pydantic_or_the_import_of_torch(install, tmp_path):
    package(site := install("sound", HEARS), "other-1", b"[console_scripts]\ncut", b"Name: x\nVersion: 1\n")
    (tmp_path / "s.py").write_text("import torch\nprint('ran')")
    done = command(site, "run", "s.py")
    assert (done.stdout, done.stderr.count("other-1.dist-info")) == ("ran\n", 1), done.stderr


# What a run is for.

NOTES = """import json, lightning as L
def note(run):
    with open("noted", "a") as file:
        print(json.dumps([run.purpose, run.name, run.version, run.id]), file=file)
def callback(run):
    return note(run) or L.Callback()
def logger(run):
    return note(run) or L.pytorch.loggers.logger.DummyLogger()
def optimizer(run, params):
    import torch
    return note(run) or torch.optim.SGD(params, 0.1)
def tries(stage, options):
    stage.trial(4, 1)
@hookimpl
def trainrig_callbacks():
    return Component("tries", "plugin_notes:callback", prepare="plugin_notes:tries")
"""


def test_only_training_and_evaluation_have_a_real_runs_identity(install):
    install("notes", NOTES)
    noting = {"loggers": ["plugin_notes:logger"], "optimizer": "plugin_notes:optimizer"}
    base = {key: value for key, value in PLAIN.items() if key != "optimizer"}
    engine = Engine.from_config(base, noting, {"max_epochs": 1, "stages": [{"name": "a"}, {"name": "b"}]})
    run = engine.with_overrides("callbacks=[tries]").train()
    run.test(), engine.check(), engine.with_overrides("stages=null").verify()
    notes = [json.loads(line) for line in Path("noted").read_text().splitlines()]
    assert {purpose for purpose, *_ in notes} == {"train", "trial", "check", "verify", "evaluate"}
    real = ["t", "v0", record(run)["id"]]
    for purpose, *identity in notes:
        assert [a == b for a, b in zip(identity, real, strict=True)] == [purpose in ("train", "evaluate")] * 3, purpose


SHRINKS = """import sys
from trainrig import hookimpl
@hookimpl
def trainrig_{event}(run):
    print(run.purpose, file=open("heard", "a"))
    sys.modules["{module}"].SHARED["scale"] *= {factor}
@hookimpl
def trainrig_run_ended():
    open("ended", "w")
"""


@pytest.mark.parametrize("event", ["metrics_logged", "checkpoint_saved"])
def test_verify_runs_the_listeners_that_could_change_the_result(noisy, event):
    settings = {"plugins": ["shrinks.py"], "checkpoint": {"background": False, "every_steps": 1}}
    Path("shrinks.py").write_text(
        SHRINKS.format(event=event, module="noisy", factor=0.9).replace("sys\n", "sys, noisy\n")
    )
    with pytest.raises(RunFailed, match="The resume is not exact"):
        Engine.from_config(NOISY, settings).verify()
    assert (set(Path("heard").read_text().split()), Path("ended").exists()) == ({"verify"}, False)


def test_verify_passes_a_listener_that_draws_and_ends_the_run(noisy, install):
    ends = f"@hookimpl\ndef trainrig_metrics_logged(row):\n    {DRAWS}\n    return row['step'] == 7 and 'enough'"
    install("ends", f"import random, numpy as np, torch\n{ends}")
    Engine.from_config(NOISY).verify()


def test_verify_runs_them_for_a_script(noisy, engine):
    Path("shrinks.py").write_text(SHRINKS.format(event="metrics_logged", module="__main__", factor=0.9))
    done = engine("verify", "plugins=[shrinks.py]", "noisy.py")
    assert (done.status, "The resume is not exact" in done.err) == (1, True), done.err
    assert (set(Path("heard").read_text().split()), Path("ended").exists()) == ({"verify"}, False)
