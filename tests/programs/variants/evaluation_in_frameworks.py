"""Programs whose validation is run by Lightning or by transformers' Trainer."""

import lightning
import torch
import torch.nn.functional as F
import transformers
from harness import correct, faulty, main
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

RANKS = 1


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(6, 1)

    def training_step(self, batch):
        return F.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("loss", F.mse_loss(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def table(scale=1):
    return TensorDataset(scale * torch.randn(64, 6), torch.randn(64, 1))


def fit(training, validation):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=2, enable_checkpointing=False, **quiet)
    trainer.fit(Task(), DataLoader(training, 32, shuffle=True), validation)


@faulty("evaluation-on-training-data", step=2)
def lightning_validates_on_the_training_set():
    data = table()
    fit(data, DataLoader(data, 32))  # culprit


@faulty("evaluation-prepared-differently", step=2)
def lightning_validates_in_another_unit():
    fit(table(), DataLoader(table(scale=1000), 32))  # culprit


@correct("evaluation-on-training-data")
def lightning_validates_on_both_sets():
    data = table()
    fit(data, [DataLoader(data, 32), DataLoader(table(), 32)])


def tune(folder, split):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 8}
    config = transformers.BertConfig(
        vocab_size=64, num_hidden_layers=1, num_attention_heads=1, **sizes
    )
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=32,
        num_train_epochs=1,
        eval_strategy="epoch",
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    texts = [{"input_ids": torch.randint(64, (6,)), "labels": n % 2} for n in range(128)]
    model = transformers.BertForSequenceClassification(config)
    trainer = transformers.Trainer(
        model, arguments, train_dataset=texts[:96], eval_dataset=texts[split:]
    )
    trainer.train()  # culprit


@faulty("evaluation-on-training-data", step=3)
def trainer_evaluates_on_an_overlapping_slice():
    tune("overlapping", split=80)


@correct("evaluation-on-training-data")
def trainer_evaluates_on_the_rest():
    tune("rest", split=96)


main()
