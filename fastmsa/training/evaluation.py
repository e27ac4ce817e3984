"""Predictions for a whole split."""

import numpy as np
import torch

from fastmsa.errors import InputError
from fastmsa.training.distributed import World
from fastmsa.training.examples import Examples, Request, in_batches, prefetch


@torch.no_grad()
def predict_examples(examples: Examples, batch_size: int, world: World | None = None) -> np.ndarray:
    """Scores (N,) in the clips' order. Each clip is computed by exactly one process of `world`."""
    world = world or World()
    model = examples.model.eval()
    own = examples.subset(world.share(np.arange(len(examples)))).encoded(batch_size)
    # Clips of like length go together, so that one long clip pads few others.
    frames = [pool.lengths_of(table) for pool, table in own.streams.values()]
    order = np.argsort(np.sum(frames, axis=0), kind="stable")
    scores = np.empty(len(own), dtype=np.float32)
    with examples.hardware.autocast():
        batches = prefetch(Request(own, rows) for rows in in_batches(order, batch_size))
        parts = [model(**batch.inputs, source=batch.source) for batch in batches]
    if parts:
        scores[order] = torch.cat(parts).float().cpu().numpy()
    scores = np.concatenate(world.gather(scores))
    if len(broken := np.flatnonzero(~np.isfinite(scores))):
        first = ", ".join(examples.ids[row] for row in broken[:5])
        raise InputError(f"{len(broken)} predictions are not finite, among them those of {first}")
    return scores
