"""The state of an unfinished training run, as one safetensors file."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import nn

from tau_probe.core.errors import warn
from tau_probe.core.files import replacing
from . import distributed

History = list[dict[str, Any]]  # one record an epoch


@dataclass(frozen=True)
class Checkpoint:
    """`key` identifies the run's settings and data; another run's file is set aside for it."""

    path: Path
    key: str

    def save(self, model: nn.Module, optimiser: torch.optim.Optimizer, history: History) -> None:
        tensors = {f"model/{name}": value for name, value in model.state_dict().items()}
        for index, state in optimiser.state_dict()["state"].items():
            tensors |= {f"{index}/{name}": value for name, value in state.items()}
        copies = {name: value.cpu().contiguous().clone() for name, value in tensors.items()}
        self._set_aside_another()  # It may be training at the same time.
        with replacing(self.path) as scratch:
            scratch.write_bytes(save(copies, {"key": self.key, "history": json.dumps(history)}))

    def restore(self, model: nn.Module, optimiser: torch.optim.Optimizer) -> History:
        """Load the saved state and return its history. Empty if there is nothing to resume."""
        distributed.from_leader(self._claim)
        if not self.path.exists():
            return []
        groups: dict[str, dict[str, torch.Tensor]] = {}
        try:
            with safe_open(self.path, "pt") as file:
                if file.metadata()["key"] != self.key:  # Another run has just written it.
                    return []
                history = json.loads(file.metadata()["history"])
                for stored in file.keys():  # noqa: SIM118
                    group, _, name = stored.partition("/")
                    groups.setdefault(group, {})[name] = file.get_tensor(stored).clone()
        except (SafetensorError, KeyError, TypeError, ValueError):
            warn(f"{self.path} is damaged, so training starts again.")
            return []
        model.load_state_dict(groups.pop("model"))
        state = {int(index): values for index, values in groups.items()}
        for index, values in state.items():  # A fused optimiser needs its weight's memory layout.
            weight = optimiser.param_groups[0]["params"][index]
            values |= {k: torch.empty_like(weight).copy_(v) for k, v in values.items() if v.ndim}
        optimiser.load_state_dict({**optimiser.state_dict(), "state": state})
        return history

    def _claim(self) -> None:
        """Leave this run's own state at `path`, or none."""
        if kept := self._set_aside_another():
            warn(
                f"{self.path} is from other settings or images. It is kept as {kept.name}, and "
                "resumes if that training is run again."
            )
        if not self.path.exists() and self._aside(self.key).exists():
            os.replace(self._aside(self.key), self.path)

    def _set_aside_another(self) -> Path | None:
        try:
            with safe_open(self.path, "pt") as file:
                key = file.metadata()["key"]
        except (FileNotFoundError, SafetensorError, KeyError, TypeError):
            return None
        if key == self.key:
            return None
        os.replace(self.path, self._aside(key))
        return self._aside(key)

    def _aside(self, key: str) -> Path:
        digest = hashlib.sha256(key.encode()).hexdigest()
        return self.path.with_name(f"{self.path.name}-{digest[:16]}")
