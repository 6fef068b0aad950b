"""The public Detector: a fitted Model and its Calibration."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self, Unpack

import torch
from torch import Tensor

from tau_probe.core.devices import on_device
from tau_probe.core.embeddings import Embeddings, Features, Labels, Outputs, as_embeddings
from tau_probe.core.fitted_module import FittedModule
from .calibration import Calibration
from .calibration_images import check_can_calibrate, usable_images, with_later_images
from .diagnostics import Diagnostic, warn_of
from .fitted_images import rows_to_keep
from .held_out import HeldOut
from .leaks import groups_of
from .model import Model
from .model_fit import Fit, fit_model, full_precision_gradients, named_scorers
from .scorers import Scorer, ScorerChoice
from .scores import Scores, Verdicts, as_scores
from .settings import DetectorOptions, FitSettings


class Detector(FittedModule):
    """Embeddings to `Scores`: scorers, a classifier, and the calibration that flags an image.

    It is an `nn.Module`. Calling it gives tensors, and is what `export` traces. Fitting and
    scoring follow `.to(device)`.

    Args:
        scorers: Names such as `"knn:k=5,fre"`, or `Scorer` instances, which are copied. The first
            gives `score`, `p_value` and `is_ood`.
        alpha: The share of known images to flag.
        **options: `classifier`, `classes`, `per_class`, `keep_strays` and `seed`.

    Examples:
        >>> detector = Detector(["auto", scorers.KNN(k=5)], alpha=0.05).fit(features, labels)
        >>> result = detector.score(novel)
        >>> bool(result.is_ood.all()), list(result.scores)
        (True, ['auto', 'knn'])
    """

    def __init__(
        self,
        scorers: ScorerChoice | Mapping[str, Scorer] = "auto",
        alpha: float = 0.05,
        **options: Unpack[DetectorOptions],
    ) -> None:
        super().__init__()
        self.settings = FitSettings(**options)
        self._unfitted = named_scorers(scorers)
        self.model = Model(copy.deepcopy(self._unfitted), self.settings.seed)
        self.calibration = Calibration(self.model, alpha, per_class=self.settings.per_class)

    @property
    def scorers(self) -> Any:
        """The scorers by name. A second of one kind is named as in `knn-2`."""
        return self.model.scorers

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of `probabilities`."""
        return self.model.classes

    @property
    def alpha(self) -> float:
        """The share of known images that it flags."""
        return self.calibration.alpha

    @property
    def calibrated(self) -> str:
        """Which images set the threshold: `out-of-fold`, `separate` or `none`."""
        return self.calibration.kind

    @property
    def device(self) -> torch.device:
        return self.model.device

    def fit(
        self,
        features: Features,
        labels: Labels | None = None,
        *,
        calibration: Features | None = None,
        trained_on: bool | None = None,
    ) -> Self:
        """Learn the known images, and calibrate out of fold.

        Args:
            features: An array or tensor [N, D], or `Embeddings`, which may carry the labels.
            labels: N labels of any type. `_junk` is outside every class.
            calibration: Other known images, to set the threshold on instead.
            trained_on: The backbone learned from these images, so they cannot calibrate. That
                is assumed for `classifier="model"`.

        Returns:
            The detector.
        """
        if trained_on is None:
            trained_on = self.settings.uses_model_head
        images = as_embeddings(features, labels).matched_to(self.settings.classes or ())
        fit = self._fit(images, self.settings, trained_on)
        if calibration is not None:
            return self.calibrate(calibration)
        self._warn_of_calibration(fit)
        return self

    def _fit(
        self,
        images: Embeddings,
        settings: FitSettings,
        trained_on: bool,
        sources: Tensor | None = None,
    ) -> Fit:
        device, rules = self.device, self.calibration
        fit = fit_model(
            images, self._unfitted, settings, trained_on=trained_on, sources=sources, device=device
        )
        with full_precision_gradients(device):
            fresh = Calibration(fit.model, rules.alpha, per_class=rules.per_class)
            fresh.coverage, fresh.max_error = rules.coverage, rules.max_error
            fresh.lacks = fit.lacks
            held_out = fit.held_out[:0] if fit.lacks in ("units", "separate") else fit.held_out
            fresh.fit(fit.model, held_out, "out-of-fold")
            self.model, self.calibration = fit.model, fresh.to(device)
        self.eval()
        warn_of(fit.diagnostics)
        return fit

    def _warn_of_calibration(self, fit: Fit | None = None) -> None:
        calibration = self.calibration
        if fit is not None and calibration.kind == "out-of-fold":
            warn_of(fit.fold_diagnostics + calibration.class_diagnostics())
        warn_of(calibration.flag_diagnostics() + calibration.rate_diagnostics())
        warn_of(calibration.abstain_diagnostics())

    def calibrate(self, features: Features, labels: Labels | None = None) -> Self:
        """Set the thresholds on known images that were not fitted on. Nothing is refitted.

        Args:
            features: An array or tensor [N, D], or `Embeddings`, which may carry the labels.
            labels: N labels. With them, `confidence`, the sets and `abstain` are calibrated too.

        Returns:
            The detector.

        Examples:
            >>> detector = Detector().fit(features[::2], labels[::2])
            >>> detector.calibrate(features[1::2], labels[1::2]).calibrated
            'separate'
        """
        given = as_embeddings(features, labels).matched_to(self.classes)
        images, diagnostics = usable_images(self.model, given)
        warn_of(diagnostics)
        self._calibrate(images)
        self._warn_of_calibration()
        return self

    def _calibrate(self, images: Embeddings, refit: Fit | None = None) -> None:
        """After a `refit`, the images that were added since these were given count too."""
        model, device = self.model, self.device
        targets = model.targets_of(images, "calibration", "It must hold known images only.")
        with full_precision_gradients(device):
            try:
                found = on_device(
                    lambda place: model.to(place).predict(images), device, model.scorers.values()
                )
                self.cpu()
                units, sources = groups_of(images).leaders, torch.zeros_like(targets)
                held_out = HeldOut(found.scores.T, found.logits, targets, units, sources)
                if refit is None:
                    check_can_calibrate(self.calibration, held_out, found.label)
                else:
                    held_out = with_later_images(held_out, refit.held_out, self.calibration)
                model.scale_confidence(found.logits, targets)
                model.known_scores = found.scores[:, 0].sort().values
                self.calibration.lacks = ""
                self.calibration.fit(model, held_out, "separate")
            finally:
                self.to(device)
        kept = torch.linspace(0, len(images) - 1, min(len(images), rows_to_keep(images))).long()
        model.fitted_images = replace(model.fitted_images, calibration=images[kept].pooled())

    def update(self, features: Features, labels: Labels | None = None) -> Self:
        """Fit again on the images that the detector keeps and on these, whose labels win.

        If they look less familiar than the others, the threshold is made to hold for them too.

        Args:
            features: An array or tensor [N, D], or `Embeddings`, which may carry the labels.
            labels: N labels, of known classes, new classes or `_junk`.

        Returns:
            The detector.

        Examples:
            >>> Detector().fit(features, labels).update(novel, ["new"] * len(novel)).classes
            ['c0', 'c1', 'c2', 'new']
        """
        new, earlier = as_embeddings(features, labels).matched_to(self.classes), self.model
        earlier.check_inputs(new.outputs)
        rules, settings, kept = self.calibration, self.settings, earlier.fitted_images
        # Small batches add up to one source, until it has enough images for a threshold.
        is_short = 0 < kept.latest_picks()[1] < rules.images_needed or rules.source_diagnostics()
        refit = kept.joined_by(new, list(earlier.widths), same_source=bool(is_short))
        warn_of(refit.diagnostics)
        if settings.uses_model_head:
            settings = replace(settings, classes=self.classes)
        try:
            fit = self._fit(refit.images, settings, earlier.trained_on, refit.sources)
            if refit.calibration is not None:
                self._calibrate(refit.calibration, fit)
            self._warn_of_calibration(fit)
        except BaseException:  # A refusal half way leaves this detector whole.
            self.model, self.calibration = earlier, rules
            raise
        model = self.model
        model.summary.precision = earlier.summary.precision
        model.summary.training = earlier.summary.training
        digests = torch.cat([kept.digests, model.fitted_images.digests])
        model.fitted_images = replace(model.fitted_images, digests=digests.unique(dim=0))
        return self

    def decide(
        self,
        *,
        alpha: float | None = None,
        coverage: float | None = None,
        max_error: float | None = None,
    ) -> Self:
        """Change the rules that turn scores into decisions. One that is left out stays.

        Args:
            alpha: The share of known images to flag.
            coverage: How often `prediction_set` holds the true class; 0.9 until it is set.
            max_error: The error rate to hold among the images that do not `abstain`.

        Returns:
            The detector.

        Examples:
            >>> detector = Detector().fit(features, labels).decide(coverage=0.95, max_error=0.1)
            >>> bool(detector.score(novel).abstain.all())
            True
        """
        self.calibration.set_rules(alpha=alpha, coverage=coverage, max_error=max_error)
        warn_of(self.calibration.abstain_diagnostics())
        return self

    def diagnostics(self) -> list[Diagnostic]:
        """What still weakens its answers. A saved probe gives the same."""
        calibration = self.calibration
        return [
            *self.model.summary.diagnostics(),
            *calibration.class_diagnostics(),
            *calibration.flag_diagnostics(),
            *calibration.rate_diagnostics(),
            *calibration.abstain_diagnostics(),
        ]

    def forward(self, outputs: Tensor | Outputs) -> Verdicts:
        """Features [N, D], or the backbone's outputs by name, to tensors. Nothing is checked."""
        found = self.model(outputs if isinstance(outputs, Mapping) else {"features": outputs})
        decisions = self.calibration(found)
        return Verdicts(
            score=found.scores[:, 0],
            p_value=decisions.p_value,
            is_ood=decisions.is_ood,
            label=found.label,
            confidence=found.confidence,
            temperature=found.temperature,
            scores=found.scores,
            probabilities=found.probabilities,
            prediction_set=decisions.prediction_set,
            abstain=decisions.abstain,
            map=found.map,
        )

    def verdicts(self, images: Embeddings) -> Verdicts:
        """`forward` on checked inputs, in bounded memory, with the result on the CPU."""
        return self.model.in_chunks(self, images)

    def score(self, features: Features) -> Scores:
        """Score an array or tensor [N, D], or `Embeddings`. A row with a NaN gets an `error`."""
        images = as_embeddings(features)
        found = self.verdicts(images)
        return as_scores(
            found,
            images,
            scorers=list(self.scorers),
            classes=self.classes,
            can_flag=self.calibration.can_flag,
            map_thresholds=self.calibration.thresholds(found.label) if self.model.locates else None,
        )
