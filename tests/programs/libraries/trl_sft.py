"""Supervised fine-tuning of a tiny Llama with TRL. Its log is in output/trainer_state.json."""

import hashlib
import os

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import SFTConfig, SFTTrainer

set_seed(0)
texts = []
for start in range(20):
    for length in range(3, 9):
        numbers = " ".join(str(start + offset) for offset in range(length))
        texts.append(f"count from {start} : {numbers}")

words = Tokenizer(models.WordLevel(unk_token="<unk>"))
words.pre_tokenizer = pre_tokenizers.Whitespace()
words.train_from_iterator(
    texts, trainers.WordLevelTrainer(special_tokens=["<pad>", "<eos>", "<unk>"])
)
tokenizer = PreTrainedTokenizerFast(
    tokenizer_object=words, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>"
)
model = LlamaForCausalLM(
    LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
)
dataset = Dataset.from_dict({"text": texts}).train_test_split(test_size=16, seed=0)

trainer = SFTTrainer(
    model=model,
    processing_class=tokenizer,
    train_dataset=dataset["train"],
    eval_dataset=dataset["test"],
    args=SFTConfig(
        output_dir="output",
        num_train_epochs=3,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=3,  # 26 batches, so an epoch's last step has only two
        learning_rate=3e-3,
        warmup_steps=3,
        max_grad_norm=1.0,
        eval_strategy="epoch",
        save_strategy="epoch",
        logging_steps=1,
        report_to="none",
        use_cpu=True,
    ),
)
trainer.train()
trainer.save_state()

weights = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()
print(f"evidence: weights={hashlib.sha256(weights.numpy().tobytes()).hexdigest()}")
