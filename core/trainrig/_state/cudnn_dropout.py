"""cuDNN keeps the state of a recurrent layer's dropout in a tensor of its own, outside the device's generator.

Setting that generator, even to the state that it has, makes the next such layer draw a seed and start that tensor anew.
"""

import torch

from trainrig._registry.contracts import Device


def has_cudnn_dropout(model: torch.nn.Module, device: Device) -> bool:
    layers = (each for each in model.modules() if isinstance(each, torch.nn.RNNBase))
    return device.name == "cuda" and any(each.dropout and each.num_layers > 1 for each in layers)


def reseed_cudnn_dropout(device: Device, index: int) -> None:
    """From here on, the dropout follows from the device's generator alone."""
    if (state := device.rng_state(index)) is not None:
        device.set_rng_state(state, index)


def cudnn_dropout_state(index: int) -> torch.Tensor | None:
    """None if it has yet to be seeded from the generator."""
    generator = torch.cuda.default_generators[index]
    offset, live = generator.get_offset(), _live_state(index)
    if generator.get_offset() != offset:
        generator.set_offset(offset)
        return None
    return None if live is None else live.cpu()


def set_cudnn_dropout_state(state: torch.Tensor, index: int) -> None:
    """Call it right after the generator has been set, which it leaves as it is."""
    generator = torch.cuda.default_generators[index]
    offset, live = generator.get_offset(), _live_state(index)
    if live is not None and live.shape == state.shape:  # Its size depends on the model of GPU.
        # A seed has been drawn. Going back asks for another, so go back by two draws and let it take that one.
        generator.set_offset(2 * offset - generator.get_offset())
        live = _live_state(index)
        assert live is not None
        live.copy_(state)
    else:
        generator.set_offset(offset)


def _live_state(index: int) -> torch.Tensor | None:
    """A network of one layer is handed that tensor, and has nothing to drop. None if cuDNN is turned off."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cuda", enabled=False):
        layer = torch.nn.RNN(1, 1, device="meta", dtype=torch.float32).to_empty(device=f"cuda:{index}")
        layer.dropout = 0.5
        output = layer(torch.zeros(1, 1, 1, device=f"cuda:{index}", dtype=torch.float32))[0]
    state: torch.Tensor | None = getattr(output.grad_fn, "_saved_dropout_state", None)
    return state
