"""Where training runs: the device, and this process's place among those that torchrun started."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from qcompiler.distributed.ranks import Ranks, joined_ranks, messages
from qcompiler.errors import ConfigError


@dataclass(frozen=True)
class World(Ranks):
    """The processes that train one model together."""

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor with its sum over the processes, in one message."""
        if self.size > 1:
            flat = torch.cat([tensor.reshape(-1).float() for tensor in tensors])
            with messages() as distributed:
                distributed.all_reduce(flat)
            for tensor, total in zip(tensors, torch.split(flat, [tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(total.view(tensor.shape))


def find_device(name: object) -> torch.device:
    """ "cpu", "cuda" or "cuda:N". Under torchrun, "cuda" is the GPU of this process's local rank."""
    found = re.fullmatch(r"cpu|(?:cuda|gpu)(?::(\d+))?", str(name).strip().lower())
    if found is None:
        raise ConfigError(f"there is no device '{name}'. Give cpu, cuda or cuda:N.")
    if found[0] == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        why = "torch finds none on this machine" if torch.version.cuda else "this torch is built without CUDA"
        raise ConfigError(f"--device {name} needs a GPU, and {why}. Use --device cpu.")
    index, count = int(found[1] or os.environ.get("LOCAL_RANK", torch.cuda.current_device())), torch.cuda.device_count()
    if index >= count:
        raise ConfigError(f"there is no GPU {index}: this machine has {count}. Start at most one process for each.")
    return torch.device("cuda", index)


@contextlib.contextmanager
def world_of(ranks: Ranks, device_name: object) -> Iterator[World]:
    device = find_device(device_name)
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        yield World(ranks.rank, ranks.size, ranks.group, device)


@contextlib.contextmanager
def joined(device_name: object = "cpu") -> Iterator[World]:
    """The world that torchrun's variables describe, the one that the caller has set up, or else this process alone."""
    with joined_ranks(find_device(device_name).type) as ranks, world_of(ranks, device_name) as world:
        yield world
