"""The model of verified.py. It is in a file of its own, as in most projects."""

import torch.nn.functional as F
from torch import nn

VOCABULARY = 32


class Decoder(nn.Module):
    def __init__(self, is_causal):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, 16)
        self.attention = Attention(is_causal)
        self.head = nn.Linear(16, VOCABULARY)

    def forward(self, ids):
        x = self.tokens(ids)
        return self.head(x + self.attention(x))


class Attention(nn.Module):
    def __init__(self, is_causal):
        super().__init__()
        self.qkv = nn.Linear(16, 48)
        self.is_causal = is_causal

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        return F.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal)
