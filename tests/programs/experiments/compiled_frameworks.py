"""Compiled code under Inductor, Trainer and Lightning."""

import lightning
import torch
import torch.nn.functional as F
import transformers
from harness import correct, faulty, main
from torch import nn
from torch.utils.data import DataLoader

from tests.programs.compiling import STEPS, batches, keeps_every_bit, mlp, rewriting, train, warm_up

RANKS = 1


@correct("compiled-differs-from-eager")
@keeps_every_bit
def inductor_with_dropout_under_autocast():
    model = mlp(nn.BatchNorm1d(16), nn.Dropout(0.2))
    compiled = torch.compile(model, options={"compile_threads": 1})
    return train(model, torch.autocast("cpu", torch.bfloat16)(compiled.forward))


@correct("compiled-differs-from-eager")
@keeps_every_bit
def trainer_compiles_a_language_model():
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 32, "n_positions": 8}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    samples = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (8 * STEPS, 8))]
    arguments = transformers.TrainingArguments(
        "output",
        num_train_epochs=1,
        torch_compile_backend="eager",
        use_cpu=True,
        save_strategy="no",
        report_to=[],
    )
    transformers.Trainer(model, arguments, train_dataset=samples).train()
    return model


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def training_step(self, batch):
        x, y = batch
        loss = F.cross_entropy(torch.sigmoid(self.layers(x)) * 4, y)  # culprit
        self.report(loss)
        return loss

    @torch.compiler.disable  # Dynamo fails as it traces `log`
    def report(self, loss):
        self.log("loss", loss, on_epoch=True, reduce_fx="sum")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3)


def fit(backend):
    model = Classifier()
    trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(torch.compile(model, backend=backend), DataLoader(list(batches()), batch_size=None))
    model.register_buffer("logged", trainer.callback_metrics["loss_epoch"])
    return model


@correct("compiled-differs-from-eager")
@keeps_every_bit
def lightning_logs_inside_the_compiled_step():
    return fit("eager")


@faulty("compiled-differs-from-eager", says="training_step")
def lightning_with_a_wrong_backend():
    fit(rewriting(torch.sigmoid, torch.tanh))


warm_up()
main()
