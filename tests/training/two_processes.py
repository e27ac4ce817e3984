"""What each of two processes does in test_processes.py."""

import sys
from pathlib import Path

import torch

from fastmsa.training.run import train
from tests.training.helpers import TINY, dataset, epoch_gradients, trainer


def measure(encoder):
    """17 clips in steps of 8 leave one process without a clip in the last step."""
    options = {"text_encoder": encoder, "lr": 0, "batch_size": 4, "accumulation": 2}
    single = trainer("amte", dataset(17), **options)
    joint = trainer("htrn", [dataset(9), dataset(5, audio=2)], **options)
    rows = []
    with single.model.network.register_forward_hook(lambda _, __, out: rows.append(len(out))):
        scores = torch.from_numpy(single.predict("test")["data"])
    results = {"single": epoch_gradients(single), "joint": epoch_gradients(joint), "scores": scores}
    return results, sum(rows)


if __name__ == "__main__":
    root, encoder = Path(sys.argv[1]), sys.argv[2]
    results = measure(encoder)
    metrics = train("htrn", dataset(), root / "run", text_encoder=encoder, **TINY)
    torch.save((*results, metrics), root / f"rank-{torch.distributed.get_rank()}.pt")
