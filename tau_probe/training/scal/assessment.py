"""What each round records about its model."""

import os
from typing import Any

from tau_probe.active.query import Query
from tau_probe.core import metrics
from tau_probe.core.arguments import argument
from tau_probe.core.embeddings import JUNK, Embeddings
from tau_probe.core.errors import TauProbeError, some, warn
from tau_probe.core.files import PathLike
from tau_probe.data.input_types import named_sets
from tau_probe.data.sources import Source
from tau_probe.detect.diagnostics import warn_of
from tau_probe.detect.evaluation import classification_metrics
from tau_probe.detect.leaks import without_copies
from tau_probe.encode.encoder import Encoder
from tau_probe.probe.probe import Probe
from tau_probe.training.image_set import AnySet
from tau_probe.training.trainer import Trainer
from . import shifts


class Assessment:
    """Holds the test, OOD and shifted images, which nothing is ever fitted or chosen by."""

    def __init__(
        self,
        trainer: Trainer,
        test: Any,
        ood: Any,
        shift: Any,
        root: PathLike | None,
        fps: float | None,
    ) -> None:
        def loaded(data: Any, role: str) -> AnySet:
            labelled = role != "ood"
            items = [
                i for i in Source(data, labelled=labelled, root=root, fps=fps) if i.label != JUNK
            ]
            if labelled and not all(item.label for item in items):
                raise TauProbeError(f"Every image in {argument(role)} needs a label.")
            if not len(images := trainer.load(items)):
                raise TauProbeError(f"{argument(role)} has no readable images.")
            return images

        if test is None and (ood or shift not in (None, "none")):
            raise TauProbeError(
                f"{argument('ood')} and {argument('shift')} are compared with known images: "
                f"add {argument('test')}."
            )
        self.test = None if test is None else loaded(test, "test")
        self._ood = {name: loaded(data, "ood") for name, data in named_sets(ood).items()}
        self._count = trainer.recipe.shift_images
        self.shifted: list[shifts.Shifted] = []
        self._source: str | None = None
        if self.test is None or shift == "none":
            return
        if shift is None and not shifts.can_generate():
            warn(
                "Nothing is recorded under shift: install the `shift` extra, or pass "
                f"{argument('shift')}."
            )
        elif shift in (None, "generated"):
            self._source = "generated"
        elif isinstance(shift, str | os.PathLike) and shifts.is_official(os.fspath(shift)):
            self._source = "CIFAR-10-C"
            self.shifted += shifts.official(os.fspath(shift), self._count, trainer)
        else:
            self._source = "given"
            self.shifted += (
                shifts.Shifted(name, 0, loaded(data, "shift"))
                for name, data in named_sets(shift).items()
            )
        known = set(self.test.about.labels)
        if unknown := {x for s in self.shifted for x in s.images.about.labels if x not in known}:
            names = some(sorted(filter(None, unknown)))
            raise TauProbeError(
                f"The shifted data has classes that {argument('test')} lacks: {names}."
            )

    def record(self, probe: Probe, query: Query, query_encoder: Encoder) -> dict[str, Any]:
        if self.test is None:
            return {}
        detector, encoder = probe.detector, probe.encoder
        assert encoder is not None
        test = self.test.embed(encoder)
        test, diagnostics = without_copies(detector.model.fitted_images, test, "test")
        warn_of(diagnostics)
        record: dict[str, Any] = classification_metrics(detector.model, test)
        record["flagged"] = (
            float(detector.score(test).is_ood.mean()) if detector.calibration.can_flag else None
        )
        if self._ood:
            known = test if query_encoder is encoder else self.test.embed(query_encoder)
            record["auroc"] = {
                name: _auroc(query, known, images.embed(query_encoder))
                for name, images in self._ood.items()
            }
        if self._source == "generated" and not self.shifted:
            self.shifted += shifts.generated(self.test, self._count, seed=0)
        cases: list[dict[str, Any]] = [
            {
                "type": s.kind,
                "severity": s.severity,
                **classification_metrics(detector.model, s.images.embed(encoder)),
            }
            for s in self.shifted
        ]
        if headline := [
            case for case in cases if case["severity"] in (0, shifts.HEADLINE_SEVERITY)
        ]:
            for name in ("accuracy", "ece", "nll"):
                record[f"shift_{name}"] = sum(case[name] for case in headline) / len(headline)
            record |= {"shift_source": self._source, "shifts": cases}
        return record


def _auroc(query: Query, known: Embeddings, other: Embeddings) -> float:
    return metrics.auroc(query.own_score(known).numpy(), query.own_score(other).numpy())
