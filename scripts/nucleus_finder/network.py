"""A small U-Net that predicts relative depth and ray lengths of nuclei on a two-pixel grid.

The finest decoder level has a stride of four pixels, and each of its feature vectors predicts a
2 × 2 block of the grid. That halves the operations of a decoder that reaches the grid itself.
"""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from napari_cellclass.segmentation.network.models import OUTPUT_NAMES, RAY_COUNT, SUBPIXEL_FACTOR

TYPICAL_RAY_LENGTH = 10.0  # pixels; initialises the bias of the ray outputs
_FEATURE_COUNT = 64


def _build_conv_block(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1
) -> nn.Sequential:
    convolution = nn.Conv2d(
        in_channels, out_channels, kernel_size, stride, (kernel_size - 1) // 2, bias=False
    )
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


class _ResidualBlock(nn.Module):
    def __init__(self, width: int, layer_count: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(_build_conv_block(width, width) for _ in range(layer_count)))

    def forward(self, features: Tensor) -> Tensor:
        return features + self.layers(features)


class Network(nn.Module):
    """The U-Net. Both heads have one output per subpixel, in the order of ``pixel_shuffle``."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.stem = _build_conv_block(channel_count, 16, 4, 2)
        self.down = nn.ModuleList(
            nn.Sequential(
                _build_conv_block(in_channels, width, 3, 2), _ResidualBlock(width, layer_count)
            )
            for in_channels, width, layer_count in ((16, 32, 1), (32, 64, 1), (64, 96, 2))
        )
        self.narrow = nn.ModuleList(
            [nn.Conv2d(96, 64, 1, bias=False), nn.Conv2d(64, 32, 1, bias=False)]
        )
        self.context = _ResidualBlock(64, 1)
        self.output = nn.Sequential(
            _build_conv_block(32, 48), _build_conv_block(48, _FEATURE_COUNT, 1)
        )
        self.depth_head = nn.Conv2d(_FEATURE_COUNT, SUBPIXEL_FACTOR**2, 1)
        self.ray_head = nn.Conv2d(_FEATURE_COUNT, RAY_COUNT * SUBPIXEL_FACTOR**2, 1)
        with torch.no_grad():
            for head, bias in ((self.depth_head, -2), (self.ray_head, np.log(TYPICAL_RAY_LENGTH))):
                head.weight *= 0.1
                head.bias.fill_(bias)

    def extract_features(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features of the last two decoder levels, the finer one first."""
        fine = self.down[0](self.stem(image))
        middle = self.down[1](fine)
        coarse = self.down[2](middle)
        context = self.context(middle + _upsample_features(self.narrow[0](coarse)))
        return self.output(fine + _upsample_features(self.narrow[1](context))), context

    def predict_maps(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the depth logits and the logarithms of the rays on the two-pixel grid."""
        logits = functional.pixel_shuffle(self.depth_head(features), SUBPIXEL_FACTOR)
        return logits[:, 0], functional.pixel_shuffle(self.ray_head(features), SUBPIXEL_FACTOR)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        features, context = self.extract_features(image)
        return self.depth_head(features), features, context


def _upsample_features(features: Tensor) -> Tensor:
    return functional.interpolate(features, scale_factor=2.0)


def export_network(network: Network, directory: Path, name: str) -> None:
    """Write `network` as ONNX with dynamic height and width, and its ray head as an array."""
    torch.onnx.export(
        network.eval(),
        (torch.zeros(1, network.stem[0].in_channels, 64, 64),),
        directory / f"{name}.onnx",
        input_names=["image"],
        output_names=list(OUTPUT_NAMES),
        dynamic_axes={"image": {2: "height", 3: "width"}},
        opset_version=13,
        dynamo=False,
    )
    head = network.ray_head
    weights = torch.column_stack([head.weight.flatten(1), head.bias]).detach().numpy()
    weights = weights.reshape(RAY_COUNT, SUBPIXEL_FACTOR**2, -1).transpose(1, 2, 0)
    np.save(directory / f"{name}-rays.npy", np.ascontiguousarray(weights))
