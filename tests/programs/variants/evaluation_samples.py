"""Programs that evaluate on training samples, and correct ones that look as if they did."""

import copy
import io

import numpy as np
import torch
import torch.nn.functional as F
from harness import correct, faulty, main
from torch import nn
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    random_split,
)

RANKS = 1


def records(count=96):
    x = torch.randn(count, 6)
    return x, (x[:, 0] > 0).long()


def classifier(model=None):
    model = model or nn.Linear(6, 2)
    return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)


def train(model, optimizer, batches):
    model.train()
    for x, y, *_ in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


@torch.no_grad()
def predict(model, batches):
    model.eval()
    return torch.cat([model(x) for x, *_ in batches])


def fit(training, *evaluated, epochs=2, model=None):
    model, optimizer = classifier(model)
    for _ in range(epochs):
        train(model, optimizer, training)
        for batches in evaluated:
            predict(model, batches)
    return model


def shuffled(dataset, **options):
    return DataLoader(dataset, 32, shuffle=True, **options)


def minibatches(x, y):
    return [(x[part], y[part]) for part in torch.randperm(len(x)).split(32)]


class Noisy(Dataset):
    def __init__(self, x, y, augment):
        self.x, self.y, self.augment = np.array(x.numpy()), y.tolist(), augment

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        x = torch.tensor(self.x[index])
        return x + 0.1 * torch.randn(6) if self.augment else x, self.y[index]


class Files(Dataset):
    def __init__(self, disk, folder, names, augment=False):
        self.read, self.folder, self.names, self.augment = disk.get, folder, names, augment

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        x, y = self.read(f"{self.folder}/{self.names[index]}")
        return x + 0.1 * torch.randn(6) if self.augment else x, y


def files(*folders):
    names = [f"{number}.npy" for number in range(96)]
    paths = [f"{folder}/{name}" for folder in folders for name in names]
    x, y = records(len(paths))
    return dict(zip(paths, zip(x, y, strict=True), strict=True)), names


def token_model():
    return nn.Sequential(nn.EmbeddingBag(50, 4), nn.Linear(4, 2))


@faulty("evaluation-on-training-data", step=2)
def validation_loader_wraps_the_training_split():
    training, _validation = random_split(TensorDataset(*records()), [64, 32])
    fit(shuffled(training), DataLoader(training, 64))  # culprit


@faulty("evaluation-on-training-data", step=2, severity="info")
def only_training_accuracy_is_measured():
    training = TensorDataset(*records(64))
    fit(shuffled(training), DataLoader(training, 64))  # culprit


@faulty("evaluation-on-training-data", step=2)
def copy_of_the_training_data_under_augmentation_in_workers():
    x, y = records(64)
    validation = DataLoader(Noisy(x, y, augment=False), 64)  # culprit
    fit(shuffled(Noisy(x, y, augment=True), num_workers=1), validation)


@faulty("evaluation-on-training-data", step=2)
def two_datasets_are_split_by_two_shuffles():
    disk, names = files("all")
    training, _ = random_split(Files(disk, "all", names, augment=True), [64, 32])
    _, validation = random_split(Files(disk, "all", names), [64, 32])  # culprit
    fit(shuffled(training), DataLoader(validation, 32))


@faulty("evaluation-on-training-data", step=2)
def samplers_overlap_beside_training_accuracy():
    data = TensorDataset(*records())
    training = DataLoader(data, 32, sampler=SubsetRandomSampler(range(64)))
    validation = DataLoader(data, 32, sampler=SubsetRandomSampler(range(54, 96)))  # culprit
    fit(training, training, validation)


@faulty("evaluation-on-training-data", step=4, remedy="Split the data once")
def split_is_drawn_in_each_epoch():
    data = TensorDataset(*records())
    model, optimizer = classifier()
    for _ in range(4):
        training, validation = random_split(data, [64, 32])  # culprit
        train(model, optimizer, shuffled(training))
        predict(model, DataLoader(validation, 32))


def run_from(checkpoint, data, seed):
    training, validation = random_split(data, [64, 32], torch.Generator().manual_seed(seed))
    model, optimizer = classifier()
    if checkpoint:
        state = torch.load(io.BytesIO(checkpoint))
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    train(model, optimizer, shuffled(training))
    predict(model, DataLoader(validation, 32))  # culprit
    torch.save(
        {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, out := io.BytesIO()
    )
    return out.getvalue()


@faulty("evaluation-on-training-data", step=4)
def split_is_drawn_again_after_a_resume():
    data = TensorDataset(*records())
    checkpoint = run_from(None, data, seed=1)
    run_from(checkpoint, data, seed=2)


@correct("evaluation-on-training-data")
def split_is_kept_by_a_resume():
    data = TensorDataset(*records())
    checkpoint = run_from(None, data, seed=1)
    run_from(checkpoint, data, seed=1)


@faulty("evaluation-on-training-data", step=6)
def oversampled_before_the_split():
    data = TensorDataset(*records())
    training, test = random_split(ConcatDataset([data, Subset(data, range(48))]), [96, 48])
    predict(fit(shuffled(training)), DataLoader(test, 48))  # culprit


@faulty("evaluation-on-training-data", step=3)
def slices_overlap_without_a_loader():
    x, y = records(128)
    model, optimizer = classifier()
    for _ in range(3):
        train(model, optimizer, minibatches(x[:96], y[:96]))
        with torch.no_grad():
            model(x[80:])  # culprit


@faulty("evaluation-on-training-data", step=3)
def validation_rows_are_not_left_out_without_a_loader():
    x, y = records()
    model, optimizer = classifier()
    for _ in range(2):
        train(model, optimizer, minibatches(x, y))
        with torch.no_grad():
            model(x[-32:])  # culprit


def pad(samples):
    tokens, labels = zip(*samples, strict=True)
    return nn.utils.rnn.pad_sequence([torch.tensor(each) for each in tokens], True), torch.tensor(
        labels
    )


@faulty("evaluation-on-training-data", step=3)
def padded_texts_are_in_both_lists():
    texts = [(torch.randint(1, 50, (5 + n % 7,)).tolist(), n % 2) for n in range(112)]
    validation = DataLoader(texts[72:], 8, collate_fn=pad)  # culprit
    fit(shuffled(texts[:96], collate_fn=pad), validation, model=token_model())


@correct("evaluation-on-training-data")
def training_accuracy_on_a_clean_copy_and_a_rare_validation():
    x, y = records()
    model, optimizer = classifier()
    training = shuffled(Noisy(x[:64], y[:64], augment=True))
    clean = DataLoader(Noisy(x[:40], y[:40], augment=False), 64)
    for epoch in range(4):
        train(model, optimizer, training)
        predict(model, clean)
        if epoch % 2:
            predict(model, DataLoader(Noisy(x[64:], y[64:], augment=False), 64))


@correct("evaluation-on-training-data")
def both_splits_in_one_loop_without_a_loader():
    x, y = records(128)
    model, optimizer = classifier()
    for _ in range(3):
        train(model, optimizer, minibatches(x[:96], y[:96]))
        for rows in (x[32:96], x[96:]):
            predict(model, [[rows]])


@correct("evaluation-on-training-data")
def last_pass_over_all_data():
    data = TensorDataset(*records())
    training, _ = random_split(data, [64, 32])
    model = fit(shuffled(training), epochs=3)
    predict(model, DataLoader(data, 32))
    predict(model, DataLoader(training, 32))


@correct("evaluation-on-training-data")
def few_possible_token_sequences():
    def draw(count):
        tokens = torch.randint(7, (count, 3))
        return TensorDataset(tokens, tokens.sum(1) % 2)

    fit(shuffled(draw(160)), DataLoader(draw(64), 64), model=token_model())


@correct("evaluation-on-training-data")
def few_possible_states_with_real_features():
    features, labels = records(20)

    def draw(count):
        states = torch.randint(20, (count,))
        return TensorDataset(features[states], labels[states])

    fit(shuffled(draw(96)), DataLoader(draw(32), 32))


@correct("evaluation-on-training-data")
def same_file_names_in_two_folders():
    disk, names = files("train", "val")
    fit(
        shuffled(Files(disk, "train", names, augment=True)),
        DataLoader(Files(disk, "val", names), 96),
    )


class Histories(Dataset):
    def __init__(self, items, held_out):
        self.items, self.held_out = items, held_out

    def __len__(self):
        return len(self.items)

    def __getitem__(self, user):
        end = -1 if self.held_out else -2
        return self.items[user, :end], self.items[user, end]


@correct("evaluation-on-training-data")
def last_item_of_each_history_is_held_out():
    items = torch.randint(50, (64, 8))
    model = nn.Sequential(nn.EmbeddingBag(50, 4), nn.Linear(4, 50))
    fit(shuffled(Histories(items, False)), DataLoader(Histories(items, True), 64), model=model)


@correct("evaluation-on-training-data")
def transductive_graph():
    x, y = records(64)
    model, optimizer = classifier()
    for _ in range(4):
        optimizer.zero_grad()
        F.cross_entropy(model(x)[:32], y[:32]).backward()
        optimizer.step()
        predict(model, [[x]])


@correct("evaluation-on-training-data")
def cross_validation():
    data = TensorDataset(*records())
    model = nn.Linear(6, 2)
    initial = copy.deepcopy(model.state_dict())
    for fold in range(3):
        model.load_state_dict(initial)
        held_out = range(32 * fold, 32 * fold + 32)
        training = Subset(data, [index for index in range(96) if index not in held_out])
        fit(shuffled(training), DataLoader(Subset(data, held_out), 32), model=model)


@correct("evaluation-on-training-data")
def pseudo_labels_for_a_pool():
    (x, y), (pool, _) = records(64), records(64)
    model, optimizer = classifier()
    data = TensorDataset(x, y)
    for _ in range(3):
        train(model, optimizer, shuffled(data))
        confidence, labels = predict(model, DataLoader(TensorDataset(pool), 64)).max(1)
        chosen = confidence.topk(32).indices
        data = TensorDataset(torch.cat([x, pool[chosen]]), torch.cat([y, labels[chosen]]))


@correct("evaluation-on-training-data")
def features_of_the_training_set_in_each_epoch():
    x, y = records(64)
    model, optimizer = classifier(nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 2)))
    for _ in range(2):
        train(model, optimizer, shuffled(TensorDataset(x, y)))
        predict(model[0], DataLoader(TensorDataset(x, y), 64))


@correct()
def hard_samples_are_drawn_more_often():
    x, y = records(64)
    model, optimizer = classifier()
    sampler = WeightedRandomSampler(torch.ones(64), 64)
    training = DataLoader(Noisy(x, y, augment=True), 32, sampler=sampler)
    for _ in range(3):
        train(model, optimizer, training)
        logits = predict(model, DataLoader(Noisy(x, y, augment=False), 64))
        sampler.weights = F.cross_entropy(logits, y, reduction="none")


@correct("evaluation-on-training-data")
def batch_norm_is_recalibrated_in_each_epoch():
    x, y = records(64)
    model, optimizer = classifier(nn.Sequential(nn.Linear(6, 2), nn.BatchNorm1d(2)))
    for _ in range(2):
        train(model, optimizer, shuffled(TensorDataset(x, y)))
        torch.optim.swa_utils.update_bn(DataLoader(TensorDataset(x, y), 32), model)


@correct("evaluation-on-training-data")
def fixed_samples_for_pictures():
    x, y = records(64)
    model, optimizer = classifier()
    for _ in range(3):
        train(model, optimizer, minibatches(x, y))
        predict(model, [[x[8:24]]])
        predict(model, [[x[:32]]])


@correct("evaluation-on-training-data")
def targets_from_a_replay_buffer():
    x, y = records()
    model, optimizer = classifier()
    for _ in range(12):
        picked = torch.randint(95, (40,))
        with torch.no_grad():
            targets = model(x[picked + 1]).argmax(1)
        train(model, optimizer, [(x[picked], targets | y[picked])])


main()
