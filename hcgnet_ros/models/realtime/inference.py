"""The `realtime` network together with the relief filter."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from hcgnet_ros.filters.relief import restore_relief
from hcgnet_ros.models.realtime.cells import Layout
from hcgnet_ros.models.realtime.network import RealtimeHCGNet


class FlatInputNetwork(nn.Module):
    """Takes the network's layouts as separate tensors, which a compiler would otherwise expand into large constants."""

    def __init__(self, network: RealtimeHCGNet) -> None:
        super().__init__()
        self.network = network

    def forward(self, color: Tensor, depth: Tensor, *layout_fields: Tensor) -> tuple[Tensor, Tensor]:
        """Run the network. `layout_fields` are the fields of the results of `build_layouts`, in order."""
        count = len(Layout._fields)
        layouts = [Layout(*layout_fields[start : start + count]) for start in range(0, len(layout_fields), count)]
        return self.network.upsample(color, depth, layouts)

    def extra_repr(self) -> str:
        """Return the architecture, so that it is part of the key of the compilation cache."""
        return repr(self.network.architecture)


class FilteredNetwork(nn.Module):
    """Runs the network, and restores the relief that its planes flattened."""

    def __init__(self, network: RealtimeHCGNet) -> None:
        super().__init__()
        self.network = network
        self.compiled: Callable[..., Sequence[Tensor]] | None = None  # A compiled `FlatInputNetwork`

    def forward(self, color: Tensor, depth: Tensor) -> tuple[Tensor, Tensor]:
        """Upsample `depth`, with the arguments and the results of `RealtimeHCGNet`."""
        if self.compiled:
            layouts = self.network.build_layouts(color, depth)
            output, confidence = self.compiled(color, depth, *(field for layout in layouts for field in layout))
        else:
            output, confidence = self.network(color, depth)
        if not self.network.architecture.planes:
            return output, confidence
        planar_color = color.permute(0, 3, 1, 2)
        output, confidence = restore_relief(output[:, None], confidence[:, None], planar_color, depth[:, None])
        return output[:, 0], confidence[:, 0]
