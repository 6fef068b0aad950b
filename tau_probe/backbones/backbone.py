"""A frozen network with its preprocessing and identity."""

import hashlib
from functools import cached_property

import torch
from torch import Tensor, nn

from tau_probe.core.errors import TauProbeError
from .network import Network, Size, Wanted
from .preprocessing import Preprocessing
from .spec import BackboneSpec

_SIGNATURE_LENGTH = 32  # values; stored probes hold this many


class PixelsToOutputs(nn.Module):
    """uint8 [N, H, W, 3] at the network's input size, to its named outputs."""

    mean: Tensor
    scale: Tensor

    def __init__(self, network: Network, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.network = network.eval()
        mean, std = preprocessing.mean_and_std
        self.register_buffer("mean", 255 * torch.tensor(mean))
        self.register_buffer("scale", 1 / (255 * torch.tensor(std)))
        self.dtype = torch.float32
        self.preprocessing = preprocessing
        self.resize: Size | None = None  # for a network that takes one size only

    def normalise(self, pixels: Tensor) -> Tensor:
        # Permuting a contiguous NHWC batch makes it channels-last at no cost.
        # Do it first: ONNX Runtime is slow to broadcast along a last axis of 3.
        planes = self.preprocessing.in_channels(pixels.permute(0, 3, 1, 2).float())
        return ((planes - self.mean[:, None, None]) * self.scale[:, None, None]).to(self.dtype)

    def forward(self, pixels: Tensor, wanted: Wanted = None) -> dict[str, Tensor]:
        """`wanted` names outputs, as for `Network.forward`."""
        inputs = self.normalise(pixels)
        if self.resize is not None:
            inputs = nn.functional.interpolate(inputs.float(), self.resize, mode="bilinear")
        return self.network(inputs.to(self.dtype), wanted)[1]

    def at(self, size: Size) -> "PixelsToOutputs":
        """The same weights for inputs of another size, a multiple of `network.plan.multiple`.

        A network that takes one size only is given its input stretched to that size.
        """
        if size == self.preprocessing.size:
            return self
        if self.takes_any_size:
            sized = PixelsToOutputs(self.network.at(size), self.preprocessing)
        else:
            sized = PixelsToOutputs(self.network, self.preprocessing)
            sized.resize = self.preprocessing.size
        sized.dtype, sized.mean, sized.scale = self.dtype, self.mean, self.scale
        return sized

    @cached_property
    def takes_any_size(self) -> bool:
        """Found by trying an input that is one grid cell wider."""
        step = self.network.plan.multiple
        rows, columns = (side // step for side in self.preprocessing.size)
        size = (rows * step, (columns + 1) * step)
        blank = torch.zeros(1, *size, 3, device=self.mean.device)
        try:
            with torch.no_grad():
                self.network.at(size)(self.normalise(blank))
        except Exception:  # Each family fails in its own way.
            return False
        return True

    def train(self, mode: bool = True) -> "PixelsToOutputs":
        """Stay in eval mode, whatever a module around this one is set to."""
        return super().train(False)


class Backbone(PixelsToOutputs):
    """Owns `network`, which it keeps on the CPU in float32, exactly as loaded."""

    def __init__(
        self,
        network: Network,
        name: str,
        preprocessing: Preprocessing,
        *,
        image_size: int | None = None,
        layer: str | None = None,
        checkpoint: str | None = None,
        checkpoint_hash: str | None = None,
        revision: str | None = None,
    ) -> None:
        super().__init__(network.to("cpu", torch.float32).requires_grad_(False), preprocessing)
        outputs = network.survey(self.normalise(test_pattern(preprocessing)))
        features = outputs["features"]
        if features.ndim != 2 or not features.isfinite().all():
            raise TauProbeError("The backbone must give one finite feature vector an image.")
        # Evenly spaced quantiles of the features, which do not depend on the columns' order.
        spaced = torch.linspace(0, features.shape[1] - 1, _SIGNATURE_LENGTH).long()
        self.spec = BackboneSpec(
            network.library,
            name,
            preprocessing,
            weights_hash(network),
            signature=[float(f"{value:.4g}") for value in features[0].sort().values[spaced]],
            widths={key: value.shape[1] for key, value in outputs.items()},
            image_size=image_size,
            layer=layer,
            checkpoint=checkpoint,
            checkpoint_hash=checkpoint_hash,
            revision=revision,
            logits_layer=network.logits_layer,
            own_framing=[preprocessing.mode, *preprocessing.resize, *preprocessing.size],
        )

    @property
    def patch_multiple(self) -> int:
        """An input's sides should be multiples of this: the patch size, or a CNN's stride."""
        self.network.patch_depths()  # It raises if there are no patches.
        return self.network.plan.multiple


def test_pattern(preprocessing: Preprocessing) -> Tensor:
    """One fixed image, uint8 [1, H, W, 3]. Stored signatures depend on it: never change it."""
    rows, columns = (torch.arange(side) for side in preprocessing.size)
    channels = torch.arange(1, 4)
    values = rows[:, None, None] * channels + columns[:, None] * (4 - channels) + 50 * channels
    return (values % 256).to(torch.uint8)[None]


def weights_hash(model: nn.Module) -> str:
    """Independent of key names and order, which libraries change between versions."""
    digests = sorted(
        hashlib.sha256(tensor.detach().to("cpu", torch.float32).contiguous().numpy().data).digest()
        for tensor in model.state_dict().values()
        if isinstance(tensor, Tensor) and tensor.is_floating_point()
    )
    return hashlib.sha256(b"".join(digests)).hexdigest()
