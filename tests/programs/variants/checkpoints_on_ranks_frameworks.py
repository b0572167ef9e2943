"""Programs for saving, resuming and deciding under Lightning, Trainer and PEFT, on two ranks."""

import lightning
import peft
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from harness import correct, faulty, main
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

RANKS = 2


class Regressor(lightning.LightningModule):
    def __init__(self, sync_dist):
        super().__init__()
        self.network, self.sync_dist = nn.Linear(4, 1), sync_dist

    def training_step(self, batch):
        return F.mse_loss(self.network(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), sync_dist=self.sync_dist)  # culprit

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


def fit(callbacks, *, sync_dist, epochs=2, resume_from=None):
    x = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
    training, validation = (TensorDataset(part, part[:, :1]) for part in x.split(16))
    lightning.Trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy="ddp",
        max_epochs=epochs,
        callbacks=callbacks,
        enable_checkpointing=isinstance(callbacks[0], ModelCheckpoint),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(
        Regressor(sync_dist),
        DataLoader(training, 4, shuffle=True),
        DataLoader(validation, 4),
        ckpt_path=resume_from,
    )


@faulty("decision-on-local-metric", step=2, remedy="sync_dist=True")
def lightning_keeps_the_best_by_a_local_metric():
    fit([ModelCheckpoint("local", monitor="loss")], sync_dist=False)


@faulty("decision-on-local-metric", step=2)
def lightning_stops_by_a_local_metric():
    fit([EarlyStopping("loss")], sync_dist=False)


@correct("decision-on-local-metric")
def lightning_only_logs_a_local_metric():
    fit([ModelCheckpoint("all", monitor="loss", save_top_k=-1)], sync_dist=False)


@correct("decision-on-local-metric", "resume-with-wrong-state", "resume-loses-place-in-data")
def lightning_reduces_its_metric_and_resumes():
    for epochs, resume_from in (2, None), (4, "reduced/last.ckpt"):
        best = ModelCheckpoint("reduced", monitor="loss", save_last=True)
        fit([best, EarlyStopping("loss")], sync_dist=True, epochs=epochs, resume_from=resume_from)


def trainer(folder, *, lora=None, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 8}
    config = transformers.BertConfig(
        vocab_size=32, num_hidden_layers=1, num_attention_heads=1, **sizes
    )
    model = transformers.BertForSequenceClassification(config)
    if lora:
        model = peft.get_peft_model(model, lora)
    sentences = [{"input_ids": torch.randint(32, (6,)), "labels": n % 2} for n in range(48)]
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=4,
        save_steps=2,
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
        **options,
    )
    return transformers.Trainer(model, arguments, train_dataset=sentences)


@faulty("trained-weights-not-saved", step=2)
def trainer_saves_the_adapter_without_the_unfrozen_head():
    fitter = trainer("unfrozen", lora=peft.LoraConfig(r=2))
    fitter.model.classifier.requires_grad_(True)
    fitter.train()  # culprit


@correct("trained-weights-not-saved")
def trainer_saves_the_head_with_the_adapter():
    trainer("with_head", lora=peft.LoraConfig(r=2, task_type="SEQ_CLS")).train()


def stop_and_resume(folder, **options):
    trainer(folder).train()
    dist.barrier()
    trainer(folder, **options).train(f"{folder}/checkpoint-2")  # culprit


@faulty("resume-loses-place-in-data", step=4)
def trainer_does_not_skip_the_used_batches():
    stop_and_resume("unskipped", ignore_data_skip=True)


@correct("resume-loses-place-in-data", "resume-with-wrong-state", "rate-jumps-on-resume")
def trainer_resumes_in_mid_epoch():
    stop_and_resume("skipped")


main()
