"""ImageNet-C's corruptions, from the `shift` extra. They stand in for a shifted test set."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from tau_probe.core.errors import import_extra

TYPES = (
    *("gaussian_noise", "shot_noise", "impulse_noise", "speckle_noise"),
    *("defocus_blur", "glass_blur", "zoom_blur", "gaussian_blur"),
    *("frost", "fog", "spatter", "brightness"),
    *("contrast", "saturate", "elastic_transform", "pixelate"),
)
SMALLEST_SIDE = 32  # that imagecorruptions accepts
_TAKE_A_SEED = ("glass_blur", "impulse_noise")  # The others use NumPy's global generator.
_global_generator = threading.Lock()


@contextmanager
def corrupting(seed: int) -> Iterator[None]:
    """Seed NumPy's global generator for the calls to `corrupt` in the block, and restore it."""
    import_extra("imagecorruptions", "shift", "Generating shifted images")
    with _global_generator, warnings.catch_warnings():
        # The library's own deprecations. By module, as the filters are shared with other threads.
        warnings.filterwarnings("ignore", module="imagecorruptions|skimage|scipy|numba")
        callers_state = np.random.get_state()
        np.random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(callers_state)


def corrupt(pixels: np.ndarray, kind: str, severity: int, seed: int) -> np.ndarray:
    """Pixels are uint8 [H, W, 3]. Call it inside `corrupting`."""
    import imagecorruptions

    own = {"seed": seed} if kind in _TAKE_A_SEED else {}
    return imagecorruptions.corrupt(pixels, severity, kind, **own)
