"""The base of every module that is fitted and then stored in a probe."""

import torch
from torch import nn

from .embeddings import Outputs


class FittedModule(nn.Module):
    """A module whose state is tensors of shapes that only fitting decides."""

    def __init__(self, *buffers: str) -> None:
        super().__init__()
        for name in buffers:
            self.register_buffer(name, torch.empty(0))

    def restore(self, tensors: Outputs) -> None:
        """Like `load_state_dict`, but each tensor takes the stored shape."""
        for name, value in self.state_dict(keep_vars=True).items():
            owner, _, leaf = name.rpartition(".")
            stored = tensors[name]
            if isinstance(value, nn.Parameter):
                stored = nn.Parameter(stored)
            setattr(self.get_submodule(owner), leaf, stored)
