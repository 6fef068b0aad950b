"""Classes by name, with settings as constructor arguments: `knn:k=5` is `KNN(k=5)`."""

import inspect
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Generic, TypeVar, get_type_hints

from .errors import TauProbeError

Made = TypeVar("Made")


class Registry(dict[str, type[Made]], Generic[Made]):
    def __init__(self, base: type[Made], kinds: dict[str, type[Made]]) -> None:
        super().__init__(kinds)
        self._base, self._noun = base, base.__name__.lower()

    def register(self, name: str, kind: type[Made]) -> None:
        if not (isinstance(kind, type) and issubclass(kind, self._base)):
            raise TauProbeError(f"Register a subclass of {self._base.__name__}, not {kind!r}.")
        # A notebook cell that runs twice makes a new class of the same name.
        taken = self.get(name, kind).__qualname__ != kind.__qualname__
        if taken or not re.fullmatch(r"[A-Za-z][\w-]*", name):
            raise TauProbeError(f"The name {name!r} is taken, or is not letters, digits, - and _.")
        self[name] = kind

    def name_of(self, kind: type[Made]) -> str:
        return next((name for name, each in self.items() if each is kind), kind.__name__)

    def build(self, given: str | Made) -> Made:
        if isinstance(given, self._base):
            return given
        name, *settings = (part.strip() for part in re.split("[:,]", str(given)))
        if name not in self:
            raise TauProbeError(f"Unknown {self._noun} {name!r}. Choose from {', '.join(self)}.")
        return self[name](**dict(_setting(name, self[name], text) for text in settings))

    def build_all(self, given: str | Made | Iterable[str | Made]) -> list[Made]:
        listed = given if isinstance(given, Iterable) else [given]
        each = split_names(given) if isinstance(given, str) else dict.fromkeys(listed)
        return [self.build(entry) for entry in each or [""]]


def split_names(text: str) -> list[str]:
    """`knn:k=5,centred=true,fre` names two: a comma before `key=` goes on with the settings."""
    return list(dict.fromkeys(filter(None, map(str.strip, re.split(r",(?!\s*\w+=)", text)))))


def settings_of(made: object) -> dict[str, Any]:
    """The constructor's arguments, which an instance keeps as attributes of the same names."""
    try:
        return {name: getattr(made, name) for name in _parameters(type(made))}
    except AttributeError as error:
        raise TauProbeError(
            f"Keep each constructor argument as an attribute of the same name: {error}."
        ) from error


def _parameters(kind: type) -> list[str]:
    every = inspect.signature(kind).parameters.values()
    return [p.name for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _setting(name: str, kind: Any, text: str) -> tuple[str, Any]:
    from pydantic import TypeAdapter, ValidationError

    key, _, value = (part.strip() for part in text.partition("="))
    if key not in (known := _parameters(kind)):
        raise TauProbeError(f"{name} has no setting {key!r}. It has {', '.join(known) or 'none'}.")
    with suppress(ValueError):
        value = json.loads(value)
    try:
        return key, TypeAdapter(get_type_hints(kind.__init__).get(key, Any)).validate_python(value)
    except ValidationError as error:
        raise TauProbeError(f"{name}:{text}: {error.errors()[0]['msg']}.") from error
