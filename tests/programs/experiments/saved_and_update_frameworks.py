"""Updates and saves under PEFT, transformers and Lightning. Step 3 follows the third update."""

import lightning
import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

from tests.programs.experiments.harness import correct, faulty, main

RANKS = 1


def gpt2():
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, pad_token_id=0))


def train(model):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.02)
    for _ in range(3):
        tokens = torch.randint(1, 32, (4, 8))
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def with_adapter(model):
    config = LoraConfig(r=2, lora_alpha=8, target_modules=["c_attn"], fan_in_fan_out=True)
    return get_peft_model(model, config)


@torch.no_grad()
def use(model):
    model.eval()(input_ids=torch.randint(1, 32, (4, 8)))


@correct("export-differs", "saved-weights-wrong")
def pretrained_in_shards_and_loaded():
    train(gpt2()).save_pretrained("shards", max_shard_size="4KB")
    use(GPT2LMHeadModel.from_pretrained("shards"))


@correct("export-differs", "saved-weights-wrong")
def adapter_saved_loaded_and_merged():
    model = train(with_adapter(gpt2()))
    model.save_pretrained("adapter", save_embedding_layers=False)
    use(PeftModel.from_pretrained(gpt2(), "adapter"))
    use(model.merge_and_unload())


@faulty("export-differs", says="a factor of 1.")
def adapter_loaded_with_another_alpha():
    model = train(with_adapter(gpt2()))
    model.peft_config["default"].lora_alpha = 2
    model.save_pretrained("alpha", save_embedding_layers=False)  # culprit
    use(PeftModel.from_pretrained(gpt2(), "alpha").merge_and_unload())


@faulty("export-differs", says="lm_head.weight")
def untied_head_saved_as_tied():
    model = gpt2()
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
    state = train(model).state_dict()
    loaded = gpt2()
    loaded.load_state_dict(state)  # culprit
    loaded.transformer.wte.weight.data.copy_(state["transformer.wte.weight"])
    use(loaded)


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 4))

    def training_step(self, inputs):
        return F.mse_loss(self.net(inputs), inputs[:, :4].sin())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def fit(steps):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        max_steps=steps, gradient_clip_val=0.01, enable_checkpointing=False, **quiet
    )
    trainer.fit(Regressor(), DataLoader(torch.randn(128, 8), batch_size=16))
    return trainer


@correct("wrong-update", "optimizer-state-lost", "optimizer-ignores-setting")
def lightning_clips_in_its_closure():
    fit(steps=5)


@correct("export-differs", "saved-weights-wrong")
def lightning_checkpoint_loaded():
    fit(steps=3).save_checkpoint("last.ckpt")
    Regressor.load_from_checkpoint("last.ckpt")


@correct("export-differs")
def exported_as_a_program():
    net = fit(steps=3).lightning_module.net.eval()
    torch.export.save(torch.export.export(net, (torch.randn(16, 8),)), "net.pt2")


if __name__ == "__main__":
    main()
