import subprocess
import sys

import pytest

from support import LIT, ZOO, assert_identical, train, weights

OLD = """
import pytorch_lightning as pl
from lightning_fabric.utilities.seed import seed_everything
from pytorch_lightning.callbacks.early_stopping import EarlyStopping
"""


@pytest.fixture
def old_project(tmp_path):
    """The zoo, as a library that was written for the old package has it."""
    with open(ZOO) as zoo:
        (tmp_path / "old.py").write_text(zoo.read().replace("import lightning.pytorch as pl", OLD))
    return {"model": "old.py:Lit", "data": {"module": "old.py:Data"}, "callbacks": ["old.py:Recorder"]}


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)


def test_code_that_imports_the_old_package_trains_as_that_of_the_new_one(old_project):
    run = train(LIT, old_project, "data.num_workers=1")
    assert_identical(weights(run), weights(train(LIT)))
    assert run.test().keys() == {"test/loss", "test/accuracy"}


def test_it_runs_on_ranks_and_in_the_finders_trials(old_project):
    finder = {"name": "batchsize_finder", "args": {"max_batch_size": 8}}
    assert train(LIT, old_project, {"devices": 2, "callbacks": [finder]}).status == "finished"


def test_a_module_that_lightning_lacks_is_an_ordinary_import_error():
    with pytest.raises(ModuleNotFoundError, match=r"pytorch_lightning\.metrics"):
        __import__("pytorch_lightning.metrics")


def test_probing_for_the_package_imports_nothing():
    code = "import trainrig, sys, importlib.util as u\n"
    code += "print(bool(u.find_spec('pytorch_lightning')), 'torch' in sys.modules)"
    assert python(code).stdout == "True False\n"


@pytest.mark.cold_start
def test_where_both_were_imported_first_the_error_gives_the_line(old_project):
    done = python("import lightning, old, trainrig; trainrig.Engine.from_config({'model': old.Lit}).train()")
    assert done.stderr.endswith("above your other imports: import trainrig\n")
