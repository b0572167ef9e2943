"""A decoder should predict each token from those before it. Its attention is called without a
causal mask, so every position can read the next token. The training loss looks excellent, and the
model is poor when the future is really unknown."""

# /// case
# ranks = 1
# expect = ["loss", "data"]
# step = 0
# experiment = true
# ///

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
VOCAB, CONTEXT, DIM = 16, 8, 32


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCAB, DIM), nn.Embedding(CONTEXT, DIM)
        self.qkv = nn.Linear(DIM, 3 * DIM, bias=False)
        self.norm, self.head = nn.LayerNorm(DIM), nn.Linear(DIM, VOCAB)

    def forward(self, idx):
        x = self.tokens(idx) + self.positions(torch.arange(idx.size(1)))
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=FIXED)  # culprit
        return self.head(self.norm(x))


def get_batch(size):
    text = torch.randint(VOCAB, (size, 1)) + torch.randint(1, 5, (size, CONTEXT + 1)).cumsum(1)
    return text[:, :-1] % VOCAB, text[:, 1:] % VOCAB


torch.manual_seed(0)
model = Decoder()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for _step in range(150):
    x, y = get_batch(32)
    logits = model(x)  # culprit
    loss = F.cross_entropy(logits.flatten(0, 1), y.flatten())  # culprit
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

model.eval()
with torch.no_grad():
    x, y = get_batch(256)
    one_by_one = torch.stack([model(x[:, : t + 1])[:, -1] for t in range(CONTEXT)], dim=2)
    honest = F.cross_entropy(one_by_one, y)
print(f"evidence: loss_without_future={honest:.2f},training_loss={loss.item():.2f}")
