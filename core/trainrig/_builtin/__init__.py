"""The core's own components, registered through the same hooks as any plugin's. This module is light."""

from trainrig import Command, Component, hookimpl
from trainrig._builtin import options as o

API_VERSION = 1

_HERE = "trainrig._builtin"
_TORCH = "torch.optim.lr_scheduler"
_Row = tuple[str, str, type[o.Options], str]


@hookimpl
def trainrig_strategies() -> list[Component]:
    target = "lightning.pytorch.strategies:SingleDeviceStrategy"
    return [Component("single_device", target, o.NoOptions, "One process on cpu, cuda or mps", default=True)]


@hookimpl
def trainrig_loggers() -> list[Component]:
    return [Component("csv", f"{_HERE}.csv_logger:CsvLogger", o.NoOptions, "metrics.csv in the run folder")]


@hookimpl
def trainrig_samplers() -> list[Component]:
    return [
        Component("random", f"{_HERE}.samplers:random", o.Random, "A new order in every epoch"),
        Component("sequential", "torch.utils.data:SequentialSampler", o.NoOptions, "The data set's own order"),
    ]


@hookimpl
def trainrig_optimizers() -> list[Component]:
    by_signature = {
        "adadelta": "Adadelta",
        "adafactor": "Adafactor",
        "adagrad": "Adagrad",
        "adamax": "Adamax",
        "asgd": "ASGD",
        "lbfgs": "LBFGS",
        "nadam": "NAdam",
        "radam": "RAdam",
        "rmsprop": "RMSprop",
        "rprop": "Rprop",
        "sparse_adam": "SparseAdam",
    }
    return [
        Component("adamw", "torch.optim:AdamW", o.AdamW, "torch's AdamW", default=True),
        Component("adam", "torch.optim:Adam", o.Adam, "torch's Adam"),
        Component("sgd", "torch.optim:SGD", o.Sgd, "torch's SGD"),
        *(Component(name, f"torch.optim:{kind}", summary=f"torch's {kind}") for name, kind in by_signature.items()),
    ]


@hookimpl
def trainrig_schedulers() -> list[Component]:
    own = f"{_HERE}.schedulers"
    by_epoch: list[_Row] = [
        ("step", f"{_TORCH}:StepLR", o.Step, "Multiplies by gamma every step_size intervals"),
        ("multi_step", f"{_TORCH}:MultiStepLR", o.MultiStep, "Multiplies by gamma at each milestone"),
        ("exponential", f"{_TORCH}:ExponentialLR", o.Exponential, "Multiplies by gamma at every interval"),
        (
            "cosine_warm_restarts",
            f"{_TORCH}:CosineAnnealingWarmRestarts",
            o.Restarts,
            "Cosine decays, repeated",
        ),
        ("lambda", f"{own}:by_function", o.Function, "The base rate times f(interval)"),
        (
            "multiplicative",
            f"{own}:multiplicative",
            o.Function,
            "Multiplies by f(interval) at every interval",
        ),
        ("constant", f"{own}:constant", o.Constant, "The base rate times a factor, for a while"),
        (
            "reduce_on_plateau",
            f"{own}:on_plateau",
            o.Plateau,
            "Lowers the rate when a metric stops improving",
        ),
    ]
    by_step: list[_Row] = [
        ("cosine_annealing", f"{own}:cosine_annealing", o.Cosine, "Half a cosine, down to eta_min"),
        ("cyclic", f"{own}:cyclic", o.Cyclic, "Up and down between two rates"),
        ("one_cycle", f"{own}:one_cycle", o.OneCycle, "Up to max_lr, then down to nearly nothing"),
        ("polynomial", f"{own}:polynomial", o.Polynomial, "A polynomial decay to 0"),
        ("linear_warmup", f"{own}:linear_warmup", o.Warmup, "A straight rise to the base rate"),
    ]
    return [
        *(Component(*each) for each in by_epoch),
        *(Component(*each, interval="step") for each in by_step),
    ]


@hookimpl
def trainrig_callbacks() -> list[Component]:
    def callback(name: str, kind: str, options: type[o.Options], summary: str, order: int) -> Component:
        return Component(name, f"{_HERE}.{name}:{kind}", options, summary, order=order)

    return [
        callback("timer", "Timer", o.NoOptions, "Logs data time, step time and samples a second", -30),
        callback("adaptive_validation", "AdaptiveValidation", o.Adaptive, "Validates less in short epochs", -20),
        callback("ema", "Ema", o.Ema, "Validates and saves a moving average of the weights", -10),
        callback("confusion_matrix", "ConfusionMatrix", o.Confusion, "Logs an image after each validation", 10),
        callback("device_memory", "DeviceMemory", o.NoOptions, "Logs the memory in use, and its peak", 20),
        callback("grad_norm", "GradNorm", o.NoOptions, "Logs the gradient's norm, before clipping", 20),
        callback("early_stopping", "EarlyStopping", o.Stopping, "Ends the stage when a metric stalls", 30),
    ]


@hookimpl
def trainrig_commands() -> list[Command]:
    return [
        Command("runs", f"{_HERE}.comparing.command:runs", "List and compare the runs in a folder."),
        Command("status", f"{_HERE}.status.command:status", "Show how far a run has come, and where its time went."),
        Command("control", f"{_HERE}.control:control", "Have a live run save, validate, stop or profile."),
        Command("clean", f"{_HERE}.cleaning.command:clean", "Show which files of the runs can go, or delete them."),
    ]
