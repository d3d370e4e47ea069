"""A checkpoint of many tensors and a long history are slow to read, so neither is gone through needlessly."""

import json
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from support import PLAIN, train
from trainrig._folder import history


@pytest.fixture
def loads(monkeypatch):
    monkeypatch.setattr(torch, "load", spy := Mock(wraps=torch.load))
    return spy


def test_a_checkpoint_is_checked_chosen_and_used_with_one_read(loads):
    run = train(PLAIN)
    uses = [run.load_model, run.validate, lambda: train(PLAIN, resume=True)]
    uses += [lambda: train(PLAIN, "name=next", f"start_from={run.folder}")]
    for use in uses:
        loads.reset_mock()
        use()
        assert [Path(call.args[0]).name for call in loads.call_args_list] == ["last.ckpt"]


def test_a_resume_does_not_encode_the_history_again(monkeypatch):
    settings = [PLAIN, "trainer.log_every_n_steps=1"]
    before = train(*settings, "max_epochs=4").history
    monkeypatch.setattr(history, "as_line", spy := Mock(wraps=history.as_line))
    assert train(*settings, "max_epochs=5", resume=True).history[: len(before)] == before
    assert min(call.args[0]["step"] for call in spy.call_args_list) == before[-1]["step"] > 10


def test_a_history_that_an_editor_has_spelt_otherwise_is_kept(caplog):
    run = train(PLAIN, "max_epochs=2")
    rows = run.history
    (run.folder / history.FILE).write_text("".join(json.dumps(row, separators=",:") + "\r\n" for row in rows))
    (run.folder / history.SPARE).unlink()
    assert train(PLAIN, "max_epochs=3", resume=True).history[: len(rows)] == rows
    assert "damaged" not in caplog.text


@pytest.mark.parametrize("value", ["NaN", "1e999", "true", '"1"', "[1]", pytest.param("[" * 5000, id="deep")])
def test_a_row_whose_value_is_no_number_is_left_out(tmp_path, caplog, value):
    lines = [f'{{"stage": "a", "epoch": 0, "step": 1, "x": {each}}}\n' for each in ("1", value, "1.0", "null")]
    (tmp_path / history.FILE).write_text("".join(lines))
    assert [repr(row["x"]) for row in history.read_history(tmp_path)] == ["1", "1.0", "None"]
    assert "metrics.jsonl:2: this line is damaged" in caplog.text
