"""Documents are packed into one row, with positions that restart so that each is kept to itself.
The collator also hands over an all-ones attention mask, which switches that off: every document
reads those before it, and the loss is no longer that of separate documents."""

# /// case
# ranks = 1
# needs = ["transformers", "accelerate"]
# expect = ["data", "loss"]
# step = 0
# experiment = true
# source = "https://github.com/alex-hh/profam/issues/495"
# ///

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

FIXED = "--fixed" in sys.argv
VOCAB = 32


def pack(documents):
    tokens = torch.cat([d["input_ids"] for d in documents])[None]
    positions = torch.cat([torch.arange(len(d["input_ids"])) for d in documents])[None]
    batch = {"input_ids": tokens, "position_ids": positions}  # culprit
    batch["labels"] = tokens.masked_fill(positions == 0, -100)
    if not FIXED:
        batch["attention_mask"] = torch.ones_like(tokens)  # culprit
    return batch


torch.manual_seed(0)
documents = [
    {"input_ids": (torch.randint(VOCAB, ()) + torch.arange(int(length))) % VOCAB}
    for length in torch.randint(5, 12, (48,))
]
config = LlamaConfig(
    vocab_size=VOCAB, hidden_size=32, intermediate_size=64, num_hidden_layers=2,
    num_attention_heads=2, use_cache=False,
)  # fmt: skip
model = LlamaForCausalLM(config)
arguments = TrainingArguments(
    "out", per_device_train_batch_size=4, num_train_epochs=1, learning_rate=5e-3, use_cpu=True,
    save_strategy="no", report_to=[], disable_tqdm=True,
)  # fmt: skip
Trainer(model, arguments, data_collator=pack, train_dataset=documents).train()  # culprit

model.eval()
with torch.no_grad():
    alone = model(**pack(documents[1:2])).logits
    packed = model(**pack(documents[:2])).logits[:, -alone.shape[1] :]
print(f"evidence: logits_changed_by_neighbour={(packed - alone).norm() / alone.norm():.4f}")
