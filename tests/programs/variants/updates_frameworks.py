"""Programs for the rules on updates, schedules and precision, written with training libraries."""

import lightning
import torch
import transformers
from accelerate import Accelerator
from harness import correct, faulty, main
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

RANKS = 1


def mlp(inputs=4, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def loader(count):
    return DataLoader(TensorDataset(torch.randn(4 * count, 4), torch.randn(4 * count, 1)), 4)


def accelerated(count, total):
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 1, total)
    return accelerator, scheduler, *accelerator.prepare(model, optimizer, loader(count))


@faulty("gradients-discarded", step=0)
def accelerate_clears_before_the_last_backward():
    accelerator, _, model, optimizer, data = accelerated(8, 4)
    optimizer.param_groups[0]["lr"] = 1e-3
    for x, y in data:
        with accelerator.accumulate(model):
            optimizer.zero_grad()  # culprit
            accelerator.backward(mse_loss(model(x), y))
            optimizer.step()


@faulty("scheduler-too-fast", step=0)
def accelerate_with_an_unprepared_scheduler():
    accelerator, scheduler, model, optimizer, data = accelerated(12, 6)
    for x, y in data:
        with accelerator.accumulate(model):
            accelerator.backward(mse_loss(model(x), y))
            optimizer.step()
            scheduler.step()  # culprit
            optimizer.zero_grad()


@correct(
    "scheduler-too-fast", "scheduler-before-optimizer", "schedule-spent", "gradients-discarded"
)
def accelerate_with_a_short_last_accumulation():
    accelerator, scheduler, model, optimizer, data = accelerated(5, 6)
    scheduler = accelerator.prepare(scheduler)
    for _ in range(2):
        for x, y in data:
            with accelerator.accumulate(model):
                accelerator.backward(mse_loss(model(x), y))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()


class Regressor(lightning.LightningModule):
    def __init__(self, configure):
        super().__init__()
        self.net, self.configure = mlp(), configure

    def training_step(self, batch):
        return mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return self.configure(self)


def lightning_trainer(**options):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return lightning.Trainer(accelerator="cpu", **dict.fromkeys(quiet, False), **options)


@faulty("schedule-unfinished", step=0)
def lightning_warms_up_by_epoch():
    def configure(module):
        optimizer = torch.optim.AdamW(module.parameters())
        scheduler = transformers.get_cosine_schedule_with_warmup(optimizer, 3, 12)  # culprit
        return {"optimizer": optimizer, "lr_scheduler": scheduler}

    lightning_trainer(max_epochs=3).fit(Regressor(configure), loader(4))


@faulty("parameter-not-optimized", step=0)
def lightning_optimizes_only_the_head():
    module = Regressor(lambda module: torch.optim.AdamW(module.net[2].parameters()))  # culprit
    lightning_trainer(max_epochs=1).fit(module, loader(4))


@correct("clip-before-backward", "gradients-discarded", "autocast-spans-update", "schedule-spent")
def lightning_accumulates_and_clips_in_mixed_precision():
    def configure(module):
        optimizer = torch.optim.AdamW(module.parameters())
        total = module.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=total)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1, "precision": "bf16-mixed"}
    lightning_trainer(max_epochs=2, **options).fit(Regressor(configure), loader(5))


@correct("gradients-discarded", "parameter-without-gradient", "gradients-not-cleared")
def lightning_step_returns_no_loss_now_and_then():
    class Choosy(Regressor):
        def training_step(self, batch, index):
            return None if index % 3 == 1 else super().training_step(batch)

    module = Choosy(lambda module: torch.optim.AdamW(module.parameters()))
    lightning_trainer(max_epochs=1).fit(module, loader(8))


@correct("parameter-not-optimized", "parameter-without-gradient", "gradients-not-cleared")
def lightning_gan_toggles_its_optimizers():
    class Gan(Regressor):
        def training_step(self, batch):
            for sign, optimizer in zip((1, -1), self.optimizers(), strict=True):
                self.toggle_optimizer(optimizer)
                self.manual_backward(sign * self.net(self.generator(batch[0])).mean())
                optimizer.step()
                optimizer.zero_grad()
                self.untoggle_optimizer(optimizer)

    module = Gan(lambda gan: [torch.optim.Adam(m.parameters()) for m in (gan.generator, gan.net)])
    module.generator, module.automatic_optimization = mlp(4, 4), False
    lightning_trainer(max_epochs=1).fit(module, loader(4))


class Manual(Regressor):
    """Accumulates two batches by itself, as Lightning's manual optimization must."""

    def __init__(self, configure, *, clips_each_batch=False):
        super().__init__(configure)
        self.automatic_optimization, self.clips_each_batch = False, clips_each_batch

    def training_step(self, batch, index):
        optimizer = self.optimizers()
        self.manual_backward(super().training_step(batch))
        if index % 2 or self.clips_each_batch:
            self.clip_gradients(optimizer, 0.01, "norm")  # culprit
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()


@faulty("accumulated-gradient-altered", step=0)
def lightning_clips_each_batch_by_hand():
    module = Manual(lambda module: torch.optim.AdamW(module.parameters()), clips_each_batch=True)
    lightning_trainer(max_epochs=1).fit(module, loader(4))


@faulty("schedule-stalled", step=0)
def lightning_leaves_the_scheduler_to_manual_optimization():
    def configure(module):
        optimizer = torch.optim.AdamW(module.parameters())
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2)]  # culprit

    lightning_trainer(max_epochs=2).fit(Manual(configure), loader(4))


@correct("schedule-stalled")
def lightning_stops_within_its_first_epoch():
    def configure(module):
        optimizer = torch.optim.AdamW(module.parameters())
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 10)]

    lightning_trainer(max_steps=4).fit(Regressor(configure), loader(8))


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 16}
    config = transformers.LlamaConfig(num_hidden_layers=1, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config)


def trainer(model, optimizers=(None, None), **options):
    arguments = transformers.TrainingArguments(
        "output",
        use_cpu=True,
        per_device_train_batch_size=2,
        max_steps=6,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (24, 6))]
    return transformers.Trainer(model, arguments, train_dataset=data, optimizers=optimizers)


@faulty("schedule-spent", step=3)
def trainer_is_given_a_short_schedule():
    model = llama()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = transformers.get_cosine_schedule_with_warmup(optimizer, 1, 3)  # culprit
    trainer(model, (optimizer, scheduler)).train()


@faulty("parameter-not-optimized", step=0)
def adapter_added_after_the_optimizer():
    model = llama()
    optimizer = torch.optim.AdamW(model.parameters())  # culprit
    model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"]))
    for tokens in torch.randint(16, (4, 2, 6)):
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@correct("updates-round-away", "update-has-no-effect", "parameter-without-gradient")
def trainer_tunes_adapters_of_a_bfloat16_model():
    config = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = get_peft_model(llama().bfloat16(), config)
    options = {"gradient_accumulation_steps": 2, "gradient_checkpointing": True, "warmup_steps": 2}
    trainer(model, **options).train()


@correct("update-has-no-effect", "schedule-spent", "scheduler-before-optimizer")
def adafactor_sets_its_own_rate():
    model = mlp()
    optimizer = transformers.optimization.Adafactor(model.parameters(), warmup_init=True)
    scheduler = transformers.optimization.AdafactorSchedule(optimizer)
    for x, y in loader(5):
        mse_loss(model(x), y).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


main()
