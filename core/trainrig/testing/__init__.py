"""Contract checks and a fixture for plugin authors. Needs pytest."""

from trainrig.testing._checks import check_light, check_logger, check_options, check_resume, check_sampler
from trainrig.testing._tiny import tiny_run

__all__ = ["check_light", "check_logger", "check_options", "check_resume", "check_sampler", "tiny_run"]
