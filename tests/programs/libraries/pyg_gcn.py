"""Graph classification with torch_geometric, which has no trainer. The script prints its log."""

import hashlib

import torch
import torch.nn.functional as F
from torch_geometric import seed_everything
from torch_geometric.datasets import FakeDataset
from torch_geometric.loader import DataLoader
from torch_geometric.logging import log
from torch_geometric.nn import MLP, BatchNorm, GATConv, GCNConv, global_mean_pool

seed_everything(0)
dataset = FakeDataset(num_graphs=80, avg_num_nodes=12, avg_degree=3, num_channels=8, num_classes=3)
train_loader = DataLoader(dataset[:64], batch_size=8, shuffle=True)
test_loader = DataLoader(dataset[64:], batch_size=8)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = GCNConv(-1, 16)  # lazy: the first batch gives it its size
        self.norm = BatchNorm(16)
        self.conv2 = GATConv(16, 8, heads=2, dropout=0.1)
        self.head = MLP([16, 16, dataset.num_classes], norm=None, dropout=0.2)

    def forward(self, data):
        x = self.norm(self.conv1(data.x, data.edge_index)).relu()
        x = self.conv2(x, data.edge_index).relu()
        return self.head(global_mean_pool(x, data.batch))


model = Net()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)


@torch.no_grad()
def accuracy():
    model.eval()
    correct = 0
    for data in test_loader:
        correct += int((model(data).argmax(dim=-1) == data.y).sum())
    return correct / len(test_loader.dataset)


step = 0
for epoch in range(5):
    model.train()
    for data in train_loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(data), data.y)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        log(Step=step, Loss=loss.item(), Norm=norm.item())
        step += 1
    log(Epoch=epoch, Test=accuracy())

weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
print(f"evidence: weights={hashlib.sha256(weights.numpy().tobytes()).hexdigest()}")
