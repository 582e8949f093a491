"""Native kernels for the layers that have no choice of kernel: pools, norms and upsampling."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from torchmedic.kernels.native import library, max_pool, mean_pool
from torchmedic.kernels.native.chain import Chain
from torchmedic.kernels.native.layer_norm import LayerNorm
from torchmedic.kernels.native.tensors import is_channels_last_image, is_readable
from torchmedic.kernels.native.transposed import transposed_conv
from torchmedic.runtime.guards import Guards
from torchmedic.runtime.plan import Plan

_POOL_SETTINGS = ("kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices")
_TRANSPOSED_SETTINGS = ("stride", "padding", "output_padding", "dilation", "groups", "padding_mode")


def override_modules(plan: Plan) -> None:
    for module, name in plan.names.items():
        kind = type(module)
        if kind in _FUNCTIONS and "forward" not in vars(module) and not plan.left_alone(name):
            plan.override(module, _FUNCTIONS[kind](module))


def has_kernel(module: nn.Module) -> bool:
    return type(module) in _FUNCTIONS


def _settings(module: nn.Module, names: tuple[str, ...], guards: Guards) -> list[Any]:
    guards.attribute(guards.type_of(module), "forward")
    values = [guards.item(vars(module), name) for name in names]
    for value in values:
        if isinstance(value, list):
            guards.contents(value)
    return values


def _parameter(module: nn.Module, name: str, guards: Guards) -> Any:
    """Its values, or None if the layer has none. Anything else is no tensor for a kernel."""
    parameter = guards.item(module._parameters, name)
    if type(parameter) is not nn.Parameter:
        return parameter
    guards.values_of(parameter)
    return parameter.detach()


def _is_vector(tensor: Any, length: int) -> bool:
    return is_readable(tensor) and tensor.shape == (length,) and length > 0


def guarded_windows(pool: nn.MaxPool2d, guards: Guards) -> max_pool.Windows | None:
    _settings(pool, _POOL_SETTINGS, guards)
    return max_pool.windows_of(pool)


def guarded_is_global(pool: nn.AdaptiveAvgPool2d, guards: Guards) -> bool:
    return mean_pool.is_global(*_settings(pool, ("output_size",), guards))


def pack_transposed(conv: nn.ConvTranspose2d, guards: Guards) -> Chain | None:
    settings = _settings(conv, _TRANSPOSED_SETTINGS, guards)
    weight, bias = (_parameter(conv, name, guards) for name in ("weight", "bias"))
    if not is_readable(weight) or weight.dim() != 4 or weight.numel() == 0:
        return None
    if settings != [weight.shape[2:], (0, 0), (0, 0), (1, 1), 1, "zeros"]:
        return None
    bias = weight.new_zeros(weight.shape[1]) if bias is None else bias
    return transposed_conv(weight, bias) if _is_vector(bias, weight.shape[1]) else None


def _pack_layer_norm(norm: nn.LayerNorm, guards: Guards) -> LayerNorm | None:
    shape, epsilon = _settings(norm, ("normalized_shape", "eps"), guards)
    gain, bias = (_parameter(norm, name, guards) for name in ("weight", "bias"))
    if type(epsilon) is not float or type(shape) is not tuple or len(shape) != 1:
        return None
    if not _is_vector(gain, shape[0]):
        return None
    bias = gain.new_zeros(shape) if bias is None else bias
    return LayerNorm(gain, bias, epsilon) if _is_vector(bias, shape[0]) else None


class _Packed:
    """A kernel with a copy of a layer's weights. It is made on first use, and after a change."""

    def __init__(self, pack: Callable[[Any, Guards], Any], module: nn.Module) -> None:
        self.pack, self.module = pack, module
        self.packed: tuple[Guards, Chain | LayerNorm | None] | None = None

    def __call__(self, x: Tensor) -> Tensor | None:
        if self.packed is None or not self.packed[0].hold():
            guards = Guards()
            # A pickled model may have come to a machine that lacks the library.
            self.packed = guards, self.pack(self.module, guards) if library.is_available() else None
        kernel = self.packed[1]
        return None if kernel is None else kernel.run(x)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"packed": None}


class _PackedTransposed(_Packed):
    def __call__(self, x: Tensor) -> Tensor | None:
        """torch's result has the input's layout, and the kernel's is channels-last."""
        return super().__call__(x) if is_channels_last_image(x) else None


# By the type of a layer, what makes the function that is tried before its forward.
_FUNCTIONS: dict[type, Callable[[Any], Callable[[Tensor], Tensor | None]]] = {
    nn.MaxPool2d: lambda pool: functools.partial(max_pool.max_pool, pool),
    nn.AdaptiveAvgPool2d: lambda pool: functools.partial(mean_pool.mean_pool, pool),
    nn.ConvTranspose2d: functools.partial(_PackedTransposed, pack_transposed),
    nn.LayerNorm: functools.partial(_Packed, _pack_layer_norm),
}
