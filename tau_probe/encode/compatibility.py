"""Whether stored features may be used with a backbone."""

from typing import Any

from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.backbones.spec import BackboneSpec
from tau_probe.core.errors import TauProbeError, warn

_WINDOW_TOLERANCE = 1 / 8  # of its width, at either end


def check_same_backbone(
    expected: BackboneSpec | None, described: dict[str, Any] | None, what: str
) -> None:
    """Refuse features that mean something else, and warn of those that are only shifted."""
    if expected is None or not described or described == expected.to_json():
        return
    other = BackboneSpec.from_json(described)
    ours, theirs = expected.preprocessing, other.preprocessing
    if difference := expected.differs_from(other) or _other_picture(ours, theirs):
        raise TauProbeError(
            f"{what} came from {other.title}, with {difference} than this backbone, "
            f"{expected.title}. Embed the images again with this one, as `embed --backbone PROBE` "
            "does."
        )
    if ours.framing != theirs.framing:
        warn(
            f"{what} came from --resize {theirs.framing}, but this backbone uses --resize "
            f"{ours.framing}, so scores may be too high. Embed again with --resize {ours.framing}."
        )
    if ours.window != theirs.window:
        warn(
            f"{what} came from {_window(theirs)}, but this backbone has {_window(ours)}, which "
            "moves the scores of images of more than 8 bits. Embed again with --backbone PROBE."
        )


def _other_picture(ours: Preprocessing, theirs: Preprocessing) -> str | None:
    if ours.bands != theirs.bands:
        return "other --bands"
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
    return "--window {:g},{:g}".format(*settings.window) if settings.window else "no --window"
