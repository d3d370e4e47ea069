"""`engine control`: asks a live run for something, and shows what it has done."""

import json
from enum import StrEnum
from typing import Annotated, Any

import typer

from trainrig import Run, RunFailed, address_of, listed, say, show_profile


class Action(StrEnum):
    save = "save"
    validate = "validate"
    stop = "stop"
    profile = "profile"


def control(
    run: Annotated[str, typer.Argument(metavar="RUN", help="Such as runs/NAME/v0, or runs/NAME for the newest.")],
    action: Annotated[Action, typer.Argument(metavar="save|validate|stop|profile")],
    steps: Annotated[int | None, typer.Option(help="How many steps to profile. Default: 20.")] = None,
    timeout: Annotated[float | None, typer.Option(metavar="SECONDS", help="Default: as long as the run lives.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the answer as JSON.")] = False,
) -> None:
    """Have a live run save, validate, stop or profile, and wait for its answer."""
    opened = Run.open(run)
    if not as_json and opened.is_live:
        say(f"Asking {address_of(opened.folder)} to {action}. It acts between two steps.", stderr=True)
    try:
        answer = opened.request(action.value, steps=steps, timeout=timeout)
    except RunFailed as error:  # The request has failed, and the run may be well.
        say(error, stderr=True)
        raise typer.Exit(1) from None
    if as_json:
        print(json.dumps(answer, default=str))
    else:
        _show(answer)


def _show(answer: dict[str, Any]) -> None:
    step = answer["step"]
    if answer["action"] == "save":
        say(f"Saved step {step} as {answer['file']}")
    elif answer["action"] == "stop":
        saved = f"Step {answer['saved_step']} is saved in {answer['file']}." if answer["file"] else "Nothing is saved."
        say(f"Stopped at step {step}. {saved} To continue, run its command with --resume.")
    elif answer["action"] == "profile":
        show_profile(f"steps {step - answer['steps'] + 1} to {step}", answer["steps"], answer["seconds"])
    else:
        say(f"Validated at step {step}:")
        width = max(map(len, answer["metrics"]), default=0)
        for name, value in answer["metrics"].items():
            say(f"  {name:<{width}}  {value:.6g}")
        if left_out := answer["callbacks_left_out"]:
            say(f"These callbacks took no part, so whatever they log or change is missing: {listed(left_out)}")
