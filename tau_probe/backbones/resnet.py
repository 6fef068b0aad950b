"""The ResNet-18 that training from scratch uses, at any width."""

from torch import Tensor, nn

_SMALL_IMAGE = 64  # Up to this side the stem does not downsample, as in CIFAR's ResNets.


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, dropout: float) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *_convolution(inputs, outputs, 3, stride),
            nn.ReLU(inplace=True),
            nn.Dropout(dropout),
            *_convolution(outputs, outputs, 3, 1),
            nn.Dropout(dropout),
        )
        self.shortcut = nn.Sequential()
        if stride != 1:
            # Not a strided 1x1 convolution: on AVX2, its backward pass hangs below 8 channels.
            self.shortcut.extend([nn.AvgPool2d(1, stride), *_convolution(inputs, outputs, 1, 1)])

    def forward(self, maps: Tensor) -> Tensor:
        return (self.body(maps) + self.shortcut(maps)).relu_()


class ResNet18(nn.Module):
    """Gives the map of each of its four stages. The last one, pooled, is the features."""

    def __init__(self, width: int, image_size: int, dropout: float) -> None:
        super().__init__()
        self.widths = [width, 2 * width, 4 * width, 8 * width]
        if image_size <= _SMALL_IMAGE:
            self.stem = nn.Sequential(*_convolution(3, width, 3, 1), nn.ReLU(inplace=True))
        else:
            reduce = (nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
            self.stem = nn.Sequential(*_convolution(3, width, 7, 2), *reduce)
        self.stages = nn.ModuleList(
            nn.Sequential(
                _Block(inputs, outputs, stride, dropout), _Block(outputs, outputs, 1, dropout)
            )
            for inputs, outputs, stride in zip(
                [width, *self.widths], self.widths, (1, 2, 2, 2), strict=False
            )
        )

    def forward(self, pixels: Tensor, stages: int = 4) -> list[Tensor]:
        maps = [self.stem(pixels)]
        for stage in self.stages[:stages]:
            maps.append(stage(maps[-1]))
        return maps[1:]


def _convolution(inputs: int, outputs: int, side: int, stride: int) -> tuple[nn.Module, nn.Module]:
    return nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False), nn.BatchNorm2d(outputs)
