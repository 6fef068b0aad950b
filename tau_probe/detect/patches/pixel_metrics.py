"""How well maps match the masks of real defects, in memory that does not grow with their size."""

from collections.abc import Iterable

import numpy as np

# Bins are even in the logarithm, so that one enormous value cannot merge all the ordinary ones.
# Each spans 0.025%, and together they reach seven powers of ten below the highest value.
_BINS = 2**16
_BINS_PER_LOG_UNIT = 4000
_PRO_LIMIT = 0.3  # the false positive rate up to which the overlap is averaged


def pixel_metrics(
    pairs: Iterable[tuple[np.ndarray, np.ndarray]], high: float
) -> tuple[float, float] | None:
    """Pixel AUROC and PRO of (map, boolean mask) pairs, whose maps lie between 0 and `high`.

    PRO is the share of each connected defect that is found, averaged over defects and over false
    positive rates up to 30%, as in "The MVTec Anomaly Detection Dataset"
    (https://doi.org/10.1007/s11263-020-01400-4). It is None without both kinds of pixel.
    """
    from scipy import ndimage

    good, bad, overlap = np.zeros((3, _BINS))
    for values, mask in pairs:
        below_highest = np.log(high / values.clip(1e-30))
        bins = (below_highest * _BINS_PER_LOG_UNIT).clip(0, _BINS - 1).astype(int)
        defects = ndimage.label(mask, np.ones((3, 3)))[0][mask]
        defect_sizes = np.bincount(defects)[defects]
        good += np.bincount(bins[~mask], minlength=_BINS)
        bad += np.bincount(bins[mask], minlength=_BINS)
        overlap += np.bincount(bins[mask], weights=1 / defect_sizes, minlength=_BINS)
    if not (good.any() and bad.any()):
        return None
    false_positives = _cumulative_share(good)
    auroc = _area(false_positives, _cumulative_share(bad), 1)
    pro = _area(false_positives, _cumulative_share(overlap), _PRO_LIMIT) / _PRO_LIMIT
    return auroc, pro


def _cumulative_share(counts: np.ndarray) -> np.ndarray:
    return np.r_[0, counts.cumsum() / counts.sum()]


def _area(x: np.ndarray, y: np.ndarray, limit: float) -> float:
    """The area under the curve, from x = 0 to `limit`."""
    kept = x <= limit
    return float(np.trapezoid(np.r_[y[kept], np.interp(limit, x, y)], np.r_[x[kept], limit]))
