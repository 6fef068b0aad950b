"""How well maps match the masks of real defects, in memory that does not grow with their size."""

from collections.abc import Iterable

import numpy as np

# Bins are even in the logarithm, so that one enormous value cannot merge all the ordinary ones.
_BINS, _BINS_AN_E_FOLD = 2**16, 4000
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
        bins = (np.log(high / values.clip(1e-30)) * _BINS_AN_E_FOLD).clip(0, _BINS - 1).astype(int)
        defects = ndimage.label(mask, np.ones((3, 3)))[0][mask]
        good += np.bincount(bins[~mask], minlength=_BINS)
        bad += np.bincount(bins[mask], minlength=_BINS)
        overlap += np.bincount(bins[mask], 1 / np.bincount(defects)[defects], _BINS)
    if not (good.any() and bad.any()):
        return None
    false, true, found = (np.r_[0, count.cumsum() / count.sum()] for count in (good, bad, overlap))
    return _area(false, true, 1), _area(false, found, _PRO_LIMIT) / _PRO_LIMIT


def _area(x: np.ndarray, y: np.ndarray, limit: float) -> float:
    kept = x <= limit
    x, y = np.r_[x[kept], limit], np.r_[y[kept], np.interp(limit, x, y)]
    return float((np.diff(x) * (y[1:] + y[:-1]) / 2).sum())
