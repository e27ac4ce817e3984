"""The papers' ablations: per model and study, each variant's name and settings."""

from itertools import combinations
from typing import Any

type Study = dict[str, dict[str, Any]]


def _network(**keywords: Any) -> dict[str, Any]:
    return {"network": keywords}


_WITHOUT: Study = {f"without-{name}": {"without": [name]} for name in ("audio", "vision")}

STUDIES: dict[str, dict[str, Study]] = {
    "amte": {
        "fusion": {  # Table 3
            name: _network(fusion=name)
            for name in ("exchange", "add", "concat", "cross_attention", "low_rank")
        },
        "modalities": {  # Table 4
            **{
                f"{name}-dominant": _network(dominant=name)
                for name in ("text", "audio", "vision", "hyper")
            },
            **_WITHOUT,
        },
        "modules": {  # Table 5
            "full": {},
            "without-hyper-modal": _network(hyper_modal=False),
            "without-cross-modal": _network(cross_modal=False),
            "without-context": _network(context=False),
        },
        # Figure 5. Of 8 tokens these exchange 0 to 6; ratios in between would repeat a row.
        "ratio": {
            f"ratio-{ratio}": _network(ratio=ratio) for ratio in (0.0, 0.1, 0.2, 0.4, 0.6, 0.8, 1.0)
        },
        "depth": {f"depth-{depth}": _network(depth=depth) for depth in range(1, 6)},
    },
    "htrn": {
        "modalities": {  # Table 7
            **{f"{name}-guided": _network(guide=name) for name in ("text", "audio", "vision")},
            **_WITHOUT,
        },
        "scales": {  # Table 8
            "scales-" + "-".join(map(str, scales)): _network(scales=list(scales))
            for count in (1, 2, 3)
            for scales in combinations(range(3), count)
        },
        "insertion": {  # Table 9
            name: _network(insertion=name) for name in ("interval", "front", "end", "none")
        },
    },
}


def modalities_needed(variant: dict[str, Any]) -> set[str]:
    """What the data must hold for this variant to mean what its name says."""
    network = variant.get("network", {})
    named = {network.get("dominant"), network.get("guide"), *variant.get("without", ())}
    return named & {"audio", "vision"}
