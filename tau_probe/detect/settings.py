"""The options of a fit. Every caller passes them through, and a saved probe keeps them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict

from tau_probe.core.arguments import argument
from tau_probe.core.errors import require

ClassifierChoice = Literal["linear", "model"]


class DetectorOptions(TypedDict, total=False):
    """How a detector is fitted.

    Attributes:
        classifier: `linear`, the default, fits one on the features. `model` keeps the backbone's
            own, and reads its `logits`.
        classes: With `classifier="model"`, the model's class names in its order. Without them,
            they are matched from the labels.
        per_class: Hold `alpha` and `coverage` within each class.
        keep_strays: Fit on images that seem to belong to no class too.
        seed: The source of every random choice. The default is 0.
    """

    classifier: ClassifierChoice
    classes: Sequence[str] | None
    per_class: bool
    keep_strays: bool
    seed: int


@dataclass(frozen=True)
class FitSettings:
    """`DetectorOptions`, checked and with their defaults."""

    classifier: ClassifierChoice = "linear"
    classes: Sequence[str] | None = None
    per_class: bool = False
    keep_strays: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        require(
            self.classifier in ("linear", "model"), "The classifier must be `linear` or `model`."
        )
        if self.classes is not None:
            require(
                self.uses_model_head,
                f"{argument('classes')} names the outputs of your own model, so it needs "
                f"{argument('classifier', 'model')}.",
            )
            object.__setattr__(self, "classes", class_names(self.classes))

    @property
    def uses_model_head(self) -> bool:
        return self.classifier == "model"


def class_names(given: str | Sequence[str]) -> list[str]:
    """From a list, or from names joined by commas."""
    if isinstance(given, str):
        return [name.strip() for name in given.split(",")]
    return [str(name) for name in given]
