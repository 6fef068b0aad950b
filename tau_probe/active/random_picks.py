"""How many of a batch's picks to draw at random, as only those can set a threshold."""

import copy
import math

from tau_probe.core.embeddings import JUNK, Embeddings
from tau_probe.detect.detector import Detector
from tau_probe.detect.pool_tally import PoolTally

_USUAL_SHARE = 0.2  # while there is no threshold yet
_MAX_SHARE = 2 / 3
# More than alpha needs, as some picks turn out to be junk or of a new class.
_MARGIN = 1.5
_NEARLY_ALL = 0.9
_IMAGES_SCORED = 2000  # enough to tell a new source; a bound on time


class RandomPicks:
    """Scores an even sample of a pool of `total` images, to see whether it is a new source."""

    def __init__(self, detector: Detector | None, total: int | None) -> None:
        self._detector, self._step = detector, max((total or 0) // _IMAGES_SCORED, 1)
        self._tally, self._seen = None, 0
        self.inputs: set[str] = set()  # the backbone outputs that `add` reads
        if detector is not None and detector.calibration.can_flag:
            if detector.device.type != "cpu":  # A user's own scorer may use NumPy.
                self._detector = copy.deepcopy(detector).cpu()
            self._tally, self.inputs = PoolTally(detector.calibration), set(detector.model.widths)

    def add(self, images: Embeddings) -> None:
        start, self._seen = -self._seen % self._step, self._seen + len(images)
        # Stored features may lack an output that only the scorers read.
        if self._detector and self._tally and self.inputs <= images.outputs.keys():
            self._tally.add(self._detector.verdicts(images[start :: self._step]).p_value.numpy())

    def count(self, budget: int) -> int:
        if self._detector is None:
            return round(_USUAL_SHARE * budget)
        calibration = self._detector.calibration
        if self._tally is None:
            return 0 if calibration.lacks == "separate" else round(_USUAL_SHARE * budget)
        # With hardly any familiar image to judge by, it is a new source unless junk explains it.
        has_junk = JUNK in self._detector.model.summary.left_out
        is_all_new = self._tally.flagged_share() > _NEARLY_ALL and not has_junk
        wanted = math.ceil(_MARGIN * calibration.images_needed)
        if calibration.source_diagnostics():
            wanted -= min(calibration.source_sizes)
        elif not (self._tally.has_shifted() or is_all_new):
            return 0
        return min(wanted, int(_MAX_SHARE * budget))
