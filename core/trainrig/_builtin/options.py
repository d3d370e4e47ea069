"""The options of the core's components."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from trainrig import Options as Options

Fraction = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
_MODE = "Default: the metric's higher_is_better, or else what its name says. If neither tells, it is required"
_SPAN = "Default: from begin to end"


class NoOptions(Options):
    pass


class Random(Options):
    replacement: bool = Field(False, description="Draw with replacement")
    num_samples: PositiveInt | None = Field(None, description="Samples in an epoch. Default: all")


class _Optimizer(Options):
    lr: NonNegativeFloat = Field(1e-3, description="Learning rate")
    weight_decay: NonNegativeFloat = Field(0.0, description="Weight decay")
    maximize: bool = Field(False, description="Maximise the loss")
    foreach: bool | None = Field(None, description="Use torch's multi-tensor implementation")
    fused: bool | None = Field(None, description="Use the fused kernel. Default for Adam and AdamW: where it works")


class Sgd(_Optimizer):
    momentum: NonNegativeFloat = Field(0.0, description="Momentum")
    dampening: float = Field(0.0, description="Dampening of the momentum")
    nesterov: bool = Field(False, description="Nesterov momentum")


class Adam(_Optimizer):
    betas: tuple[Beta, Beta] = Field((0.9, 0.999), description="Decay of the two running averages")
    eps: NonNegativeFloat = Field(1e-8, description="Added to the denominator")
    amsgrad: bool = Field(False, description="The AMSGrad variant")


class AdamW(Adam):
    weight_decay: NonNegativeFloat = Field(0.01, description="Decoupled weight decay")


class Step(Options):
    step_size: PositiveInt = Field(description="Intervals between two decays")
    gamma: NonNegativeFloat = Field(0.1, description="The factor")


class MultiStep(Options):
    milestones: list[NonNegativeInt] = Field(description="Intervals after begin at which the rate decays")
    gamma: NonNegativeFloat = Field(0.1, description="The factor")


class Exponential(Options):
    gamma: PositiveFloat = Field(description="The factor")


class Cosine(Options):
    T_max: PositiveInt | None = Field(None, description=f"Intervals to the minimum. {_SPAN}")
    eta_min: NonNegativeFloat = Field(0.0, description="The lowest rate")


class Restarts(Options):
    T_0: PositiveInt = Field(description="Intervals to the first restart")
    T_mult: PositiveInt = Field(1, description="How much longer each cycle is than the one before")
    eta_min: NonNegativeFloat = Field(0.0, description="The lowest rate")


class _Momentum(Options):
    cycle_momentum: bool | None = Field(None, description="Move momentum against the rate. Default: if there is one")


class Cyclic(_Momentum):
    base_lr: NonNegativeFloat | None = Field(None, description="The low rate. Default: a tenth of max_lr")
    max_lr: PositiveFloat | None = Field(None, description="The high rate. Default: the optimizer's")
    step_size_up: PositiveInt = Field(2000, description="Intervals of the rise")
    step_size_down: PositiveInt | None = Field(None, description="Intervals of the fall. Default: as the rise")
    mode: Literal["triangular", "triangular2", "exp_range"] = Field("triangular", description="How peaks shrink")
    gamma: PositiveFloat = Field(1.0, description="For exp_range")
    base_momentum: Fraction = Field(0.8, description="The low momentum")
    max_momentum: Fraction = Field(0.9, description="The high momentum")


class OneCycle(_Momentum):
    max_lr: PositiveFloat | None = Field(None, description="The peak. Default: the optimizer's rate")
    total_steps: PositiveInt | None = Field(None, description=f"The cycle's length. {_SPAN}")
    pct_start: Fraction = Field(0.3, description="The share of the cycle that rises")
    anneal_strategy: Literal["cos", "linear"] = Field("cos", description="The shape of each phase")
    div_factor: PositiveFloat = Field(25.0, description="The first rate is max_lr over this")
    final_div_factor: PositiveFloat = Field(1e4, description="The last rate is the first over this")
    three_phase: bool = Field(False, description="Fall back to the first rate, and then further")
    base_momentum: Fraction = Field(0.85, description="The low momentum")
    max_momentum: Fraction = Field(0.95, description="The high momentum")


class Function(Options):
    lr_lambda: Any = Field(description="A function of the interval's number, as {ref: file.py:function}")


class Polynomial(Options):
    total_iters: PositiveInt | None = Field(None, description=f"Intervals to reach 0. {_SPAN}")
    power: PositiveFloat = Field(1.0, description="1 is a straight line")


class Constant(Options):
    factor: float = Field(1.0, gt=0, le=1, description="Multiplies the base rate")
    total_iters: PositiveInt | None = Field(None, description=f"Intervals until the base rate returns. {_SPAN}")


class Warmup(Options):
    steps: PositiveInt | None = Field(None, description=f"Intervals of the rise. {_SPAN}")
    start_factor: Fraction | None = Field(None, description="The first rate over the base. Default: 1 / steps")


class Plateau(Options):
    mode: Literal["min", "max"] | None = Field(None, description=_MODE)
    factor: float = Field(0.1, gt=0, lt=1, description="Multiplies the rate")
    patience: NonNegativeInt = Field(10, description="Validations without improvement that are let pass")
    threshold: NonNegativeFloat = Field(1e-4, description="The least change that counts as improvement")
    threshold_mode: Literal["rel", "abs"] = Field("rel", description="Whether the threshold is relative")
    cooldown: NonNegativeInt = Field(0, description="Validations to wait after a reduction")
    min_lr: NonNegativeFloat = Field(0.0, description="The lowest rate")
    eps: NonNegativeFloat = Field(1e-8, description="Smaller reductions are left out")


class Stopping(Options):
    monitor: str = Field("val/loss", description="The metric to watch")
    mode: Literal["min", "max"] | None = Field(None, description=_MODE)
    patience: NonNegativeInt = Field(3, description="Validations in a row without improvement that end the stage")
    min_delta: NonNegativeFloat = Field(0.0, description="The least change that counts as improvement")
    warmup_epochs: NonNegativeInt = Field(0, description="Epochs of the stage whose results are not counted")
    warmup_steps: NonNegativeInt = Field(0, description="Likewise, in steps")
    stopping_threshold: float | None = Field(None, description="Stop as soon as the metric is this good")
    divergence_threshold: float | None = Field(None, description="Stop as soon as the metric is this bad")


class Ema(Options):
    decay: float = Field(0.999, gt=0, lt=1, description="The share of the average that each step keeps")
    warmup: bool = Field(False, description="Keep the decay under (1 + n) / (10 + n) at the nth update")


class Adaptive(Options):
    min_steps: PositiveInt = Field(100, description="The fewest steps wanted between two validations")
    max_interval: PositiveInt = Field(5, description="The most epochs between two validations")


class Confusion(Options):
    class_names: list[str] | None = Field(None, description="Default: the classes' numbers")
    normalize: bool = Field(False, description="Show shares of each true class, not counts")
