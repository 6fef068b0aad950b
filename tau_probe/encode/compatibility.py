"""Whether stored features may be used with a backbone."""

from typing import Any

from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.backbones.spec import BackboneSpec
from tau_probe.core.arguments import argument
from tau_probe.core.errors import TauProbeError, warn

# Of a window's width, at either end: the margin that a learned window is given there.
_WINDOW_TOLERANCE = 1 / 8


def check_same_backbone(
    expected: BackboneSpec | None, described: dict[str, Any] | None, what: str
) -> None:
    """Refuse features from another backbone. Warn if only the framing or the window differs."""
    if expected is None or not described or described == expected.to_json():
        return
    other = BackboneSpec.from_json(described)
    ours, theirs = expected.preprocessing, other.preprocessing
    if difference := expected.differs_from(other) or _preprocessing_difference(ours, theirs):
        raise TauProbeError(
            f"{what} came from {other.title}, with {difference} than this backbone, "
            f"{expected.title}. Embed the images again with this one, as "
            "`tau-probe embed --backbone PROBE` does."
        )
    if ours.framing != theirs.framing:
        warn(
            f"{what} came from {argument('resize', theirs.framing)}, but this backbone uses "
            f"{argument('resize', ours.framing)}, so scores may be too high. Embed again with that."
        )
    if ours.window != theirs.window:
        warn(
            f"{what} came from {_window(theirs)}, but this backbone has {_window(ours)}, which "
            "moves the scores of images of more than 8 bits. Embed again with this backbone, as "
            "`tau-probe embed --backbone PROBE` does."
        )


def _preprocessing_difference(ours: Preprocessing, theirs: Preprocessing) -> str | None:
    if ours.bands != theirs.bands:
        return "other bands"
    if ours.framing == theirs.framing and _geometry(ours) != _geometry(theirs):
        return "other resizing"
    if ours.window and theirs.window:
        allowed = _WINDOW_TOLERANCE * (ours.window[1] - ours.window[0])
        if any(abs(a - b) > allowed for a, b in zip(ours.window, theirs.window, strict=True)):
            return f"another window ({_window(theirs)}, not {_window(ours)})"
    return None


def _geometry(settings: Preprocessing) -> tuple[object, ...]:
    return settings.mode, settings.resize, settings.multiple


def _window(settings: Preprocessing) -> str:
    if settings.window is None:
        return "no window"
    low, high = settings.window
    return f"the window {low:g} to {high:g}"
