"""Every command and Python entry, on a small and a large input, beside a peer or plain code.

python tests/benchmarks/wide.py [ROUNDS [PATTERN]] [--cpu]

PATTERN is a regular expression for the entries' names. --cpu gives processor time, for a busy machine. That says
nothing about `control`, whose run trains on meanwhile.
An entry marked `cold` is a new Python process. The others, and their baselines, run in a fork that has the imports.
"""

import compileall
import csv
import gc
import json
import multiprocessing
import os
import re
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import chdir, contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import lightning as L
import torch
import wide_plain as plain
from harness import alternate
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch.utils.data import DataLoader
from wide_inputs import CHECKPOINTS, DEEP, HISTORY, LONG, PLUGINS, ROWS, RUNS, SCRIPT, SMALL, STAGES, Input
from wide_project import FEATURES, Records, Stock, fit

import trainrig
from trainrig import Engine, Run
from trainrig._cli.main import main

IMPORTED = ["trainrig._stages.run", "trainrig._stages.evaluation.evaluate", "trainrig._script.attaching"]
IMPORTED += ["torch.utils.tensorboard", "yaml"]


def processor_time():
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


class Stopwatch:
    clock, seconds = time.perf_counter, None

    @classmethod
    @contextmanager
    def running(cls):
        """Work that has something to set up uses it again around the rest, and only that counts."""
        start = cls.clock()
        yield
        cls.seconds = cls.seconds or cls.clock() - start


def in_fork(work, *arguments):
    """The seconds that the work takes."""

    def measure():
        with Stopwatch.running():
            work(*arguments)
        seconds.value = Stopwatch.seconds

    forks = multiprocessing.get_context("fork")
    seconds = forks.RawValue("d")
    (process := forks.Process(target=measure)).start()
    process.join()
    if process.exitcode:
        raise ChildProcessError(f"the work has ended with status {process.exitcode}")
    return seconds.value


def python(*words):
    """Work in a new process. `{x.run}` and the like in a word are the input's."""

    def work(x):
        environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(x.folder / "site")}
        subprocess.run([sys.executable, *filled(words, x)], check=True, env=environment)

    return work


def filled(words, x):
    return [str(word).format(x=x, of_fit=json.dumps(x.of_fit), twice=2 * x.steps) for word in words]


def cold(line):
    return python("-m", "trainrig", *line.replace("SCRIPT", str(SCRIPT)).split())


def by_hand(line):
    return python(plain.__file__, *line.split())


def warm(line):
    def work(x):
        sys.argv = ["engine", *filled(line.split(), x)]
        # They may have been opened on a file, and now lead to a terminal, which cannot seek.
        sys.stdout = sys.__stdout__ = os.fdopen(1, "w", closefd=False)
        sys.stderr = os.fdopen(2, "w", buffering=1, closefd=False)
        try:
            main()
        except SystemExit as end:
            if end.code:
                raise

    return work


def on_a_copy(work):
    """Of the input's runs, as ./runs."""

    def on_copy(x):
        shutil.copytree(x.work_dir, "runs")
        with Stopwatch.running():
            work(x)

    return on_copy


def with_engine(work):
    def with_it(x):
        engine = Engine.from_config(x.config)
        with Stopwatch.running():
            work(engine)

    return with_it


def stock_fit(x, **arguments):
    if x.keeps_every_step:
        arguments["callbacks"] = [ModelCheckpoint(every_n_train_steps=1, save_top_k=-1)]
    return fit(**x.of_fit | arguments)


def stock_resume(x):
    stock_fit(x, steps=2 * x.steps, ckpt_path=x.stock_checkpoint)


def stock_verify(x):
    stock_fit(x, steps=4)
    stock_fit(x, steps=2).save_checkpoint("half.ckpt")
    stock_fit(x, steps=4, ckpt_path="half.ckpt")


def stock_model(x):
    return Stock.load_from_checkpoint(x.stock_checkpoint).eval()


def stock_evaluation(job, x, module=None):
    loader = DataLoader(Records(x.batch if job == "validate" else x.rows), x.batch)
    return getattr(L.Trainer(accelerator="cpu"), job)(module or stock_model(x), loader)


def stock_csv(x):
    with open("rows.csv", "w", newline="") as file:
        for batch in stock_evaluation("predict", x):
            csv.writer(file).writerows(batch.tolist())


def stock_parquet(x):
    import pyarrow.parquet

    logits = torch.cat(stock_evaluation("predict", x)).numpy()
    column = pyarrow.FixedSizeListArray.from_arrays(logits.ravel(), logits.shape[1])
    pyarrow.parquet.write_table(pyarrow.table({"prediction": column}), "rows.parquet")


def stock_export(suffix, x):
    """Like `engine export`, it reads the file back and compares the outputs."""
    model, batch, file = stock_model(x).model, torch.randn(x.batch, FEATURES), f"model.{suffix}"
    expected, shapes = model(batch).detach(), ({0: torch.export.Dim.AUTO},)
    if suffix == "safetensors":
        import safetensors.torch

        safetensors.torch.save_model(model, file)
        safetensors.torch.load_model(model, file)
        found = model(batch)
    elif suffix == "pt2":
        torch.export.save(torch.export.export(model, (batch,), dynamic_shapes=shapes), file)
        found = torch.export.load(file).module()(batch)
    else:
        import onnxruntime

        torch.onnx.export(model, (batch,), file, dynamic_shapes=shapes)
        found = torch.tensor(onnxruntime.InferenceSession(file).run(None, {"x": batch.numpy()})[0])
    torch.testing.assert_close(found, expected, atol=1e-2, rtol=1e-2)


def stock_headers(x):
    return [torch.load(file, mmap=True)["global_step"] for file in x.run.glob("checkpoints/*.ckpt")]


def enabled(x, resume=False, **arguments):
    with trainrig.enable(name="script", resume=resume):
        stock_fit(x, **arguments)


def enabled_resume(x):
    in_fork(enabled, x)
    with Stopwatch.running():
        enabled(x, resume=True, steps=2 * x.steps)


def requested(action, x):
    """From the command's start to its answer, while the run trains on."""

    def ask():
        try:
            with Stopwatch.running():
                cold(f"control runs/wide {action}")(x)
        finally:
            with suppress(trainrig.ConfigError, trainrig.RunFailed):  # It has stopped already.
                Run.open("runs/wide").request("stop")

    asker = threading.Thread(target=ask)
    starter = LambdaCallback(on_train_batch_end=lambda *_: asker.ident or asker.start())
    overrides = ["max_steps=1000000", "checkpoint.every_epochs=0"]
    Engine.from_config(x.config, {"callbacks": [starter]}, *overrides).train()
    asker.join()
    assert Stopwatch.seconds


def stock_request(action, x):
    """A new Python process, one more step, and then the work."""
    trainer = stock_fit(x, steps=1, enable_checkpointing=False)
    module, data = trainer.lightning_module, DataLoader(Records(x.batch), x.batch)
    module.log = lambda *_: None
    with Stopwatch.running():
        NOTHING(x)
        for _ in range(3 if action == "profile" else 1):
            module.training_step(next(iter(data))).backward()
            trainer.optimizers[0].step()
        if action == "validate":
            trainer.validate(module, data)
        elif action != "profile":
            trainer.save_checkpoint("asked.ckpt")


class Entry(NamedTuple):
    name: str
    ours: Callable
    baseline: str
    theirs: Callable
    larges: list[Input]
    """It gets a line for each. One that takes no input has none."""
    needs_run: bool = True


FIT, RESUME, YAML = "Trainer.fit", "fit(ckpt_path=...)", "yaml.safe_load"
NOTHING, STOCK_SCRIPT = python("-c", "pass"), python(SCRIPT, "{of_fit}")
SWEEP = "sweep {x.config} seed=1,2,3,4"
fresh = partial(Entry, needs_run=False)


def load_yaml(x):
    return plain.read_yaml(x.config)


def stock_check(x):
    stock_fit(x, fast_dev_run=3)


def stock_sweep(x):
    python(SCRIPT, json.dumps(x.of_fit | {"stages": 4}).replace("{", "{{").replace("}", "}}"))(x)


# fmt: off
ENTRIES = [
    fresh("init, cold", cold("init project"), "python -c pass", NOTHING, []),
    fresh("new-plugin, cold", cold("new-plugin mine --kind callback"), "python -c pass", NOTHING, []),
    fresh("config --schema, cold", cold("config --schema"), "python -c pass", NOTHING, []),
    fresh("config, cold", cold("config {x.config}"), "PyYAML, load and dump", by_hand("print_yaml {x.config}"), [LONG]),
    fresh("list-plugins, cold", cold("list-plugins"), "loading the entry points", by_hand("plugins"), [PLUGINS]),
    fresh("describe, cold", cold("describe ema"), "loading the entry points", by_hand("plugins"), [PLUGINS]),
    Entry("runs, cold", cold("runs {x.work_dir} --sort val/loss"), "json, PyYAML", by_hand("compare {x.work_dir}"),
          [RUNS, HISTORY]),
    Entry("runs --plot, cold", cold("runs {x.work_dir} --sort val/loss --plot curves.png"), "json, PyYAML, matplotlib",
          by_hand("plot {x.work_dir}"), [RUNS]),
    Entry("status, cold", cold("status {x.run}"), "json", by_hand("status {x.run}"), [HISTORY]),
    Entry("clean, cold", cold("clean {x.work_dir}"), "adding up sizes", by_hand("sizes {x.work_dir}"), [RUNS]),
    Entry("clean --yes, cold", on_a_copy(cold("clean runs --yes")), "zipfile, unlink",
          on_a_copy(by_hand("check_and_delete runs")), [CHECKPOINTS]),
    *(fresh(f"control {words.split()[0]}, cold", partial(requested, words), "python, and the same by hand",
            partial(stock_request, words.split()[0]), [DEEP])
      for words in ("save", "validate", "profile --steps 3", "stop")),
    fresh("train, cold", cold("train {x.config}"), "python SCRIPT", STOCK_SCRIPT, []),
    fresh("run, cold", cold("run SCRIPT {of_fit}"), "python SCRIPT", STOCK_SCRIPT, []),
    fresh("verify SCRIPT, cold", cold("verify SCRIPT {of_fit}"), "one of its five starts", STOCK_SCRIPT, []),
    fresh("sweep of four, cold", cold(SWEEP), "a script of four fits", stock_sweep, []),
    fresh("train, Engine.train", warm("train {x.config}"), FIT, stock_fit, [DEEP, ROWS, STAGES, LONG, CHECKPOINTS]),
    Entry("train --resume", on_a_copy(warm("train {x.config} max_steps={twice} --resume")), RESUME, stock_resume,
          [DEEP, ROWS, HISTORY]),
    Entry("train --from", warm("train --from {x.run} max_steps={twice} work_dir=runs"), RESUME, stock_resume,
          [DEEP]),
    fresh("train --check, Engine.check", warm("train {x.config} --check"), "fast_dev_run=3", stock_check, [DEEP, ROWS]),
    fresh("verify, Engine.verify", warm("verify {x.config}"), "a fit, and one that is resumed", stock_verify, [DEEP]),
    fresh("enable", enabled, FIT, stock_fit, [DEEP, ROWS, STAGES]),
    Entry("enable(resume=True)", enabled_resume, RESUME, stock_resume, [DEEP]),
    fresh("attach", partial(stock_fit, prepare=trainrig.attach), FIT, stock_fit, [ROWS]),
    Entry("validate RUN, Run.validate", warm("validate {x.run}"), "Trainer.validate",
          partial(stock_evaluation, "validate"), [DEEP, ROWS]),
    fresh("validate CONFIG, Engine.validate", warm("validate {x.config}"), "Trainer.validate",
          lambda x: stock_evaluation("validate", x, Stock(x.blocks, x.width)), [DEEP]),
    Entry("test, Run.test", warm("test {x.run}"), "Trainer.test", partial(stock_evaluation, "test"), [ROWS]),
    Entry("Run.predict", lambda x: Run.open(x.run).predict(), "Trainer.predict",
          lambda x: torch.cat(stock_evaluation("predict", x)), [DEEP, ROWS]),
    Entry("predict to .csv", warm("predict {x.run} --output rows.csv"), "Trainer.predict, csv", stock_csv, [ROWS]),
    Entry("predict to .parquet", warm("predict {x.run} --output rows.parquet"), "Trainer.predict, pyarrow",
          stock_parquet, [ROWS]),
    *(Entry(f"export to .{suffix}", warm(f"export {{x.run}} --output model.{suffix}"), "writing, and reading back",
            partial(stock_export, suffix), larges)
      for suffix, larges in (("safetensors", [DEEP]), ("pt2", [DEEP]), ("onnx", []))),
    fresh("submit --dry-run", warm("submit train {x.config} --dry-run"), YAML, load_yaml, [LONG]),
    fresh("Engine.from_config", lambda x: Engine.from_config(x.config), YAML, load_yaml, [LONG]),
    fresh("Engine.with_overrides", with_engine(lambda engine: engine.with_overrides("seed=1")), YAML, load_yaml,
          [LONG]),
    fresh("Engine.differences", with_engine(lambda engine: engine.differences(engine.config)), YAML, load_yaml, [LONG]),
    fresh("Engine.freeze", with_engine(lambda engine: engine.freeze("frozen")), YAML, load_yaml, [LONG]),
    Entry("Engine.destination", lambda x: Engine.from_config(x.config, f"work_dir={x.work_dir}").destination(True),
          "json", lambda x: plain.records(x.work_dir), [RUNS]),
    Entry("Run.open(NAME)", lambda x: Run.open(x.run.parent), "json", lambda x: plain.records(x.work_dir), [RUNS]),
    Entry("Run.find, Run.metrics", lambda x: [run.metrics for run in Run.find(x.work_dir)], "json",
          lambda x: plain.records(x.work_dir), [RUNS]),
    Entry("listed_runs, Run.config", lambda x: trainrig.listed_runs(x.work_dir), "json, PyYAML",
          lambda x: plain.settings(x.work_dir), [RUNS]),
    Entry("Run.history", lambda x: Run.open(x.run).history, "json", lambda x: plain.rows(x.run), [HISTORY]),
    Entry("Run.checkpoints", lambda x: Run.open(x.run).checkpoints(), "torch.load(mmap=True)", stock_headers,
          [CHECKPOINTS, DEEP]),
    Entry("Run.load_model", lambda x: Run.open(x.run).load_model(), "load_from_checkpoint", stock_model, [DEEP, ROWS]),
    Entry("Run.example_call", lambda x: Run.open(x.run).example_call(), "a DataLoader's first batch",
          lambda x: next(iter(DataLoader(Records(x.rows), x.batch))), [ROWS]),
]
# fmt: on


def prepare(x, needs_run, scratch):
    x.folder = Path(scratch, re.sub(r"\W+", "-", x.title))
    if not x.folder.exists():
        x.write()
    if needs_run and not x.stock_checkpoint.exists():
        alternate({"training": partial(in_fork, x.train)}, 1, False)


def compared(entry, x, rounds, scratch):
    """Three cells. The ratio is the median of those within each round."""
    prepare(x, entry.needs_run, scratch)
    contenders = {"ours": partial(in_fork, entry.ours, x), "theirs": partial(in_fork, entry.theirs, x)}
    ours, theirs = alternate(contenders, rounds, False).values()
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return " | ".join(f"{statistics.median(each):.3g}" for each in (ours, theirs, ratios))


def wide(rounds=3, pattern="", scratch=None):
    for packages in ("core/trainrig", "plugins/*/trainrig_*"):  # As pip does when it installs them.
        for package in SCRIPT.parents[2].glob(packages):
            compileall.compile_dir(package, quiet=2)
    trainrig.import_training_libraries()
    for name in IMPORTED:
        import_module(name)
    gc.freeze()  # Otherwise a fork's first full collection would copy all the pages of those imports.
    print("\n### Every entry: seconds, the baseline's, and their ratio\n")
    print("| Entry | Baseline | Small | Baseline's | Ratio | Large input | Large | Baseline's | Ratio |")
    print("|---" * 9 + "|", flush=True)
    with tempfile.TemporaryDirectory() as own, chdir(scratch := scratch or own):
        for entry in (each for each in ENTRIES if re.search(pattern, each.name)):
            left = f"| {entry.name} | {entry.baseline} | {compared(entry, SMALL, rounds, scratch)} |"
            for x in entry.larges or [None]:
                right = f"{x.title} | {compared(entry, x, rounds, scratch)}" if x else "| | |"
                print(f"{left} {right} |", flush=True)
                left = "| | | | | |"
    gc.unfreeze()


if __name__ == "__main__":
    torch.set_num_threads(1)
    if "--cpu" in sys.argv:
        sys.argv.remove("--cpu")
        Stopwatch.clock = processor_time
    wide(*map(int, sys.argv[1:2]), *sys.argv[2:3])
