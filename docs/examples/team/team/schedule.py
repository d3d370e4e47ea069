from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from trainrig import ConfigError


class Trapezoid(LRScheduler):
    def __init__(self, optimizer: Optimizer, total_steps: int | None, warmup: float, decay: float) -> None:
        if total_steps is None:
            raise ConfigError("it needs the run's length. Set max_steps.")
        self.total_steps = total_steps
        self.rising_steps, self.falling_steps = max(warmup * total_steps, 1), max(decay * total_steps, 1)
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        done, left = self.last_epoch + 1, max(self.total_steps - self.last_epoch, 0)
        return [rate * min(done / self.rising_steps, 1, left / self.falling_steps) for rate in self.base_lrs]
