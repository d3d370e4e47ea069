"""The formats that hold the computation too: torch.export's, and ONNX."""

import logging
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainrig import ConfigError, RunFailed
from trainrig_export._example import Example, largest_difference, plain_output, tensors_in


def write(model: nn.Module, example: Example, path: Path) -> tuple[list[torch.Tensor], str]:
    """Returns the file's outputs for the example, and the shapes that it takes."""
    part = model.get_submodule(example.part)
    if set(model.parameters()) - set(part.parameters()):
        raise ConfigError(
            f"{type(model).__name__} has no forward for a batch, so there is no graph to export. Define one, and set "
            "example_input_array if it takes other inputs. Or export .safetensors."
        )
    traced = example if example.samples > 1 else example.with_one_more()  # A size of 1 would be taken as fixed.
    try:
        # torch's attention kernels lay their results out differently, and the passes of its ONNX exporter do not all
        # choose the same one. A `view` that one pass has recorded would then fail in the next.
        with sdpa_kernel(SDPBackend.MATH) if path.suffix == ".onnx" else nullcontext():
            program = _traced(part, traced.changed(torch.Tensor.clone))
            loaded = _as_onnx(program, path) if path.suffix == ".onnx" else _as_pt2(program, path)
    except OSError:
        raise
    except Exception as error:  # torch's exporters share no base class.
        reason = str(error.__cause__ or error).strip().partition("\n\n")[0]
        raise RunFailed(f"torch cannot export this model as {path.suffix}: {reason}\nExport .safetensors.") from error
    shapes = _input_shapes(program)
    if all(shape[:1] != [str(traced.samples)] for shape in shapes.values()):
        other = traced.with_one_more()
        hint = "Its forward depends on the batch size, or draws random numbers. Export .safetensors instead."
        largest_difference(other.given_to(loaded), other.given_to(part), hint)
    takes = ", ".join(f"{name} [{', '.join(shape)}]" for name, shape in shapes.items())
    return example.given_to(loaded), f" It takes {takes}."


def _traced(module: nn.Module, example: Example) -> torch.export.ExportedProgram:
    """The batch size is left open wherever the model allows, and so is the length of a row of tokens."""
    shapes: Any = torch.export.ShapesCollection()
    for tensor in example.tensors:
        open_axes = 1 if tensor.is_floating_point() else 2
        shapes[tensor] = dict.fromkeys(range(min(open_axes, tensor.dim())), torch.export.Dim.AUTO)
    with module.register_forward_hook(lambda _, __, output: plain_output(output)):
        return torch.export.export(module, example.args, example.kwargs, dynamic_shapes=shapes)


def _input_shapes(program: torch.export.ExportedProgram) -> dict[str, list[str]]:
    inputs = [each for each in program.graph.nodes if each.name in program.graph_signature.user_inputs]
    values = {each.name: each.meta["val"] for each in inputs if isinstance(each.meta.get("val"), torch.Tensor)}
    return {name: [str(n) if str(n).isdigit() else "any" for n in value.shape] for name, value in values.items()}


def _as_pt2(program: torch.export.ExportedProgram, path: Path) -> Callable[..., Any]:
    program.example_inputs = None  # They are the user's data.
    torch.export.save(program, path)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        return torch.export.load(path).module()


def _as_onnx(program: torch.export.ExportedProgram, path: Path) -> Callable[..., Any]:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It lists the operators of packages that are absent.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # About torch's own use of itself.
        converted = torch.onnx.export(program, dynamo=True, verbose=False)
    assert converted is not None
    converted.save(path)
    runtime = import_module("onnxruntime")
    runtime.disable_telemetry_events()
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(*args: Any, **kwargs: Any) -> list[torch.Tensor]:
        given = zip(_input_shapes(program), tensors_in([args, kwargs]), strict=True)
        used = {each.name for each in session.get_inputs()}
        outputs = session.run(None, {name: each.numpy() for name, each in given if name in used})
        return [torch.from_numpy(each) for each in outputs]

    return run
