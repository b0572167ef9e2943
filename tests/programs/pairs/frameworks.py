"""Settings that get lost on their way through a framework."""

import lightning
import torch
import torch.nn.functional as F
from harness import changed, main, mlp, steady
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

RANKS = 1


def llama(**options):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=20, num_hidden_layers=1, **sizes, **options))


def train(t, model, labels=lambda tokens: tokens, **options):
    samples = [{"input_ids": each, "labels": labels(each)} for each in t.tokens()]
    settings = {
        "num_train_epochs": t.epochs,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
        "warmup_steps": 2,
        "seed": t.seed,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    arguments = TrainingArguments("out", use_cpu=True, report_to=[], **settings | options)
    Trainer(model, arguments, train_dataset=samples).train()  # culprit


@changed("ties-changed")
def embeddings_are_not_tied(t):
    train(t, llama(tie_word_embeddings=not t.fault))


@changed("calls-changed")
def trainer_does_not_clip(t):
    train(t, llama(), max_grad_norm=0.0 if t.fault else 1.0)


@changed("schedule-changed")
def trainer_does_not_warm_up(t):
    train(t, llama(), warmup_steps=0 if t.fault else 2)


@changed("precision-changed")
def trainer_does_not_autocast(t):
    train(t, llama(), bf16=not t.fault)


@changed("inputs-changed", same_seed=True)
def labels_are_shifted_twice(t):
    train(t, llama(), lambda tokens: tokens.roll(-1) if t.fault else tokens)


@changed("computation-changed", same_seed=True)
def base_of_the_rotations_is_lost(t):
    base = 10000.0 if t.fault else 10.0
    train(t, llama(rope_parameters={"rope_type": "default", "rope_theta": base}))


@changed("trained-parameters-changed")
def head_is_not_among_the_modules_to_train(t):
    model = get_peft_model(llama(), LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    model.base_model.model.lm_head.requires_grad_(not t.fault)
    train(t, model)


@steady()
def checkpointed_in_some_runs(t):
    train(t, llama(), gradient_checkpointing=t.seed > 0)


class Classifier(lightning.LightningModule):
    def __init__(self, interval="step", is_returned=True):
        super().__init__()
        self.body, self.interval, self.is_returned = (
            mlp(torch.nn.Dropout(0.1)),
            interval,
            is_returned,
        )

    def training_step(self, batch, _):
        return F.cross_entropy(self.body(batch[0]), batch[1])

    def validation_step(self, batch, _):
        self.log("loss", F.cross_entropy(self.body(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)  # culprit
        settings = {"scheduler": scheduler, "interval": self.interval}
        return ([optimizer], [settings]) if self.is_returned else optimizer


def fit(t, module, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=t.epochs, enable_checkpointing=False, **quiet, **options)
    trainer.fit(module, t.loader(), t.loader(*t.tensors(part=1), shuffle=False))  # culprit


@changed("schedule-changed", step=1, cause=("schedule-stalled", 0))
def scheduler_is_not_returned(t):
    fit(t, Classifier(is_returned=not t.fault))


@changed("schedule-changed", step=1)
def interval_is_left_at_its_default(t):
    fit(t, Classifier("epoch" if t.fault else "step"))


@changed("loading-changed", step=1)
def limit_of_a_trial_is_left_in(t):
    fit(t, Classifier(), limit_train_batches=0.5 if t.fault else 1.0)


main()
