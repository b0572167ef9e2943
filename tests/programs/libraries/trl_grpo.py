"""GRPO on a tiny Llama with TRL. Its log is in output/trainer_state.json."""

import hashlib
import os

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import GRPOConfig, GRPOTrainer

set_seed(0)
rows = []
for first in range(6):
    for second in range(6):
        rows.append({"prompt": f"{first} plus {second} is", "answer": str(first + second)})

words = Tokenizer(models.WordLevel(unk_token="<unk>"))
words.pre_tokenizer = pre_tokenizers.Whitespace()
words.train_from_iterator(
    [f"{row['prompt']} {row['answer']}" for row in rows],
    trainers.WordLevelTrainer(special_tokens=["<pad>", "<eos>", "<unk>"]),
)
tokenizer = PreTrainedTokenizerFast(
    tokenizer_object=words,
    pad_token="<pad>",
    eos_token="<eos>",
    unk_token="<unk>",
    padding_side="left",
)
LlamaForCausalLM(
    LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
).save_pretrained("base")


def says_the_answer(completions, answer, **_):
    return [float(right in text.split()) for text, right in zip(completions, answer, strict=True)]


def is_brief(completions, **_):
    return [-0.1 * len(text.split()) for text in completions]


trainer = GRPOTrainer(
    model="base",
    processing_class=tokenizer,
    reward_funcs=[says_the_answer, is_brief],
    train_dataset=Dataset.from_list(rows),
    args=GRPOConfig(
        output_dir="output",
        max_steps=16,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        num_generations=4,
        max_completion_length=6,
        beta=0.04,  # adds a frozen reference model
        learning_rate=1e-3,
        max_grad_norm=1.0,
        logging_steps=1,
        report_to="none",
        use_cpu=True,
    ),
)
trainer.train()
trainer.save_state()

weights = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()
print(f"evidence: weights={hashlib.sha256(weights.numpy().tobytes()).hexdigest()}")
