"""Programs for the rules on checkpoints, modes, losses and loaders, under frameworks."""

import lightning
import peft
import torch
import torch.nn.functional as F
import transformers
from accelerate import Accelerator
from harness import correct, faulty, main
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

RANKS = 1


def bert(kind=transformers.BertForSequenceClassification):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 8}
    return kind(
        transformers.BertConfig(vocab_size=32, num_hidden_layers=1, num_attention_heads=1, **sizes)
    )


def sentences(count=16):
    return [{"input_ids": torch.randint(32, (6,)), "labels": n % 2} for n in range(count)]


def tune(model):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    for batch in DataLoader(sentences(), 4):
        model(**batch).loss.backward()  # culprit
        optimizer.step()
        optimizer.zero_grad()


def trainer(folder, model, **options):
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=4,
        num_train_epochs=2,
        warmup_steps=2,
        save_steps=3,
        eval_steps=3,
        eval_strategy="steps",
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
        **options,
    )
    return transformers.Trainer(
        model, arguments, train_dataset=sentences(), eval_dataset=sentences(12)
    )


@faulty("training-in-eval-mode", step=0)
def pretrained_model_arrives_in_eval_mode():
    bert().save_pretrained("bert")
    tune(transformers.BertForSequenceClassification.from_pretrained("bert"))


@correct("weights-not-loaded", "training-in-eval-mode", "resume-without-optimizer-state")
def lora_adapter_is_saved_and_merged():
    bert(transformers.BertModel).save_pretrained("base")
    load = transformers.BertForSequenceClassification.from_pretrained
    model = peft.get_peft_model(load("base"), peft.LoraConfig(task_type="SEQ_CLS", r=2))
    tune(model.train())
    model.save_pretrained("adapter")
    served = peft.PeftModel.from_pretrained(load("base"), "adapter").merge_and_unload()
    served(torch.randint(32, (2, 6)))


@correct("resume-without-scheduler-state", "shuffle-repeats", "reseeded-every-step")
def trainer_resumes_and_loads_the_best():
    options = {"load_best_model_at_end": True, "gradient_checkpointing": True}
    trainer("whole", bert(), **options).train()
    trainer("whole", bert(), **options).train("whole/checkpoint-3")


@faulty("resume-without-optimizer-state", step=8)
def trainer_resumes_from_the_model_alone():
    trainer("alone", bert(), save_only_model=True).train()
    trainer("alone", bert(), save_only_model=True).train("alone/checkpoint-3")  # culprit


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 2))


def loader(count, **options):
    return DataLoader(TensorDataset(torch.randn(count, 4), torch.arange(count) % 2), 4, **options)


def accelerated(prepares_scheduler=True):
    accelerator, model = Accelerator(cpu=True), network()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 2, 20)  # culprit
    model, optimizer, batches = accelerator.prepare(model, optimizer, loader(12, shuffle=True))
    scheduler = accelerator.prepare(scheduler) if prepares_scheduler else scheduler

    def epoch():
        for x, y in batches:
            accelerator.backward(F.cross_entropy(model(x), y))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

    return accelerator, model, epoch


def resume(prepares_scheduler):
    accelerator, _, epoch = accelerated(prepares_scheduler)
    epoch()
    accelerator.save_state(f"state{prepares_scheduler}")
    accelerator, _, epoch = accelerated(prepares_scheduler)
    accelerator.load_state(f"state{prepares_scheduler}")
    epoch()


@faulty("resume-without-scheduler-state", step=3)
def accelerate_does_not_know_the_scheduler():
    resume(prepares_scheduler=False)


@correct("resume-without-scheduler-state", "resume-without-optimizer-state", "weights-not-loaded")
def accelerate_restores_everything():
    resume(prepares_scheduler=True)


@faulty("evaluation-in-train-mode", step=3)
def accelerate_validates_one_batch_in_train_mode():
    accelerator, model, epoch = accelerated()
    held_out = accelerator.prepare(loader(4))
    for _ in range(2):
        epoch()
        with torch.no_grad():
            [accelerator.gather_for_metrics(model(x)) for x, _ in held_out]  # culprit


class Task(lightning.LightningModule):
    def __init__(self, ends_in_softmax=False):
        super().__init__()
        self.network = nn.Sequential(network(), *[nn.Softmax(1)] * ends_in_softmax)

    def training_step(self, batch):
        return F.cross_entropy(self.network(batch[0]), batch[1])  # culprit

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


def fit(task, epochs, resume_from=None):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    fitter = lightning.Trainer(
        accelerator="cpu", max_epochs=epochs, enable_checkpointing=False, **quiet
    )
    fitter.fit(task, loader(12, shuffle=True), loader(8), ckpt_path=resume_from)
    return fitter


@faulty("activation-applied-twice", step=0)
def lightning_module_ends_in_softmax():
    fit(Task(ends_in_softmax=True), 1)


@faulty("training-in-eval-mode", step=0)
def lightning_keeps_the_mode_that_it_is_given():
    task = Task()
    task.network.eval()
    fit(task, 1)


@correct("resume-without-scheduler-state", "evaluation-in-train-mode", "training-in-eval-mode")
def lightning_resumes():
    fit(Task(), 2).save_checkpoint("task.ckpt")
    fit(Task(), 4, "task.ckpt")


@faulty("resume-without-optimizer-state", step=6)
def lightning_loads_weights_to_resume():
    fit(Task(), 2).save_checkpoint("weights.ckpt")
    fit(Task.load_from_checkpoint("weights.ckpt"), 2)  # culprit


main()
