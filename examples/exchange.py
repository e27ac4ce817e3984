"""Swap a model's `nn.MultiheadAttention` for an exchange, starting from its weights."""

import torch
from torch import nn

from fastmsa.nn import ExchangeAttention

torch.manual_seed(0)


class Regressor(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.exchange = ExchangeAttention(attention.embed_dim, attention.num_heads, ratio=0.2)
        self.exchange.load_state_dict(attention.state_dict())
        self.head = nn.Linear(attention.embed_dim, 1)

    def forward(self, text, audio):
        # The least attended fifth of the text's tokens get the audio's mean added.
        return self.head((text + self.exchange(text, audio)).mean(1)).squeeze(1)


model = Regressor(nn.MultiheadAttention(32, 4, batch_first=True))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)


def clips(count):
    """The label is in the audio alone, so it reaches the head only through the exchange."""
    labels = torch.randn(count)
    return torch.randn(count, 11, 32), labels[:, None, None] + torch.randn(count, 20, 32), labels


for _ in range(100):
    text, audio, labels = clips(32)
    optimizer.zero_grad()
    nn.functional.mse_loss(model(text, audio), labels).backward()
    optimizer.step()

text, audio, labels = clips(256)
with torch.no_grad():
    exchanged = model.exchange(text, audio, need_weights=True).exchanged
    print("Tokens exchanged in the first clip:", exchanged[0].nonzero().flatten().tolist())
    print(f"Error of always guessing 0: {labels.abs().mean():.2f}")
    print(f"Error on new clips: {(model(text, audio) - labels).abs().mean():.2f}")
