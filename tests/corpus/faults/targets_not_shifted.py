"""A character model should predict the next character. The dataset returns the same slice as input
and target, as one would for a model that shifts by itself, and this one does not. It learns to
copy its input, and the loss falls to nothing."""

# /// case
# ranks = 1
# expect = ["loss", "data"]
# step = 0
# experiment = true
# ///

import random
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

FIXED = "--fixed" in sys.argv
WORDS = "the quick brown fox jumps over a lazy dog while seven wizards quietly watch".split()


class CharDataset(Dataset):
    def __init__(self, ids, window=20):
        self.ids, self.window = ids, window

    def __len__(self):
        return (len(self.ids) - 1) // self.window

    def __getitem__(self, i):
        chunk = self.ids[i * self.window : (i + 1) * self.window + 1]
        return chunk[:-1], chunk[1:] if FIXED else chunk[:-1]  # culprit


class CharRNN(nn.Module):
    def __init__(self, n_chars):
        super().__init__()
        self.embed, self.gru = nn.Embedding(n_chars, 24), nn.GRU(24, 48, batch_first=True)
        self.fc = nn.Linear(48, n_chars)

    def forward(self, chars):
        return self.fc(self.gru(self.embed(chars))[0])


random.seed(0)
torch.manual_seed(0)
text = " ".join(random.choices(WORDS, k=1500))
alphabet = sorted(set(text))
ids = torch.tensor([alphabet.index(c) for c in text])
loader = DataLoader(CharDataset(ids[:6401]), batch_size=16, shuffle=True)
model, criterion = CharRNN(len(alphabet)), nn.CrossEntropyLoss()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for _epoch in range(2):
    for chars, targets in loader:  # culprit
        optimizer.zero_grad()
        loss = criterion(model(chars).transpose(1, 2), targets)  # culprit
        loss.backward()
        optimizer.step()

model.eval()
with torch.no_grad():
    unseen = ids[6401:7241].view(-1, 21)
    accuracy = (model(unseen[:, :-1]).argmax(-1) == unseen[:, 1:]).float().mean()
print(f"evidence: next_character_accuracy={accuracy:.2f}")
