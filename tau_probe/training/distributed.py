"""Training in several processes under torchrun. With one process, each function does nothing."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

# Long, as the other processes wait while the first one evaluates and queries.
_TIMEOUT = timedelta(hours=6)


def world() -> int:
    """The number of processes."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world() > 1 else 0


@contextmanager
def joined(device: torch.device) -> Iterator[torch.device]:
    """Join torchrun's group if there is one, and give this process its own GPU."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or dist.is_initialized():
        yield device
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=_TIMEOUT)
    try:
        yield device
    finally:
        dist.destroy_process_group()


def gather(local: Tensor) -> Tensor:
    """Every process's rows, joined. Gradients flow back to this process's rows only."""
    if world() == 1:
        return local
    parts = [torch.empty_like(local.contiguous()) for _ in range(world())]
    dist.all_gather(parts, local.detach().contiguous())
    if local.requires_grad:
        # The processes' gradients are averaged, and these need to be summed.
        parts[rank()] = local.detach() + world() * (local - local.detach())
    return torch.cat(parts)


def mean(value: Tensor) -> Tensor:
    return gather(value.detach()[None]).mean(0)


def from_leader(work: Callable[[], Any]) -> Any:
    """Run `work` in the first process only, and give all of them its JSON result."""
    if world() == 1:
        return work()
    message = json.dumps(work()).encode() if rank() == 0 else b""
    length = torch.tensor(len(message))
    dist.broadcast(length, 0)
    content = torch.frombuffer(bytearray(message.ljust(int(length))), dtype=torch.uint8)
    dist.broadcast(content, 0)
    return json.loads(content.numpy().tobytes())
