"""Whether stored features may be used with a backbone."""

from typing import Any

from tau_probe.backbones.preprocessing import Preprocessing
from tau_probe.backbones.spec import BackboneSpec
from tau_probe.core.arguments import argument
from tau_probe.core.errors import TauProbeError


def check_same_backbone(
    expected: BackboneSpec | None, described: dict[str, Any] | None, what: str
) -> None:
    """Refuse features from another backbone, or from images that it saw in another way."""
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


def _preprocessing_difference(ours: Preprocessing, theirs: Preprocessing) -> str | None:
    if ours.bands != theirs.bands:
        return "other bands"
    if ours.framing != theirs.framing:
        given, wanted = (argument("resize", each.framing) for each in (theirs, ours))
        return f"other resizing ({given}, not {wanted})"
    if _geometry(ours) != _geometry(theirs):
        return "other resizing"
    if ours.window != theirs.window:
        return f"another window ({_window(theirs)}, not {_window(ours)})"
    return None


def _geometry(settings: Preprocessing) -> tuple[object, ...]:
    return settings.mode, settings.resize, settings.multiple


def _window(settings: Preprocessing) -> str:
    return "none" if settings.window is None else "{:g} to {:g}".format(*settings.window)
