"""A strategy needs only the member of a protocol. It need not inherit from it."""

from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from trainrig import FinishesEvaluation, FinishesGradients, KeepsParametersEqual
from trainrig._ranks.agreement import kept_equal


@pytest.mark.parametrize(
    ("protocol", "member"),
    [
        (FinishesGradients, {"finish_gradients": lambda self: None}),
        (FinishesEvaluation, {"on_evaluation_batches_end": lambda self: None}),
        (KeepsParametersEqual, {"keeps_parameters_equal": False}),
    ],
)
def test_the_member_alone_satisfies_a_protocol(protocol, member):
    assert isinstance(type("Own", (DDPStrategy,), member)(), protocol)
    assert not isinstance(DDPStrategy(), protocol)


def test_a_strategy_that_names_a_protocol_and_lacks_its_method_cannot_be_built():
    class Forgetful(DDPStrategy, FinishesGradients):
        pass

    with pytest.raises(TypeError, match="finish_gradients"):
        Forgetful()


@pytest.mark.parametrize(("says", "compared"), [(True, ["weight"]), (False, []), (None, [])])
def test_a_strategy_without_a_ddp_wrapper_can_have_its_weights_compared(says, compared):
    module, strategy = pl.LightningModule(), SingleDeviceStrategy()
    module.weight, strategy.keeps_parameters_equal = torch.nn.Parameter(torch.ones(2)), says
    assert list(kept_equal(SimpleNamespace(strategy=strategy, lightning_module=module, optimizers=[]))) == compared
