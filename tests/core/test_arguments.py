"""How a config's values reach a target."""

from __future__ import annotations

import dataclasses
import enum
import typing
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import pydantic
import pytest
import torch
from torch import nn

from support import PLAIN, checkpoint, record, train
from trainrig import ConfigError, Engine, Run
from trainrig._build.construct import build, check

if TYPE_CHECKING:
    import pathlib

    from lightning.pytorch.cli import OptimizerCallable
    from numpy.typing import NDArray


class Mode(enum.Enum):
    FAST = "f"
    SLOW = 2


@dataclasses.dataclass
class Files:
    root: Path
    shape: tuple[int, int] = (1, 1)


class Size(NamedTuple):
    width: int
    wide: bool


class Settings(pydantic.BaseModel):
    rate: float


class Base(nn.Module):
    def __init__(self, inherited: tuple[int, ...] = (), **rest):
        super().__init__()
        self.got = {"inherited": inherited, **rest}


class Target(Base):
    def __init__(
        self,
        flag: bool = False,
        count: int = 0,
        rate: float = 0.0,
        label: str = "",
        either: int | str = 0,
        switch: bool | Literal["auto"] = False,
        hidden_flag: NDArray[float] | bool = False,
        hidden_path: pathlib.Path | None = None,
        guessed_flag=True,
        guessed_count=1,
        guessed_pair=(),
        untyped=None,
        pairs: list[tuple[int, bool]] = (),
        numbers: Sequence[int] = (),
        unique: set[str] = (),
        by_epoch: dict[int, Mode] | None = None,
        paths: list[Path] = (),
        files: Files | list[Files] | None = None,
        size: Size | None = None,
        settings: Settings | None = None,
        wait: timedelta | None = None,
        dtype: torch.dtype | None = None,
        span: range | None = None,
        kinds: list[type[nn.Module]] = (),
        function: Callable | None = None,
        layer: nn.Module | None = None,
        optimizers: dict[str, OptimizerCallable] | None = None,
        description: dict[str, typing.Any] | None = None,
        **rest,
    ):
        given = dict(locals())
        super().__init__(**rest)
        self.got |= given


def received(name, written):
    Path("c.yaml").write_text(f"model:\n  name: {__name__}:Target\n  args:\n    {name}: {written}\n")
    plan = Engine.from_config("c.yaml")._plan
    before = plan.tree.plain()
    check(plan.model)
    value = build(plan.model, plan.roots).got[name]
    assert plan.tree.plain() == before
    return value


@pytest.mark.parametrize(
    ("name", "written", "expected"),
    [
        ("flag", "no", False),
        ("count", "'1_000'", 1000),
        ("count", "1e3", 1000),
        ("rate", "'1e-3'", 0.001),
        ("label", "1.10", "1.10"),
        ("either", "'5'", "5"),
        ("switch", "off", False),
        ("switch", "auto", "auto"),
        ("hidden_flag", "no", False),
        ("guessed_flag", "no", False),
        ("guessed_count", "auto", "auto"),
        ("guessed_pair", "[1, 2]", (1, 2)),
        ("untyped", "[no, [1]]", ["no", [1]]),
        ("inherited", "[1, 2]", (1, 2)),
        ("unknown_to_all", "[no]", ["no"]),
        ("pairs", "[[1, no], ['2', yes]]", [(1, False), (2, True)]),
        ("numbers", "[1, same]", [1, "same"]),
        ("unique", "[a, a]", {"a"}),
        ("by_epoch", "{'0': FAST, 1: f, 2: 2}", {0: Mode.FAST, 1: Mode.FAST, 2: Mode.SLOW}),
        ("size", "[3, no]", Size(3, False)),
        ("settings", "{rate: '0.5'}", Settings(rate=0.5)),
        ("wait", "'1 day, 0:00:05'", timedelta(days=1, seconds=5)),
        ("dtype", "torch.float16", torch.float16),
        ("span", "range(1, 4)", range(1, 4)),
        ("kinds", "[torch.nn.ReLU, GELU]", [nn.ReLU, nn.GELU]),
        ("function", "torch.nn.functional.relu", nn.functional.relu),
        ("layer", "torch.nn.ReLU", nn.ReLU()),
        ("layer", "Tanh", nn.Tanh()),
        ("description", "{class_path: torch.optim.SGD}", {"class_path": "torch.optim.SGD"}),
    ],
)
def test_an_argument_arrives_with_its_parameters_type(name, written, expected):
    assert repr(received(name, written)) == repr(expected)


def test_paths_are_absolute_at_any_depth(tmp_path):
    assert received("hidden_path", "a") == tmp_path / "a"
    assert received("paths", "[a, /b]") == [tmp_path / "a", Path("/b")]
    assert received("files", "[{root: a, shape: [2, 3]}]") == [Files(tmp_path / "a", (2, 3))]


def test_a_class_in_a_container_of_callables_is_a_partial():
    [make] = received("optimizers", "{a: {class_path: torch.optim.SGD, init_args: {lr: 0.5}}}").values()
    assert make([torch.ones(1)]).defaults["lr"] == 0.5


@pytest.mark.parametrize(
    ("name", "written", "message"),
    [
        ("flag", "maybe", "model.args.flag: should be true or false"),
        ("count", "true", "model.args.count: should be a number"),
        ("rate", "'0,5'", "model.args.rate: should be a number"),
        ("guessed_count", "'1,000'", "model.args.guessed_count: should be a number"),
        ("by_epoch", "{0: FASTT}", "model.args.by_epoch.0: 'FASTT' is no Mode"),
        ("files", "{root: a, shap: []}", "model.args.files.shap: Files takes no argument 'shap'"),
        ("settings", "{rate: high}", "model.args.settings.rate: should be a valid number"),
        ("wait", "soon", "model.args.wait: should be a duration"),
        ("layer", "torch.nn.Relu", "model.args.layer: torch.nn has no 'Relu'"),
    ],
)
def test_a_value_that_is_surely_a_mistake_gets_its_place(name, written, message):
    with pytest.raises(ConfigError) as refusal:
        received(name, written)
    assert str(refusal.value).startswith(f"c.yaml:4: {message}")


class Reader(nn.Linear):
    def __init__(self, files: Files):
        super().__init__(6, int((files.root / "classes.txt").read_text()))


def test_a_relative_path_in_a_dataclass_holds_on_resume_and_from_another_folder(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "classes.txt").write_text("3")
    sources = (PLAIN, {"model": {"name": f"{__name__}:Reader", "args": {"files": {"root": "data"}}}})
    first = record(train(*sources, "max_epochs=1"))["step"]
    run = train(*sources, resume=True)
    assert record(run)["step"] == 2 * first
    monkeypatch.chdir(tmp_path / "data")
    assert "test/loss" in Run.open(run.folder).test()


def test_the_paths_of_a_lightning_cli_file_start_from_the_current_folder(tmp_path):
    (tmp_path / "logs").mkdir()
    text = f"seed_everything: 0\nmodel: {{class_path: {__name__}.Target, init_args: {{paths: [data]}}}}"
    (tmp_path / "logs" / "config.yaml").write_text(text)
    plan = Engine.from_config("logs/config.yaml")._plan
    assert build(plan.model, plan.roots).got["paths"] == [tmp_path / "data"]


def test_arguments_without_a_name_go_to_the_default_optimizer():
    run = train(PLAIN | {"optimizer": None}, "optimizer.args.lr=0.125", "max_epochs=1")
    [group] = checkpoint(run)["optimizer_states"][0]["param_groups"]
    assert (group["lr"], group["weight_decay"]) == (0.125, 0.01)  # AdamW's decay.


def test_null_means_the_default_for_a_component_that_has_no_options():
    run = train(PLAIN, "optimizer={name: rmsprop, args: {lr: null}}", "max_epochs=1")
    assert checkpoint(run)["optimizer_states"][0]["param_groups"][0]["lr"] == 0.01
