"""Runs the last layer's MLP only at the positions whose states are read. No later layer attends to the others."""

from typing import Any

from torch import Tensor, nn


class LastLayer:
    """Hooks on a stock layer. The positions arrive with the pass's attention, so a recomputed layer gets its own."""

    def __init__(self, layer: nn.Module) -> None:
        self.mlp = layer.get_submodule("mlp")
        self._wanted: Tensor | None = None
        self._length = 0
        self._hooks = [
            layer.get_submodule("self_attn").register_forward_pre_hook(self._listen, with_kwargs=True),
            self.mlp.register_forward_pre_hook(self._narrow),
            self.mlp.register_forward_hook(self._widen),
        ]

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _listen(self, attention: nn.Module, arguments: object, keywords: dict[str, Any]) -> None:
        self._wanted = getattr(keywords.get("sapwood_attention"), "wanted", None)

    def _narrow(self, mlp: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor] | None:
        if self._wanted is None:
            return None
        (states,) = arguments
        self._length = states.shape[1]
        return (states.index_select(1, self._wanted),)

    def _widen(self, mlp: nn.Module, arguments: object, output: Tensor | tuple[Tensor, ...]) -> object:
        if self._wanted is None:
            return None
        if isinstance(output, tuple):  # a mixture of experts adds its router's scores
            return self._widen(mlp, arguments, output[0]), *output[1:]
        return output.new_zeros(1, self._length, output.shape[2]).index_copy_(1, self._wanted, output)
