"""Detection and calibration metrics. Unfamiliar is the positive class; none is ever flipped."""

import numpy as np

_ECE_BINS = 15


def auroc(known: np.ndarray, unfamiliar: np.ndarray) -> float:
    """The chance that an unfamiliar image outscores a known one, with ties as half."""
    return float(share_beaten(known, unfamiliar).mean())


def share_beaten(others: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The share of `others` that each score is above, with ties as half: DeLong's placements."""
    ordered = np.sort(others)
    beaten = ordered.searchsorted(scores, "left") + ordered.searchsorted(scores, "right")
    return beaten / (2 * len(others))


def variance_of_mean(values: np.ndarray, groups: np.ndarray) -> tuple[float, int]:
    """The cluster-robust variance, for rows that depend on their group, and how many groups."""
    numbers = np.unique(groups, return_inverse=True)[1]
    totals = np.bincount(numbers, values - values.mean())
    count = len(totals)
    return float((totals**2).sum() / len(values) ** 2 * count / max(count - 1, 1)), count


def auroc_interval(
    known: np.ndarray, unfamiliar: np.ndarray, seed: int, draws: int = 1000
) -> tuple[float, float]:
    """A 95% percentile bootstrap that resamples both sets."""
    random = np.random.default_rng(seed)
    values = [
        auroc(random.choice(known, len(known)), random.choice(unfamiliar, len(unfamiliar)))
        for _ in range(draws)
    ]
    low, high = np.percentile(values, [2.5, 97.5])
    return float(low), float(high)


def clopper_pearson(right: float, wrong: float) -> tuple[float, float]:
    """The 95% interval of a rate. The counts need not be whole."""
    from scipy.special import betaincinv

    low = float(betaincinv(right, wrong + 1, 0.025)) if right else 0.0
    high = float(betaincinv(right + 1, wrong, 0.975)) if wrong else 1.0
    return low, high


def roc(known: np.ndarray, unfamiliar: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The false and true positive rates at each distinct threshold, from (0, 0) to (1, 1)."""
    from sklearn.metrics import roc_curve

    return roc_curve(*_truth_and_scores(known, unfamiliar), drop_intermediate=False)[:2]


def aupr(known: np.ndarray, unfamiliar: np.ndarray) -> float:
    from sklearn.metrics import average_precision_score

    return float(average_precision_score(*_truth_and_scores(known, unfamiliar)))


def _truth_and_scores(known: np.ndarray, unfamiliar: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.repeat([0, 1], [len(known), len(unfamiliar)]), np.r_[known, unfamiliar]


def fpr_at_95_tpr(known: np.ndarray, unfamiliar: np.ndarray) -> float:
    false, true = roc(known, unfamiliar)
    return float(false[np.argmax(true >= 0.95 - 1e-12)])


def reliability(confidence: np.ndarray, correct: np.ndarray) -> np.ndarray:
    """For each equal-width bin that holds images: its share, mean confidence and accuracy."""
    bins = np.clip(np.ceil(confidence * _ECE_BINS).astype(int) - 1, 0, _ECE_BINS - 1)
    members = [bins == index for index in np.unique(bins)]
    return np.array([(m.mean(), confidence[m].mean(), correct[m].mean()) for m in members])


def classification(probabilities: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    """Accuracy, expected calibration error, negative log-likelihood and Brier score."""
    probabilities = probabilities.astype(np.float64)
    correct = probabilities.argmax(1) == targets
    share, confidence, accuracy = reliability(probabilities.max(1), correct).T
    of_truth = probabilities[np.arange(len(targets)), targets]
    return {
        "accuracy": float(correct.mean()),
        "ece": float((share * np.abs(confidence - accuracy)).sum()),
        "nll": float(-np.log(of_truth.clip(1e-12)).mean()),
        "brier": float(((probabilities**2).sum(1) - 2 * of_truth + 1).mean()),
    }


def sampling_bias(counts: np.ndarray) -> float:
    """1 - H(labels) / H(balanced), given a count for every class, zeros included."""
    shares = counts[counts > 0] / counts.sum()
    if len(counts) < 2:
        return 0.0
    return float(1 + (shares * np.log(shares)).sum() / np.log(len(counts)))


def labels_to_reach(curve: list[tuple[int, float]], accuracy: float) -> float | None:
    """Where a curve of (labels, accuracy) first reaches `accuracy`, by linear interpolation."""
    for index, (labels, reached) in enumerate(curve):
        if reached >= accuracy:
            fewer, lower = curve[max(index - 1, 0)]
            return float(np.interp(accuracy, [lower, reached], [fewer, labels]))
    return None
