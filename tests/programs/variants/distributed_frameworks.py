"""Programs for the rules on several ranks, under Accelerate, Trainer and Lightning."""

import lightning
import torch
import transformers
from accelerate import Accelerator
from distributed_parts import RANK, WORLD, dataset, freeze_imports, mlp, sgd, train
from harness import correct, faulty, main
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, DistributedSampler

RANKS = 3


def prepared(loader, **options):
    accelerator, model = Accelerator(cpu=True, **options), mlp()
    return accelerator, *accelerator.prepare(model, sgd(model), loader)


def accumulate(accelerator, model, optimizer, loader):
    for x, y in loader:
        with accelerator.accumulate(model):
            prediction = model(x)
            accelerator.gather_for_metrics(prediction)
            loss = mse_loss(prediction, y)
            accelerator.reduce(loss, "mean")
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()


@correct("gather-cuts-gradient", "backward-through-collective", "samplers-do-not-partition")
def accelerate_gathers_metrics_while_accumulating():
    accumulate(*prepared(DataLoader(dataset(58), 4, shuffle=True), gradient_accumulation_steps=2))


@correct("same-data-on-all-ranks", "samplers-do-not-partition")
def accelerate_dispatches_from_rank_zero():
    from accelerate import DataLoaderConfiguration

    config = DataLoaderConfiguration(dispatch_batches=True)
    accumulate(*prepared(DataLoader(dataset(), 4), dataloader_config=config))


@correct("same-data-on-all-ranks", "samplers-do-not-partition")
def accelerate_splits_each_batch():
    from accelerate import DataLoaderConfiguration

    config = DataLoaderConfiguration(split_batches=True)
    accumulate(*prepared(DataLoader(dataset(), 12, shuffle=True), dataloader_config=config))


@faulty("samplers-do-not-partition", step=0)
def accelerate_shards_a_sharded_loader():
    data = dataset(108)
    accumulate(*prepared(DataLoader(data, 4, sampler=DistributedSampler(data))))  # culprit


@faulty("same-data-on-all-ranks", step=0)
def accelerate_is_not_given_the_loader():
    loader = DataLoader(dataset(16), 4, shuffle=True)  # culprit
    accumulate(*prepared(loader)[:3], loader)


@faulty("ddp-wrapper-bypassed", step=0)
def accelerate_trains_the_unwrapped_model():
    accelerator, model, optimizer, loader = prepared(DataLoader(dataset(), 4))
    for x, y in loader:
        accelerator.backward(mse_loss(accelerator.unwrap_model(model)(x), y))  # culprit
        optimizer.step()
        optimizer.zero_grad()


@faulty("gather-cuts-gradient", step=0)
def accelerate_gathers_the_keys():
    accelerator, model, optimizer, loader = prepared(DataLoader(dataset(), 4))
    for x, _ in loader:
        queries, keys = model(x), model(x.flip(1))
        scores = queries @ accelerator.gather(keys).detach().T  # culprit
        accelerator.backward(nn.functional.cross_entropy(scores, torch.arange(4) + 4 * RANK))
        optimizer.step()
        optimizer.zero_grad()


@correct("replicas-diverged", "gradients-differ", "update-after-no-sync")
def accelerate_local_sgd():
    from accelerate.local_sgd import LocalSGD

    accelerator, model, optimizer, loader = prepared(DataLoader(dataset(60), 4))
    with LocalSGD(accelerator, model, local_sgd_steps=3) as local:
        for batch in loader:
            train(model, optimizer, [batch])
            local.step()


@faulty("update-after-no-sync", step=0)
def accelerate_never_leaves_no_sync():
    accelerator, model, optimizer, loader = prepared(DataLoader(dataset(), 4))
    for x, y in loader:
        with accelerator.no_sync(model):  # culprit
            accelerator.backward(mse_loss(model(x), y))
        optimizer.step()
        optimizer.zero_grad()


def run_trainer(trainer_class):
    arguments = transformers.TrainingArguments(
        "trainer",
        use_cpu=True,
        ddp_backend="gloo",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        save_strategy="no",
        report_to=[],
        remove_unused_columns=False,
        disable_tqdm=True,
    )
    samples = [{"x": x, "y": y} for x, y in dataset(42)]
    trainer_class(mlp(), arguments, train_dataset=samples).train()


@faulty("ddp-wrapper-bypassed", step=0)
def trainer_computes_the_loss_with_its_attribute():
    class Trainer(transformers.Trainer):
        def compute_loss(self, _model, inputs, **_):
            return mse_loss(self.model(inputs["x"]), inputs["y"])  # culprit

    run_trainer(Trainer)


@correct("ddp-wrapper-bypassed", "update-after-no-sync", "samplers-do-not-partition")
def trainer_accumulates_with_a_remainder():
    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return mse_loss(model(inputs["x"]), inputs["y"])

    run_trainer(Trainer)


class Lit(lightning.LightningModule):
    def __init__(self, sync_dist):
        super().__init__()
        self.net, self.sync_dist = mlp(), sync_dist

    def training_step(self, batch, _):
        prediction = self.net(batch[0])
        self.all_gather(prediction)
        self.log("loss", 1.0 + self.current_epoch * (RANK - 1.5), sync_dist=self.sync_dist)
        return mse_loss(prediction, batch[1])

    def configure_optimizers(self):
        optimizer = sgd(self)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)  # culprit
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "loss"}


def run_lightning(module, loader, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=WORLD, strategy="ddp", max_epochs=3, **quiet, **options
    )
    trainer.fit(module, loader)


@faulty("hyperparameters-differ", step=4, blame=[2])
def lightning_monitors_a_local_metric():
    run_lightning(Lit(sync_dist=False), DataLoader(dataset(24), 4))


@faulty("same-data-on-all-ranks", step=0)
def lightning_is_told_not_to_shard():
    loader = DataLoader(dataset(8), 4)  # culprit
    run_lightning(Lit(sync_dist=True), loader, use_distributed_sampler=False)


@correct("hyperparameters-differ", "gather-cuts-gradient", "update-after-no-sync")
def lightning_accumulates_with_a_shared_metric():
    run_lightning(Lit(sync_dist=True), DataLoader(dataset(36), 4), accumulate_grad_batches=2)


freeze_imports()
main()
