"""Train HTRN in a loop of your own, on generated clips. A GPU replays each step as a CUDA graph."""

import torch

import fastmsa
from fastmsa.training.captured import CapturedStep

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
widths = {"text": 16, "audio": 5, "vision": 8}
model = fastmsa.HTRN(*widths.values(), width=32, heads=2, head_dim=16).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, fused=True)


def clips(count, longest=12):
    """Padded features, their masks (true for a real frame), and labels that need all three."""
    parts, inputs = torch.rand(len(widths), count) * 2 - 1, {}
    for (name, width), part in zip(widths.items(), parts, strict=True):
        inputs[name] = part[:, None, None] + 0.3 * torch.randn(count, longest, width)
        inputs[f"{name}_mask"] = torch.arange(longest) < torch.randint(4, longest + 1, (count, 1))
    return inputs, parts.sum(0)


def train_step(labels, **inputs):
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        loss = torch.nn.functional.mse_loss(model(**inputs), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


step = CapturedStep(train_step, optimizer)  # it also moves each batch to the device
for _ in range(100):
    inputs, labels = clips(32)
    step(labels=labels, **inputs)

model.eval()
inputs, labels = clips(256)
with torch.no_grad():
    scores = model(**{name: x.to(device) for name, x in inputs.items()}).cpu()
print(f"Error of always guessing 0: {labels.abs().mean():.2f}")
print(f"Error on new clips: {(scores - labels).abs().mean():.2f}")
