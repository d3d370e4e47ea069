"""`engine config`."""

import json
import re
from collections.abc import Sequence

from trainrig._base.errors import listed
from trainrig._base.stdout import output_to_stderr
from trainrig._base.terminal import say
from trainrig._config.plan.json_schema import json_schema
from trainrig._config.plan.planner import plan_of
from trainrig._config.record import as_yaml
from trainrig._config.runs.as_trained import as_trained, plan_to_train
from trainrig._config.runs.start_files import refuse_missing_starts
from trainrig._config.sources import read_layers
from trainrig._registry.registry import Registry

_NAME_KEY = re.compile(r"\.(name|class_path|_target_)$")


def show_schema(sources: Sequence[str]) -> None:
    """With a config, the schema also covers that config's own plugins."""
    with output_to_stderr():  # Plugins' validators run now.
        registry = plan_of(read_layers(sources)).registry if sources else Registry()
    print(json.dumps(json_schema(registry), indent=2))


def show_config(sources: Sequence[str]) -> None:
    with output_to_stderr():
        plan = as_trained(plan_to_train(read_layers(sources)), None)
    refuse_missing_starts(plan.stages)
    print(as_yaml(plan.document()), end="")
    unchecked = [_NAME_KEY.sub("", slot.origin.key) for slot in plan.slots() if slot.options is None]
    unchecked += ["trainer"] if any(stage.keys.trainer for stage in plan.stages) else []
    if not unchecked:
        say("The config is valid so far. 'engine train --check' checks the targets and the hardware.", stderr=True)
        return
    say(
        f"The config is valid so far. Not checked, because that needs imports: the hardware, and the targets and "
        f"arguments of {listed(dict.fromkeys(unchecked), 20)}. 'engine train --check' checks those.",
        stderr=True,
    )
