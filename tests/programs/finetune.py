"""Fine-tunes the pretrained distilgpt2 with the transformers Trainer, as its users would."""

import hashlib

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

MODEL = "distilbert/distilgpt2"
WHO = ["The lighthouse keeper", "A tired baker", "My neighbour", "The night nurse", "Our cat"]
WHAT = [
    "counted the boats twice before it got dark.",
    "left a note on the kitchen table.",
    "waited for the rain to stop, and then forgot why.",
    "took the long way home.",
    "found the key under the second flowerpot.",
    "listened to the radio until the news came on.",
    "did not trust the new clock.",
    "watched the harbour from the top of the stairs.",
]

tokenizer = AutoTokenizer.from_pretrained(MODEL)
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(MODEL)
trainer = Trainer(
    model=model,
    args=TrainingArguments(
        output_dir="output",
        max_steps=10,
        per_device_train_batch_size=2,
        learning_rate=5e-5,
        warmup_steps=2,
        logging_steps=5,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
    ),
    train_dataset=[tokenizer(f"{who} {what}") for who in WHO for what in WHAT],
    data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
)
trainer.train()

if trainer.is_world_process_zero():
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().numpy().tobytes())
    print(f"evidence: weights={digest.hexdigest()}")
