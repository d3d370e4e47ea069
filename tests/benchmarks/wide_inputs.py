"""wide.py's inputs. Each is a config, and is trained by the engine and by the stock Trainer if an entry needs that."""

import json
import math
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

import many_plugins
import torch
import wide_project
import yaml

from trainrig import Engine
from trainrig._folder.history import Mark, as_line, write_spare

SCRIPT = Path(wide_project.__file__).resolve()


@dataclass
class Input:
    title: str
    blocks: int = 3
    width: int = 48
    rows: int = 512
    batch: int = 64
    steps: int = 8
    stages: int = 1
    notes: int = 0
    """Further values in the config."""
    keeps_every_step: bool = False
    history: int = 0
    """Rows that are made up after the training."""
    runs: int = 1
    has_more_plugins: bool = False
    folder: Path = None

    @property
    def config(self):
        return self.folder / "config.yaml"

    @property
    def work_dir(self):
        return self.folder / "runs"

    @property
    def run(self):
        return self.work_dir / "wide" / "v0"

    @property
    def stock_checkpoint(self):
        return self.folder / "stock.ckpt"

    @property
    def of_fit(self):
        return {name: getattr(self, name) for name in ("blocks", "width", "rows", "batch", "steps", "stages")}

    def write(self):
        def records(rows):
            return {"name": f"{SCRIPT}:Records", "args": {"rows": rows}}

        notes = {f"class{number}": {"weight": 1 / (number + 1), "tags": ["a", number]} for number in range(self.notes)}
        config = {
            "name": "wide",
            "model": {"name": f"{SCRIPT}:Tower", "args": {"blocks": self.blocks, "width": self.width, "notes": notes}},
            "loss": "CrossEntropyLoss",
            "data": {"train": records(self.rows), "val": records(self.batch), "test": records(self.rows)},
            "optimizer": "adamw",
            "seed": 0,
            "accelerator": "cpu",
            "max_steps": self.steps,
            "checkpoint": {"every_steps": 1, "top_k": -1} if self.keeps_every_step else {},
        }
        config["data"]["batch_size"] = self.batch
        if self.stages > 1:
            config["stages"] = [{"name": f"stage{number}"} for number in range(self.stages)]
        (self.folder / "site").mkdir(parents=True)
        self.config.write_text(yaml.safe_dump(config))
        if self.has_more_plugins:
            many_plugins.install(self.folder / "site")

    def train(self):
        Engine.from_config(self.config, f"work_dir={self.work_dir}").train()
        if self.history:
            self._make_up_history()
        config = (self.run / "config.yaml").read_text()
        for number in range(1, self.runs):
            copy = shutil.copytree(self.run, self.run.with_name(f"v{number}"))
            for name in ("config.yaml", ".config.yaml"):
                (copy / name).write_text(config.replace("seed: 0", f"seed: {number}"))
        wide_project.fit(**self.of_fit).save_checkpoint(self.stock_checkpoint)

    def _make_up_history(self):
        """The rows share the few steps that were taken, so that a resume keeps them."""
        first = json.loads((self.run / "metrics.jsonl").read_text().splitlines()[0])
        names = ["train/loss", "val/loss", "lr", *(f"train/part{number}_loss" for number in range(7))]
        rows = [
            {"stage": first["stage"], "epoch": row, "step": math.ceil(row * self.steps / self.history)}
            | {name: (2 + math.sin(row + place)) / math.sqrt(row) for place, name in enumerate(names)}
            for row in range(1, self.history + 1)
        ]
        lines = list(map(as_line, rows))
        (self.run / "metrics.jsonl").write_bytes(b"".join(lines))
        write_spare(self.run, lines)
        for file in self.run.glob("checkpoints/*.ckpt"):
            checkpoint = torch.load(file)
            checkpoint["trainrig"]["history"] = asdict(Mark.of(lines))
            torch.save(checkpoint, file)


SMALL = Input("small")
DEEP = Input("1,600 modules, 106 MB", blocks=400, width=256, rows=16, batch=8, steps=2)
ROWS = Input("a million rows", rows=1_000_000, batch=512, steps=20)
STAGES = Input("30 stages", stages=30)
LONG = Input("a config of 10,000 values, 10 stages", notes=2000, stages=10)
HISTORY = Input("100,000 rows of 10 metrics", history=100_000)
CHECKPOINTS = Input("300 checkpoints", steps=300, keeps_every_step=True)
RUNS = Input("300 runs of 500 rows", runs=300, history=500)
PLUGINS = Input(f"{many_plugins.COUNT} more plugins", has_more_plugins=True)
