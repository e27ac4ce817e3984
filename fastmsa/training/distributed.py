"""The processes of one run: a single one, or those that `torchrun` started."""

import atexit
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from fastmsa.errors import InputError


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls, device: torch.device) -> "World":
        """Use the process group that exists, or start the one that the environment describes."""
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if not (dist.is_available() and dist.is_initialized()):
            if int(os.environ.get("WORLD_SIZE", 1)) == 1:
                return cls()
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            atexit.register(dist.destroy_process_group)
        return cls(dist.get_rank(), dist.get_world_size())

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def share(self, rows: np.ndarray) -> np.ndarray:
        """This process's part of `rows`. The parts, some maybe empty, hold each row once."""
        return np.array_split(rows, self.size)[self.rank]

    def gather(self, values: np.ndarray) -> list[np.ndarray]:
        """Every process's `values`, in order of rank."""
        parts = [values] * self.size
        if self.size > 1:
            dist.all_gather_object(parts, values)
        return parts

    def on_first[T](self, action: Callable[[], T]) -> T:
        """Run `action` in the first process only; all get its result, or raise its error."""
        if self.size == 1:
            return action()
        outcome: list[Any] = [None, None]
        if self.is_first:
            try:
                outcome[0] = action()
            except (InputError, OSError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]
