"""The requests and replies, as the OpenAPI schema describes them."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

_BINARY = {"type": "string", "format": "binary"}
_FORM = {"type": "object", "properties": {"image": _BINARY}, "required": ["image"]}
# The body is read as a stream, so FastAPI cannot work this out.
IMAGE_BODY = {
    "required": True,
    "content": {
        "application/octet-stream": {"schema": _BINARY},
        "multipart/form-data": {"schema": _FORM},
    },
}


class Score(BaseModel):
    """The columns of scores.csv. Each further scorer adds one, under its own name."""

    model_config = ConfigDict(extra="allow")

    path: str = Field(description="Empty: the image came as pixels.")
    score: float = Field(description="Higher is more unfamiliar.")
    p_value: float | None = Field(description="The share of known images that score as high.")
    is_ood: bool | None = Field(description="Null if the probe has no threshold.")
    label: str | None
    confidence: float | None
    error: str = Field(description="Empty: an image that cannot be scored gets 422.")
    nearest_known: str
    group: int | None = Field(description="Null: groups are found in a whole pool.")
    temperature: float | None = Field(None, description="With a TaU scorer.")
    prediction_set: list[str] | None = Field(None, description="With `coverage`.")
    abstain: bool | None = Field(None, description="With `max_error`.")
    probabilities: dict[str, float] | None = Field(None, description="With `probabilities`.")
    box: list[int] | None = Field(None, description="Left, top, right and bottom of a defect.")
    map: list[list[float]] | None = Field(None, description="A value for each patch, by row.")
    map_threshold: float | None = Field(None, description="The map is flagged above this.")
    drift: bool | None = Field(description="Of the named stream, or else of all the traffic.")
    fingerprint: str = Field(description="Of the probe that gave this answer.")


class Health(BaseModel):
    """A caller who may not use the service gets only `status`."""

    status: Literal["ok", "degraded"]
    fingerprint: str | None = None
    drift: bool | None = None
    problems: dict[str, str] = {}


class Refusal(BaseModel):
    error: str


_REFUSALS = {
    401: "The token is missing or wrong.",
    403: "The service has no token, and the request is not from this machine's programs.",
    408: "The body came too slowly.",
    413: "The body or the image is over its limit.",
    422: "The image or a parameter cannot be used.",
    500: "Scoring failed.",
    503: "The queue is full.",
}
SCORE_REPLIES: dict[int | str, dict[str, Any]] = {
    200: {"model": Score},
    **{status: {"model": Refusal, "description": text} for status, text in _REFUSALS.items()},
}
