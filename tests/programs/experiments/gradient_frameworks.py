"""The Gradient experiments in the loops of Trainer and Lightning, and with `torch.compile`."""

import lightning
import torch
import torch.nn.functional as F
from gradient_training import WIDTH, around, batches, train
from harness import correct, faulty, main
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

RANKS = 1


class Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, is_right):
        inverse_rms = (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        ctx.save_for_backward(x * inverse_rms, inverse_rms)
        ctx.is_right = is_right
        return x * inverse_rms

    @staticmethod
    def backward(ctx, grad):
        y, inverse_rms = ctx.saved_tensors
        if ctx.is_right:
            grad = grad - y * (grad * y).mean(-1, keepdim=True)
        return grad * inverse_rms, None  # culprit


def llama_in_trainer(is_right):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes))
    norm = model.model.layers[0].post_attention_layernorm
    norm.forward = lambda x: norm.weight * Normalise.apply(x, is_right)
    arguments = TrainingArguments(
        output_dir=f"trainer-{is_right}",
        max_steps=5,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        learning_rate=1e-3,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (40, 12))]
    Trainer(model=model, args=arguments, train_dataset=rows).train()


@faulty("wrong-custom-backward", says="post_attention_layernorm")
def wrong_norm_in_trainer():
    llama_in_trainer(is_right=False)


@correct("wrong-custom-backward", "wrong-gradient", "weights-hidden-from-autograd")
def right_norm_in_trainer():
    llama_in_trainer(is_right=True)


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = around(lambda x: Normalise.apply(x, True))

    def training_step(self, batch, _index):
        return F.mse_loss(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


@correct("wrong-custom-backward", "wrong-gradient", "weights-hidden-from-autograd")
def right_norm_in_lightning():
    samples = [pair for x, y in batches((16, WIDTH)) for pair in zip(x, y, strict=True)]
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", precision="bf16-mixed", **quiet)
    trainer.fit(Regression(), DataLoader(samples, batch_size=16))


@faulty("wrong-custom-backward")
def wrong_norm_in_a_compiled_model():
    train(torch.compile(around(lambda x: Normalise.apply(x, False)), backend="aot_eager"))


main()
