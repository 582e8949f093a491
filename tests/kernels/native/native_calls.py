"""Calls one C kernel, or one operator of the executor, in whichever build is loaded."""

import ctypes
import struct
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from native_builds import WEIGHT_FLOATS, Runner, output_length

from torchmedic.kernels.eager import TorchKernel
from torchmedic.kernels.native import executor, library
from torchmedic.kernels.operation import NO_ACTIVATION, Activation, Operation

DTYPES = {number: dtype for dtype, number in executor.TYPES.items()}


@dataclass(frozen=True, eq=False)
class Activated(Operation):
    activation: Activation = NO_ACTIVATION


def add_and_activate(x, residual, activation):
    x = x if residual is None else x + residual
    if activation.name == "gelu":
        return F.gelu(x, approximate=activation.algorithm)
    return x if activation.name == "none" else getattr(F, activation.name)(x, *activation.scalars)


def exactly(operation, x, residual=None):
    bias = None if operation.bias is None else operation.bias.double()
    product = TorchKernel(Operation(operation.weight.double(), bias, operation.geometry))
    activation = getattr(operation, "activation", NO_ACTIVATION)
    return add_and_activate(product.run(x.double()), residual, activation)


def run_layers(layers, x, residual=None, in_place=False):
    """Of NCHW images. With `in_place`, the result is written over a copy of the residual."""
    batch, _, height, width = x.shape
    planar = layers[0].kernel == library.CKernel.STEM and x.is_contiguous()
    x = x if planar else x.permute(0, 2, 3, 1).contiguous()
    rows, columns = height, width
    for layer in layers:
        rows, columns = output_length(layer, layer.y, rows), output_length(layer, layer.x, columns)
    output = torch.empty(batch, rows, columns, layers[-1].out_channels)
    if residual is not None:
        residual = residual.permute(0, 2, 3, 1).contiguous()
        residual = output.copy_(residual) if in_place else residual
    array = (library.CLayer * len(layers))(*layers)
    pointers = [0 if each is None else each.data_ptr() for each in (x, residual, output)]
    words = ctypes.addressof(array), len(layers), *pointers, batch, height, width, planar
    assert library.load().run(struct.pack("9q", *words)) == executor.OK
    return output.permute(0, 3, 1, 2)


def make(kind, operation):
    """The kernel, with a `run` that has the C code compute the whole operation."""
    kernel = kind(operation)
    WEIGHT_FLOATS[kernel.packed.data_ptr()] = kernel.packed.numel()

    def as_image(rows):
        return None if rows is None else rows.reshape(1, 1, -1, rows.shape[-1]).movedim(-1, 1)

    def run(x, residual=None, in_place=False):
        layers = [kernel.describe(getattr(operation, "activation", NO_ACTIVATION))]
        if operation.geometry:
            return run_layers(layers, x, residual, in_place)
        output = run_layers(layers, as_image(x), as_image(residual), in_place)
        return output.movedim(1, -1).reshape(*x.shape[:-1], -1)

    kernel.run = run
    return kernel


def _as_value(operand):
    """Its `struct value`, and how many bytes that points to."""
    if isinstance(operand, torch.Tensor):
        sizes, strides = tuple(operand.shape), operand.stride()
        kind = executor.TYPES[operand.dtype]
        value = executor.Value(operand.data_ptr(), kind, len(sizes), 0, sizes, strides)
        last = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        return value, (last + 1) * operand.itemsize
    if isinstance(operand, ctypes.Structure):
        return executor.constant_table([ctypes.addressof(operand)])[0], -ctypes.sizeof(operand)
    return executor.constant_table([executor.TYPES.get(operand, operand)])[0], 0


def operate(name, *operands):
    """The operator's result, or None if it declines."""
    operands = [library.c_activation(o) if isinstance(o, Activation) else o for o in operands]
    values, loaded = list(map(_as_value, operands)), library.load()
    workspace = executor.take_workspace(1, 0)
    if isinstance(loaded, Runner):
        status, out, _memory = loaded.operate(name, values)
    else:
        out, workspace.frame.spare_slot, workspace.frame.slot = executor.Value(), -1, 0
        pointers = (ctypes.c_int64 * len(values))(*(ctypes.addressof(each) for each, _ in values))
        signature = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 3, ctypes.c_int64)
        function = signature(executor.operator_address(name))
        status = function(workspace.address, ctypes.addressof(out), pointers, len(values))
    result = None
    if status == executor.OK:
        view = out.sizes[: out.rank], out.strides[: out.rank]
        result = executor.tensor_at(out.data, DTYPES[out.type], *view).clone()
    if not isinstance(loaded, Runner):
        loaded.end_call(workspace.address)
    executor.spare_workspaces.append(workspace)
    return result
