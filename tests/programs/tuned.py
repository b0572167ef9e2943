"""Its numerical settings depend on a variable that no trace holds."""

import os

import torch
from torch import nn

torch.manual_seed(0)
model = nn.TransformerEncoderLayer(32, 2, 16, dropout=0.0, batch_first=True)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
is_tuned = "TUNED" in os.environ
if is_tuned:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
for step in range(8):
    if is_tuned and step == 4:
        torch.backends.cuda.enable_flash_sdp(False)  # a CPU's attention has other bits then
    optimizer.zero_grad()
    model(torch.randn(2, 40, 32)).square().mean().backward()
    optimizer.step()
    torch.get_float32_matmul_precision()  # raises if only the newer interface was set
