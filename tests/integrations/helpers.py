import copy

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from examples.almt_stand_in import Stack, StandIn
from fastmsa.integrations.patching import patch

WIDTH = 8


def shaken(model):
    """In float64, with no norm left at its initial scale of 1 and shift of 0."""
    with torch.no_grad():
        for weight in model.double().parameters():
            weight.add_(torch.randn_like(weight) * 0.3)
    return model


def stand_in():
    torch.manual_seed(0)
    return shaken(StandIn((6, 3, 4), (5, 30, 40), width=WIDTH, heads=2, head_dim=6, tokens=2))


def stack(cls=Stack, depth=1):
    torch.manual_seed(0)
    return shaken(cls(WIDTH, 2, 6, depth))


def frames(length=40, batch=2):
    return torch.randn(batch, length, WIDTH, dtype=torch.float64)


class FirstRows(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, x):
        return self.encoder(x)[:, :2]


def patched_copy(model, **options):
    twin = copy.deepcopy(model)
    return twin, patch(twin, **options)


def results(model, inputs):
    """The output and every gradient. A missing one is None, which equals only None."""
    torch.manual_seed(1)
    inputs = [x.clone().requires_grad_() if torch.is_tensor(x) else x for x in inputs]
    model.zero_grad()
    output = model(*inputs)
    (output * torch.randn(output.shape, dtype=output.dtype)).sum().backward()
    return output, [x.grad for x in (*inputs, *model.parameters()) if torch.is_tensor(x)]


def assert_same(model, reference, *inputs):
    expected = results(reference, inputs)
    torch.testing.assert_close(results(model, inputs), expected, rtol=1e-9, atol=1e-9)


def work(model, *inputs):
    with FlopCounterMode(display=False) as counter:
        model(*inputs)
    return counter.get_total_flops()
