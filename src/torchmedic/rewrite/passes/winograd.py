"""3x3 convs by Winograd's algorithm, F(m x m, 3 x 3), from plain torch and oneDNN operators.

An output tile of m x m takes (m + 2)^2 multiplications in place of 9 m^2: a quarter for m = 4.
The weights grow by (m + 2)^2 / 9, so the gain depends on the layer, and is measured for each.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmedic.core.errors import Unavailable
from torchmedic.core.records import Value
from torchmedic.core.units import MIB
from torchmedic.rewrite import private
from torchmedic.rewrite.activations import Activation
from torchmedic.rewrite.layers import Conv, lower
from torchmedic.rewrite.plan import Plan

TILE_SIZES = {"winograd2": 2, "winograd4": 4}
# Interpolation points, beside infinity. These keep float32 errors near 3e-6 of the output's scale.
_POINTS = (1.0, 0.0, -1.0, 0.5, -2.0)
# Below this the transforms cost more than the multiplications that they save.
_LEAST_CHANNELS = 32
# Tiles are transformed in bands of about this size, which bounds the extra memory.
_BAND_BYTES = 3 * MIB
# A band of fewer tiles would spend its time on reading the weights.
_LEAST_TILES = 96
# With so few tiles for so large a weight, reading it takes longer than a few spare tiles do.
_FEW_TILES, _HEAVY_BYTES = 16, 16 * MIB


@functools.cache
def _transforms(m: int) -> tuple[Tensor, Tensor, Tensor]:
    """The Toom-Cook matrices for a flattened input tile, weight (in float64) and output tile."""

    def evaluate(terms: int) -> Tensor:
        rows = [[point**power for power in range(terms)] for point in _POINTS[: m + 1]]
        return torch.tensor([*rows, [0] * (terms - 1) + [1]], dtype=torch.float64)

    def both_ways(matrix: Tensor) -> Tensor:
        return torch.kron(matrix.contiguous(), matrix.contiguous())

    with torch.inference_mode(False):
        # Rows are scaled to whole numbers, which float32 holds exactly; the weights undo it.
        inputs = torch.linalg.inv(evaluate(m + 2)).T
        scale = inputs.abs().where(inputs.abs() > 1e-9, torch.inf).amin(1, keepdim=True) / 2
        whole = both_ways((inputs / scale).round()).float()
        return whole, both_ways(evaluate(3) * scale), both_ways(evaluate(m).T).float()


class WinogradConv(Conv):
    """`stored` holds the transformed weights, as a 1x1 conv with a group for each tile position."""

    m: int
    group_bias: Tensor | None
    counts: Sequence[int] = ()

    def transform(self, m: int) -> None:
        weight, self.m = self.unpacked, m
        grown = _transforms(m)[1].float() @ weight.reshape(-1, 9).T
        self.stored = grown.view(-1, self.in_channels, 1, 1)
        # The first position is the point (1, 1), which every output sums with a factor of 1.
        missing = len(self.stored) - self.out_channels
        self.group_bias = None if self.bias is None else F.pad(self.bias, (0, missing))
        self.prepack()

    @property
    def weight(self) -> Tensor:
        grown = self.unpacked.view((self.m + 2) ** 2, -1).double()
        weight: Tensor = (torch.linalg.pinv(_transforms(self.m)[1]) @ grown).T.float()
        return weight.reshape(self.out_channels, self.in_channels, 3, 3)

    @property
    def _grouped(self) -> private.Geometry:
        return [0, 0], [1, 1], [1, 1], (self.m + 2) ** 2

    def _bands(self, shape: Sequence[int]) -> tuple[int, int, int, int]:
        """The output's height and width, the tiles across, and the rows of tiles in a band."""
        height, width = (n + 2 * p - 2 for n, p in zip(shape[2:], self.geometry[0], strict=True))
        down, across = -(-height // self.m), -(-width // self.m)
        tile_bytes = (self.m + 2) ** 2 * max(self.in_channels, self.out_channels) * 4
        tiles = max(_LEAST_TILES, _BAND_BYTES // tile_bytes)
        bands = max(1, round(shape[0] * down * across / tiles))
        return height, width, across, max(1, -(-down // bands))

    def pack(self, weight: Tensor, shape: Sequence[int]) -> Tensor:
        sizes = self.kernel_input_shape(shape)
        _, _, across, band = self._bands(sizes)
        grouped = [1, (self.m + 2) ** 2 * self.in_channels, 1, sizes[0] * band * across]
        return self.pack_conv(weight, self._grouped, grouped)

    def accepts(self, x: Tensor) -> bool:
        return super().accepts(x) and min(x.shape[2:]) >= 3

    def fast(self, x: Tensor, residual: Any) -> Tensor:
        x, m = self.prepare(x), self.m
        height, width, across, band = self._bands(x.shape)
        (above, left), pixels = self.geometry[0], x.permute(0, 2, 3, 1)
        output = x.new_empty(len(x), height, width, self.out_channels)
        for top in range(0, height, band * m):
            rows = min(band * m, height - top)
            down = -(-rows // m)
            # Padding by a negative amount crops, so this cuts the band out as well.
            below = top - above + down * m + 2 - x.shape[2]
            sides = (0, 0, left, across * m + 2 - left - x.shape[3], above - top, below)
            tiles = self._tiles(F.pad(pixels, sides)).view(-1, down, across, m, m, output.shape[3])
            image, target = tiles.transpose(2, 3), output[:, top : top + rows]
            if (rows, width) == (down * m, across * m):
                target.view(image.shape).copy_(image)
            else:
                target.copy_(image.reshape(len(x), down * m, across * m, -1)[:, :rows, :width])
        output = output.permute(0, 3, 1, 2)
        return self.complete(output.contiguous() if self.contiguous_output else output, residual)

    def _tiles(self, band: Tensor) -> Tensor:
        """From padded pixels, channels last, to output tiles: [tiles, m * m, channels]."""
        side, (into, _, back) = self.m + 2, _transforms(self.m)
        windows = band.unfold(1, side, self.m).unfold(2, side, self.m).permute(0, 1, 2, 4, 5, 3)
        tiles = windows.reshape(-1, side * side, self.in_channels)
        count = len(tiles)
        products = self._multiply(torch.bmm(into.expand(count, -1, -1), tiles).view(count, -1))
        return torch.bmm(back.expand(count, -1, -1), products.view(count, side * side, -1))

    def expect_other_sizes(self) -> None:
        """Settle now on a few counts of tiles: trying each new one would stall its request."""
        usual = self._usual_count
        if usual and self.stored.numel() * 4 > _HEAVY_BYTES:
            quarters = (4, 8, 12, 16) if usual <= _FEW_TILES else range(2, 8)
            self.counts = list(filter(self._takes, (-(-usual * n // 4) for n in quarters)))

    @property
    def _usual_count(self) -> int:
        return self.packing.shape[3] if self.packing else 0

    def _takes(self, count: int) -> bool:
        return self.suits((1, (self.m + 2) ** 2 * self.in_channels, 1, count))

    def _multiply(self, tiles: Tensor) -> Tensor:
        """Each tile by the weights, in parts of a count that their packing suits."""
        count, usual = len(tiles), self._usual_count
        counts = self.counts or ([count] if self._takes(count) else [usual])
        if count > counts[-1]:
            return torch.cat([self._multiply(part) for part in tiles.split(counts[-1])])
        if spare := next(n for n in counts if n >= count) - count:
            tiles = F.pad(tiles, (0, 0, 0, spare))
        row = tiles.view(1, 1, *tiles.shape).permute(0, 3, 1, 2)
        products: Tensor = private.conv(
            row, self.weight_for(row), self.group_bias, self._grouped, _NO_ACTIVATION
        )
        return products.permute(0, 2, 3, 1).reshape(len(tiles), -1)[:count]


_NO_ACTIVATION = Activation().post_op


def suits(layer: object) -> bool:
    if not isinstance(layer, Conv) or layer.kernel == "torch" or layer.kernel_size != (3, 3):
        return False
    plain = tuple(layer.geometry[1:]) == ([1, 1], [1, 1], 1) and layer.stored.dtype == torch.float32
    return plain and min(layer.in_channels, layer.out_channels) >= _LEAST_CHANNELS


def rewrite(plan: Plan, value: Value) -> None:
    """Each suitable conv takes the kernel that the recipe names for it, or else tiles of 4."""
    private.require_onednn(plan.knobs.get("onednn"))
    if plan.knobs.get("layout") == "blocked":
        raise Unavailable("it does not work on blocked tensors")
    converted = 0
    for name, module in list(plan.root.named_modules()):
        layer = module if isinstance(module, Conv) else lower(plan, name)
        if layer is None or not suits(layer):
            continue
        if m := TILE_SIZES.get(plan.hint(plan.origins[module].name, "kernel", "winograd4")):
            if layer is not module:
                plan.replace(name, layer)
            layer.__class__ = WinogradConv
            assert isinstance(layer, WinogradConv)
            layer.transform(m)
            if any(spec.varying for spec in plan.inputs):
                layer.expect_other_sizes()
            converted += 1
    if not converted:
        raise Unavailable(f"it needs float32 3x3 convs of stride 1 and {_LEAST_CHANNELS} channels")
