"""What the two fusion networks have in common."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from fastmsa.errors import InputError
from fastmsa.functional.backend import without_autocast
from fastmsa.functional.checks import check_choice
from fastmsa.nn.embedding import Widths

MODALITIES = ("text", "audio", "vision")

type Trace = dict[str, Tensor]


class FusionNetwork(nn.Module):
    """Maps a clip's text, audio and vision features to a sentiment score.

    Attributes:
        lead: the modality that guides the others.
        others: the other modalities that the network has.
        max_frames: real frames beyond this many are never read; None if all are.
    """

    head: nn.Linear
    max_frames: int | None = None
    uses_context: bool = False

    def __init__(self, dims: Sequence[Widths | None], lead_setting: str, lead: str) -> None:
        super().__init__()
        self.dims = {
            name: dim
            for name, dim in zip(MODALITIES, dims, strict=True)
            if dim is not None and not (isinstance(dim, Sequence) and set(dim) <= {None})
        }
        self.lead = check_choice(lead_setting, lead, MODALITIES)
        if lead not in self.dims:
            raise InputError(f"{lead_setting}={lead!r} needs {lead}, but {lead}_dim is None")
        self.others = [name for name in self.dims if name != lead]

    def _check_given(self, frames: dict[str, Tensor | None], source: int) -> None:
        """A forgotten modality must not pass for one with no frames."""
        for name, dim in self.dims.items():
            lacks = isinstance(dim, Sequence) and 0 <= source < len(dim) and dim[source] is None
            if frames[name] is None and not lacks:
                raise InputError(
                    f"{name} is missing, but the model was built with {name}_dim={dim}"
                )

    def _score(self, features: Tensor, trace: Trace | None) -> Tensor:
        if trace is not None:
            trace["representation/fused"] = features
        with without_autocast(features):  # bf16 would round a score near 3 to steps of 0.016
            return self.head(features.to(self.head.weight.dtype)).squeeze(-1)

    def explain(self, *inputs: Any, **named_inputs: Any) -> Trace:
        """The score of `forward`'s inputs, with representations, attention, gates and exchanges."""
        trace: Trace = {}
        trace["score"] = self(*inputs, **named_inputs, trace=trace)
        return trace
