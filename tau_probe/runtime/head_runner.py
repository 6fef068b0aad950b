"""Running a trained head after whatever runs its frozen backbone."""

from torch import Tensor

from tau_probe.backbones.feature_head import FeatureHead
from tau_probe.backbones.network import Wanted
from .runner import Pending, Runner


class HeadRunner(Runner):
    def __init__(self, frozen: Runner, head: FeatureHead) -> None:
        self._frozen, self._head = frozen, head

    def start(self, pixels: Tensor, wanted: Wanted = None) -> Pending:
        pending = self._frozen.start(pixels, self._head.asks_for(wanted))
        return lambda: self._head.after(pending())
