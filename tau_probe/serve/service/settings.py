"""The options of a service."""

from dataclasses import dataclass

from tau_probe.core.arguments import argument
from tau_probe.core.errors import require
from tau_probe.core.files import PathLike
from tau_probe.probe.encoder_options import LoadOptions

MEGABYTE = 10**6
_MIN_WINDOW = 50  # In a shorter one, even the strangest images may not be enough evidence.


class ServiceOptions(LoadOptions, total=False):
    """`LoadOptions`, and how a service decides, refuses and keeps.

    Attributes:
        alpha: Flag at this alpha, not the probe's.
        coverage: Reply with a `prediction_set` that holds the true class this often.
        max_error: Reply with `abstain`, so that the other labels err this rarely.
        probabilities: Reply with every class's probability.
        max_megabytes: The largest body, 32 by default.
        max_megapixels: The largest image, 64 by default.
        max_queue: How many images may wait to be scored, 64 by default.
        drift_window: How many of the latest images drift is judged on, 200 by default.
        stream_interval: A named stream gives the drift test one frame in this many seconds, 10 by
            default.
        keep_flagged: A folder for the flagged images and a random sample. By default nothing is
            kept.
        keep_share: The share of all images in that sample, 0.02 by default.
        keep_megabytes: The size at which the folder takes no more, 1,000 by default.
    """

    alpha: float | None
    coverage: float | None
    max_error: float | None
    probabilities: bool
    max_megabytes: float
    max_megapixels: float
    max_queue: int
    drift_window: int
    stream_interval: float
    keep_flagged: PathLike | None
    keep_share: float
    keep_megabytes: float


@dataclass(frozen=True)
class ServiceSettings:
    """The `ServiceOptions` that `Probe.load` does not take, with their defaults."""

    probabilities: bool = False
    max_megabytes: float = 32
    max_megapixels: float = 64
    max_queue: int = 64
    drift_window: int = 200
    stream_interval: float = 10
    keep_flagged: PathLike | None = None
    keep_share: float = 0.02
    keep_megabytes: float = 1000

    def __post_init__(self) -> None:
        for name in ("max_megabytes", "max_megapixels", "max_queue", "keep_megabytes"):
            require(0 < getattr(self, name) < float("inf"), f"{argument(name)} must be above 0.")
        require(self.stream_interval >= 0, f"{argument('stream_interval')} must be 0 or more.")
        require(0 <= self.keep_share <= 1, f"{argument('keep_share')} must be from 0 to 1.")
        require(
            self.drift_window >= _MIN_WINDOW,
            f"{argument('drift_window')} must be at least {_MIN_WINDOW}.",
        )
