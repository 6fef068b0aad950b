"""What readers and pipelines need of an `Encoder`, which they cannot import, as it imports them."""

from pathlib import Path
from typing import Protocol

from torch import Tensor

from tau_probe.backbones.spec import BackboneSpec
from tau_probe.core.embeddings import Outputs
from tau_probe.runtime.runner import Runner
from tau_probe.runtime.settings import Runtime


class EncoderLike(Protocol):
    spec: BackboneSpec
    runtime: Runtime
    cache_folder: Path | None

    def build_graph(self) -> None: ...

    def description(self, *, patches: bool = False) -> str: ...

    def frozen_runner(self) -> Runner: ...

    def through_head(self, frozen: Outputs) -> dict[str, Tensor]: ...
