"""Contract checks and a fixture for plugin authors. Needs pytest."""

from trainrig.testing._checks import (
    check_command,
    check_hook,
    check_light,
    check_listener,
    check_logger,
    check_options,
    check_policy,
    check_preset,
    check_resume,
    check_sampler,
    check_section,
    check_strategy,
)
from trainrig.testing._tiny import tiny_run

__all__ = [
    "check_command",
    "check_hook",
    "check_light",
    "check_listener",
    "check_logger",
    "check_options",
    "check_policy",
    "check_preset",
    "check_resume",
    "check_sampler",
    "check_section",
    "check_strategy",
    "tiny_run",
]
