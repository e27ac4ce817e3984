"""Patch an ALMT-family model, and keep its optimizer and its checkpoints."""

import copy

import torch
from almt_stand_in import StandIn  # in your code: the model that you already have

import fastmsa

torch.manual_seed(0)
model = StandIn()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
unpatched = copy.deepcopy(model)
inputs, labels = model.random_inputs(batch=2), torch.randn(2, 1)

print(fastmsa.patch(model, inputs))  # the example inputs are optional

for _ in range(3):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(*inputs), labels).backward()
    optimizer.step()

unpatched.load_state_dict(model.state_dict())
torch.testing.assert_close(model(*inputs), unpatched(*inputs))
print("The unpatched model gives the same scores from the patched model's checkpoint.")
