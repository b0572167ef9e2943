"""Label queries should attend to the words of a text. The boolean mask is True at padding, as
nn.MultiheadAttention wants it, but scaled_dot_product_attention reads True as "attend", so the
classifier looks at nothing but padding."""

# /// case
# ranks = 1
# expect = ["loss", "data"]
# step = 0
# experiment = true
# source = "https://github.com/InseeFrLab/torchTextClassifiers/pull/92"
# ///

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
VOCAB, LENGTH, WIDTH, CLASSES = 40, 12, 32, 4


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCAB, WIDTH)
        self.positions = nn.Embedding(LENGTH, WIDTH)
        self.labels = nn.Parameter(torch.randn(CLASSES, WIDTH))
        self.key = nn.Linear(WIDTH, WIDTH, bias=False)
        self.value = nn.Linear(WIDTH, WIDTH)
        self.score = nn.Linear(WIDTH, 1, bias=False)

    def forward(self, ids, attention_mask):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))
        queries = self.labels.expand(len(ids), -1, -1)
        mask = (attention_mask == 1 if FIXED else attention_mask == 0)[:, None, :]  # culprit
        read = F.scaled_dot_product_attention(queries, self.key(x), self.value(x), mask)  # culprit
        return self.score(read).squeeze(-1)


def texts(count):
    labels = torch.randint(0, CLASSES, (count,))
    ids = torch.randint(1 + CLASSES, VOCAB, (count, LENGTH))
    ids[torch.arange(count), torch.randint(0, 4, (count,))] = 1 + labels
    real = (torch.arange(LENGTH) < torch.randint(4, LENGTH, (count, 1))).long()
    return ids * real, real, labels


torch.manual_seed(0)
loader = DataLoader(TensorDataset(*texts(960)), batch_size=32, shuffle=True)
model = Classifier()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

model.train()
for ids, attention_mask, labels in loader:
    loss = F.cross_entropy(model(ids, attention_mask), labels)  # culprit
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

model.eval()
with torch.no_grad():
    ids, attention_mask, labels = texts(256)
    accuracy = (model(ids, attention_mask).argmax(-1) == labels).float().mean()
print(f"evidence: accuracy={accuracy.item():.2f}")
