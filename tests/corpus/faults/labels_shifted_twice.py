"""The collator shifts the labels by one, as a hand-written model would need. A transformers causal
model shifts them again, so it is trained to predict the token after the next."""

# /// case
# ranks = 1
# needs = ["transformers"]
# expect = ["loss", "data"]
# step = 0
# experiment = true
# ///

import sys

import torch
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

FIXED = "--fixed" in sys.argv
VOCAB = 40


def collate(rows):
    rows = torch.stack(rows)
    labels = rows[:, :-1] if FIXED else rows[:, 1:]  # culprit
    return {"input_ids": rows[:, :-1], "labels": labels.contiguous()}  # culprit


torch.manual_seed(0)
strides = torch.where(torch.rand(544, 17) < 0.9, 3, 8)
corpus = (torch.randint(VOCAB, (544, 1)) + strides.cumsum(1)) % VOCAB
train_dataloader = DataLoader(corpus[:480], batch_size=12, shuffle=True, collate_fn=collate)
config = GPT2Config(
    vocab_size=VOCAB, n_positions=16, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
)
model = GPT2LMHeadModel(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

model.train()
for batch in train_dataloader:  # culprit
    outputs = model(**batch)  # culprit
    outputs.loss.backward()
    optimizer.step()
    optimizer.zero_grad()

model.eval()
with torch.no_grad():
    guesses = model(input_ids=corpus[480:, :-1]).logits.argmax(-1)
print(f"evidence: next_token_accuracy={(guesses == corpus[480:, 1:]).float().mean():.2f}")
