"""TRL's trainers on a tiny Llama, for the experiments on dependence and targets."""

import os

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import tempfile

from datasets import Dataset
from harness import correct, faulty, main
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

RANKS = 1
WORDS = ["<pad>", "<eos>", "<unk>", "count", "from", ":", *map(str, range(40))]
SETTINGS = {
    "max_steps": 4,
    "per_device_train_batch_size": 4,
    "learning_rate": 1e-3,
    "save_strategy": "no",
    "report_to": "none",
    "use_cpu": True,
    "disable_tqdm": True,
}


def tokenizer():
    words = Tokenizer(models.WordLevel({w: n for n, w in enumerate(WORDS)}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=words, **special)


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    tokens = {"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes, **tokens))


def counting(start, stride=1):
    return "".join(f" {start + stride * n}" for n in range(4 + start % 5))


def supervised(model, **settings):
    texts = [f"count from {start} :{counting(start)}" for start in range(24)]
    return SFTTrainer(
        model=model,
        processing_class=tokenizer(),
        train_dataset=Dataset.from_dict({"text": texts}),
        args=SFTConfig(tempfile.mkdtemp(dir="."), **SETTINGS, **settings),
    )


@correct("reads-own-target", "target-shift", "samples-mix", "padding-is-read", "end-not-scored")
def supervised_fine_tuning():
    supervised(llama()).train()


@faulty("reads-own-target", says="self_attn")
def supervised_fine_tuning_without_causal_mask():
    model = llama()
    model.config.is_causal = False
    supervised(model).train()  # culprit


@faulty("target-shift", says="2 positions")
def supervised_fine_tuning_shifts_twice():
    trainer = supervised(llama())
    collate = trainer.data_collator

    def collate_and_shift(examples):
        batch = collate(examples)
        batch["labels"] = batch["labels"].roll(-1, 1)
        batch["labels"][:, -1] = -100
        return batch

    trainer.data_collator = collate_and_shift
    trainer.train()  # culprit


@correct("documents-mix", "reads-own-target", "target-shift", "end-not-scored")
def supervised_fine_tuning_without_padding():
    supervised(llama(), padding_free=True, max_length=None).train()


@correct("reads-own-target", "target-shift", "samples-mix", "padding-is-read", "padding-is-scored")
def preferences_with_an_adapter():
    rows = [
        {"prompt": f"count from {n} :", "chosen": counting(n), "rejected": counting(n, 2)}
        for n in range(24)
    ]
    DPOTrainer(
        model=llama(),
        processing_class=tokenizer(),
        train_dataset=Dataset.from_list(rows),
        peft_config=LoraConfig(r=2, target_modules=["q_proj", "v_proj"]),
        args=DPOConfig(tempfile.mkdtemp(dir="."), **SETTINGS),
    ).train()


main()
