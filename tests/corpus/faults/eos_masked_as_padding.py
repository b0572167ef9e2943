"""Only padding should be left out of the loss. The tokenizer has no pad token and borrows EOS,
and the collator ignores every label with that id, so the real EOS is never a target and the
tuned model does not stop."""

# /// case
# ranks = 1
# expect = ["loss", "data"]
# step = 0
# experiment = true
# source = "https://github.com/huggingface/trl/issues/976"
# ///

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

FIXED = "--fixed" in sys.argv
VOCAB, BOS, EOS, FULL_STOP = 24, 1, 2, 3
PAD = EOS  # culprit


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCAB, 32)
        self.rnn = nn.GRU(32, 48, batch_first=True)
        self.head = nn.Linear(48, VOCAB)

    def forward(self, ids):
        return self.head(self.rnn(self.tokens(ids))[0])


def sentence():
    first, count = int(torch.randint(4, 14, ())), int(torch.randint(3, 9, ()))
    return torch.tensor([BOS, *range(first, first + count), FULL_STOP, EOS])


def collate(rows):
    ids = pad_sequence(rows, batch_first=True, padding_value=PAD)
    real = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    labels = ids.masked_fill(real == 0 if FIXED else ids == PAD, -100)  # culprit
    return {"input_ids": ids, "labels": labels}


torch.manual_seed(0)
dataset = [sentence() for _ in range(480)]
loader = DataLoader(dataset, batch_size=16, shuffle=True, collate_fn=collate)
model = LanguageModel()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

model.train()
for batch in loader:  # culprit
    logits = model(batch["input_ids"])[:, :-1]
    loss = F.cross_entropy(logits.flatten(0, 1), batch["labels"][:, 1:].flatten())  # culprit
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

model.eval()
with torch.no_grad():
    ids = collate([sentence() for _ in range(64)])["input_ids"]
    stop = model(ids).softmax(-1)[ids == FULL_STOP][:, EOS].mean()
print(f"evidence: probability_of_stopping={stop.item():.3f}")
