"""Attention from a few queries to many frames, with no frame projected to a key or a value.

W_k is folded into the queries, and W_v is applied after the weighted sum. All heads then attend
to the same frames, as N·H queries of one head as wide as the model.
"""

from torch import Tensor

from fastmsa.functional.attention import Stream, attention
from fastmsa.functional.backend import MAX_HEAD_DIM, use_triton, without_autocast
from fastmsa.functional.linear import Projection, linear, linears
from fastmsa.functional.padding import attention_bias


def fold_queries(x: Tensor, query: Tensor, key: Tensor, heads: int) -> Tensor:
    """(B, N, D) -> (B, N·H, D), whose products with frames are the logits."""
    q = linear(x * (query.shape[0] // heads) ** -0.5, (query, None))
    folded = q.flatten(0, 1).unflatten(1, (heads, -1)).transpose(0, 1) @ key.unflatten(
        0, (heads, -1)
    )
    return folded.transpose(0, 1).reshape(x.shape[0], x.shape[1] * heads, x.shape[2])


def pool(queries: Tensor, frames: Tensor, mask: Tensor | None) -> Tensor:
    """Weighted sums of finite frames, (B, Q, D). Queries of shape (Q, D) serve every sample."""
    logits = frames @ queries.mT  # queries last: they are many, and a softmax runs across them
    if mask is not None:
        logits = logits + attention_bias(mask, logits.dtype).unsqueeze(-1)
    return logits.softmax(1).mT @ frames


def project_pooled(pooled: Tensor, value: Tensor, heads: int) -> Tensor:
    """(B, N·H, D) -> the joined heads, (B, N, H·E)."""
    pooled = pooled.unflatten(1, (-1, heads))
    projected = pooled.flatten(0, 1).transpose(0, 1) @ value.unflatten(0, (heads, -1)).mT
    return projected.transpose(0, 1).reshape(*pooled.shape[:2], value.shape[0])


def pool_with_kernels(
    x: Tensor,
    frames: Tensor,
    mask: Tensor | None,
    weights: tuple[Tensor, Tensor, Tensor, Tensor],
    heads: int,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """`pooled_attention` over G branches: every tensor has that leading axis.

    The weights are multiplied with each other first, which leaves plain projections at both ends.
    """
    branches, batch, tokens, width = x.shape
    query, key, value = [w.reshape(branches * heads, -1, width) for w in weights[:3]]
    head_dim = query.shape[1]
    if width > MAX_HEAD_DIM:  # too wide to be one head, so the frames are projected after all
        pairs = zip((x, frames, frames), weights, strict=False)
        q, k, v = [
            y.flatten(0, 1).unflatten(-1, (heads, head_dim))
            for y in linears([Projection(t, (w, None)) for t, w in pairs], backend=backend)
        ]
        stream = Stream(k, v, None if mask is None else mask.flatten(0, 1))
        return attention(q, [stream], backend=backend).unflatten(0, (branches, batch)), weights[3]

    out = weights[3].mT.reshape(branches * heads, head_dim, width)
    with without_autocast(x):
        scale = (width / head_dim) ** 0.5  # the kernel divides by the root of its own head size
        query_key = (key.mT @ query).view(branches, heads * width, width) * scale
        value_out = (value.mT @ out).view(branches, heads * width, width).mT
    (q,) = linears([Projection(x, (query_key, None))], backend=backend)
    keys = frames.flatten(0, 1).unsqueeze(2)
    stream = Stream(keys, keys, None if mask is None else mask.flatten(0, 1))
    pooled = attention(
        q.view(branches * batch, tokens * heads, 1, width), [stream], backend=backend
    )
    return pooled.view(branches, batch, tokens, heads * width), value_out


def pooled_attention(
    x: Tensor,
    frames: Tensor,
    weights: tuple[Tensor, Tensor, Tensor, Tensor],
    heads: int,
    *,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Multi-head attention from `x`, (B or 1, N, D), to all of `frames`, (B, M, D).

    Args:
        weights: those of the query, key and value maps, (H·E, D), and the output map, (D, H·E).

    Returns:
        A tensor, (B, N, K), and the output weight, (D, K), that is still to be applied to it.
    """
    query, key, value, out = weights
    if use_triton(backend, frames, head_dim=query.shape[0] // heads):
        x = x.expand(frames.shape[0], -1, -1)
        weights = query[None], key[None], value[None], out[None]
        attended, out = pool_with_kernels(x[None], frames[None], None, weights, heads, backend)
        return attended.squeeze(0), out.squeeze(0)
    queries = fold_queries(x, query, key, heads)
    pooled = pool(queries[0] if x.shape[0] == 1 else queries, frames, None)
    return project_pooled(pooled, value, heads), out
