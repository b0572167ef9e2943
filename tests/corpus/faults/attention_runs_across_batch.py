"""The fields of one row should attend to each other. The encoder expects the batch in its second
dimension and gets it in the first, so each field attends to the same field of other rows and
never to its own row."""

# /// case
# ranks = 1
# expect = ["loss", "data"]
# step = 0
# experiment = true
# source = "https://github.com/IBM/TabFormer/pull/14"
# ///

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
FIELDS, VALUES, WIDTH = 5, 4, 32


class RowModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.values = nn.Embedding(FIELDS * VALUES, WIDTH)
        self.encoder = nn.TransformerEncoderLayer(WIDTH, 4, 64, 0.0, batch_first=FIXED)  # culprit
        self.head = nn.Linear(FIELDS * WIDTH, 2)

    def forward(self, rows):
        x = self.values(rows + VALUES * torch.arange(FIELDS))
        x = self.encoder(x)  # culprit
        return self.head(x.flatten(1))


def transactions(count):
    rows = torch.randint(0, VALUES, (count, FIELDS))
    return rows, (rows[:, 0] % 2 != rows[:, 1] % 2).long()


torch.manual_seed(0)
loader = DataLoader(TensorDataset(*transactions(2560)), batch_size=64, shuffle=True)
model = RowModel()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)

model.train()
for rows, labels in loader:
    loss = F.cross_entropy(model(rows), labels)  # culprit
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

model.eval()
with torch.no_grad():
    rows, labels = transactions(256)
    accuracy = (model(rows).argmax(-1) == labels).float().mean()
print(f"evidence: accuracy={accuracy.item():.2f}")
