"""HTRN's gated dual cross-attention (its equations 3 to 5)."""

from torch import Tensor

from fastmsa.functional.attention import Stream, attention
from fastmsa.functional.checks import Arguments


def gated_dual_attention(
    q: Tensor,
    k_a: Tensor,
    v_a: Tensor,
    k_v: Tensor,
    v_v: Tensor,
    gate_a: Tensor | None = None,
    gate_v: Tensor | None = None,
    *,
    out_weight: Tensor | None = None,
    out_bias: Tensor | None = None,
    residual: Tensor | None = None,
    mask_a: Tensor | None = None,
    mask_v: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """σ(gate_a)·Attn(q, k_a, v_a) + σ(gate_v)·Attn(q, k_v, v_v), then projection and residual.

    Args:
        q: (B, H, N, E), with any strides, as are the keys and values.
        k_a, v_a: (B, H, A, E).
        k_v, v_v: (B, H, V, E).
        gate_a, gate_v: logits, (B, N) or (B, N, 1). None weighs 1.
        out_weight, out_bias: (D, H·E) and (D,), a linear map of the joined heads.
        residual: (B, N, D).
        mask_a, mask_v: (B, A) and (B, V), true for real keys. A stream with none adds zero.

    Returns:
        (B, N, D).
    """
    arguments = Arguments("q", q, "B H N E", **{"1": 1})
    streams = []
    for name, k, v, gate, mask in (
        ("a", k_a, v_a, gate_a, mask_a),
        ("v", k_v, v_v, gate_v, mask_v),
    ):
        length = name.upper()
        arguments.floats(f"k_{name}", k, f"B H {length} E")
        arguments.floats(f"v_{name}", v, f"B H {length} E")
        arguments.mask(f"mask_{name}", mask, f"B {length}")
        if gate is not None:
            column = isinstance(gate, Tensor) and gate.ndim == 3
            arguments.floats(f"gate_{name}", gate, "B N 1" if column else "B N", any_float=True)
            gate = gate.squeeze(2) if column else gate
        streams.append(Stream(k.transpose(1, 2), v.transpose(1, 2), mask, gate))
    arguments.output(out_weight, out_bias, residual)
    out = None if out_weight is None else (out_weight, out_bias)
    return attention(q.transpose(1, 2), streams, out, residual, backend=backend)
