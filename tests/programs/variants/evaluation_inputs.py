"""Programs that prepare an evaluation's inputs, and programs that write to their datasets."""

import numpy as np
import torch
import torch.nn.functional as F
from harness import correct, faulty, main
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset, random_split

RANKS = 1
COLOUR = torch.tensor([170.0, 120.0, 80.0]).view(3, 1, 1)


def pixels(count):
    return (COLOUR + 25 * torch.randn(count, 3, 4, 4)).clamp(0, 255)


def standardise(image):
    return (image - COLOUR) / 25


def flip(image):
    return image.flip(-1) if torch.rand(()) < 0.5 else image


class Images(Dataset):
    def __init__(self, transform, count=64):
        self.images, self.labels = pixels(count), torch.randint(2, (count,))
        self.transform = transform

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(self.images[index]), self.labels[index]


def labelled(x):
    return TensorDataset(x, torch.randint(2, (len(x),)))


def fit(training, *evaluated, width=48, epochs=2, prepare=lambda x: x):
    model = nn.Sequential(nn.Flatten(), nn.Linear(width, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    if isinstance(training, Dataset):
        training = DataLoader(training, 32, shuffle=True)
    for _ in range(epochs):
        for x, y in training:
            optimizer.zero_grad()
            F.cross_entropy(model(prepare(x)), y).backward()
            optimizer.step()
        for loader in evaluated:
            with torch.no_grad():
                for x, _ in loader:
                    model(x)
    return model


@faulty("evaluation-prepared-differently", step=2)
def only_the_training_loop_normalises():
    validation = DataLoader(labelled(pixels(32) / 255), 32)  # culprit
    fit(labelled(pixels(64) / 255), validation, prepare=lambda x: 2 * x - 1)


@faulty("evaluation-prepared-differently", step=2)
def validation_has_other_statistics():
    validation = DataLoader(Images(lambda image: (image - 127.5) / 25), 32)  # culprit
    fit(Images(lambda image: standardise(flip(image))), validation)


@faulty("evaluation-prepared-differently", step=2)
def validation_is_in_bgr_order():
    validation = DataLoader(labelled(pixels(32).flip(1) / 255), 32)  # culprit
    fit(labelled(pixels(64) / 255), validation)


@faulty("evaluation-prepared-differently", step=4)
def test_audio_keeps_its_integer_range_beside_a_right_validation():
    waves = 0.1 * torch.randn(128, 48)
    model = fit(labelled(waves[:64]), DataLoader(labelled(waves[64:96]), 32))
    with torch.no_grad():
        model(32768 * waves[96:])  # culprit


@faulty("evaluation-prepared-differently", step=4)
def table_is_not_standardised_for_the_test():
    table = torch.tensor([40.0, 900.0, 3.0, 70.0]) * (1 + 0.2 * torch.randn(96, 4))
    model = fit(labelled((table[:64] - table[:64].mean(0)) / table[:64].std(0)), width=4)
    with torch.no_grad():
        model(table[64:])  # culprit


@faulty("evaluation-prepared-differently", step=2)
def logarithms_have_another_base():
    power = (torch.randn(96, 48) - 2).exp()
    fit(labelled(power[:64].log()), DataLoader(labelled(power[64:].log10()), 32))  # culprit


@faulty("evaluation-prepared-differently", step=2)
def validation_is_not_centred():
    fit(labelled(pixels(64) - 127.5), DataLoader(labelled(pixels(32)), 32))  # culprit


@correct("evaluation-prepared-differently")
def denoiser_is_evaluated_on_little_noise():
    def add_noise(x):
        return x + 3 * torch.randn_like(x)

    fit(labelled(torch.randn(64, 48)), [(torch.randn(32, 48) * 1.1, None)], prepare=add_noise)


@correct("evaluation-prepared-differently", "evaluation-augmented")
def noise_and_mixup_in_training_only():
    def mixup(x):
        return (x + x.roll(1, 0)) / 2

    training = Images(lambda image: standardise(image) + 1.5 * torch.randn(3, 4, 4))
    fit(training, DataLoader(Images(standardise), 32), prepare=mixup)


@correct("evaluation-prepared-differently")
def most_pixels_are_masked_in_training():
    training = Images(lambda image: image / 255 * (torch.rand(4, 4) < 0.3))
    fit(training, DataLoader(Images(lambda image: image / 255), 32))


@correct("evaluation-prepared-differently", "evaluation-augmented")
def corrupted_test_beside_a_normal_one():
    corrupted = Images(lambda image: standardise(image) + 3 + 6 * torch.randn(3, 4, 4))
    fit(Images(standardise), DataLoader(Images(standardise), 32), DataLoader(corrupted, 32))


@correct("evaluation-prepared-differently")
def uniform_noise_is_tested_beside_a_validation():
    noise = DataLoader(labelled(torch.rand(32, 3, 4, 4)), 32)
    fit(Images(standardise), DataLoader(Images(standardise), 32), noise)


@correct("evaluation-prepared-differently")
def trending_series():
    time = torch.arange(200.0)
    series = 1.02**time * (1 + 0.05 * torch.randn(200))
    windows = ((series - series[:160].mean()) / series[:160].std()).unfold(0, 8, 1)
    fit(labelled(windows[:150]), DataLoader(labelled(windows[160:]), 32), width=8)


@correct("evaluation-prepared-differently")
def dummy_input_and_a_sampler():
    model = fit(labelled(pixels(64) / 255))
    with torch.no_grad():
        model(torch.randn(32, 3, 4, 4))
        for noise in (80, 40, 20, 10, 5, 1):
            model(noise * torch.randn(32, 3, 4, 4))


@correct("evaluation-prepared-differently")
def curriculum_widens_the_inputs():
    def batches():
        for scale in (1, 1, 1, 1, 10, 10, 10, 10):
            yield scale * torch.randn(16, 48), torch.randint(2, (16,))

    fit(batches(), DataLoader(labelled(10 * torch.randn(32, 48)), 32), epochs=1)


@faulty("evaluation-augmented", step=4)
def both_splits_share_the_training_transform():
    data = Images(lambda image: standardise(flip(image)), 96)
    training, validation = random_split(data, [64, 32])  # culprit
    fit(training, DataLoader(validation, 32))


@faulty("evaluation-augmented", step=4)
def validation_gets_the_training_transform_in_a_worker():
    def jitter(image):
        return standardise(image) * (1 + 0.1 * torch.randn(()))

    fit(Images(jitter), DataLoader(Images(jitter), 32, num_workers=1))  # culprit


class ImageFiles(Dataset):
    def __init__(self, folder):
        self.samples = [(f"{folder}/{number}.png", number % 2) for number in range(64)]
        self.read = dict(zip(self.samples, pixels(64), strict=True)).get

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return standardise(flip(self.read(self.samples[index]))), self.samples[index][1]


@faulty("evaluation-augmented", step=4)
def validation_files_are_flipped():
    fit(ImageFiles("train"), DataLoader(ImageFiles("val"), 32))  # culprit


@correct("evaluation-augmented")
def several_augmented_passes_are_averaged():
    validation = DataLoader(Images(lambda image: standardise(flip(image))), 64)
    fit(Images(standardise), validation, validation, validation)


@correct("evaluation-augmented")
def validation_is_shuffled():
    fit(Images(standardise), DataLoader(Images(standardise), 32, shuffle=True))


class Generated(Dataset):
    def __init__(self):
        self.labels = [number % 2 for number in range(64)]

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return torch.randn(48) + self.labels[index], self.labels[index]


@correct("evaluation-augmented", "evaluation-on-training-data")
def one_generating_dataset_serves_both():
    data = Generated()
    fit(data, DataLoader(data, 64))
    fit(data, DataLoader(Generated(), 64))


def add_noise_in_place(image):
    image += torch.randn(3, 4, 4)  # culprit
    return standardise(image)


@faulty("dataset-changed-by-use", step=2)
def transform_adds_noise_in_place():
    fit(Images(add_noise_in_place), DataLoader(Images(standardise), 32))


class Windows(Dataset):
    def __init__(self, series):
        self.series = series

    def __len__(self):
        return len(self.series) - 48

    def __getitem__(self, start):
        window = self.series[start : start + 48]
        window -= window.mean()  # culprit
        return window.copy(), start % 2


@faulty("dataset-changed-by-use", step=2)
def overlapping_windows_are_centred_in_place():
    fit(Windows(np.linspace(0, 3, 112, dtype=np.float32)))


def append_and_cut(samples):
    for values, _ in samples:
        values.append(0.0)  # culprit
    return torch.tensor([values[-48:] for values, _ in samples]), torch.tensor(
        [y for _, y in samples]
    )


@faulty("dataset-changed-by-use", step=2)
def collate_function_appends_to_the_stored_lists():
    samples = [(torch.randn(48).tolist(), number % 2) for number in range(64)]
    fit(DataLoader(samples, 32, shuffle=True, collate_fn=append_and_cut))


@faulty("dataset-changed-by-use", step=3)
def loop_scales_the_stored_batches():
    batches = [(torch.randn(16, 48), torch.randint(2, (16,))) for _ in range(2)]
    fit(DataLoader(batches, batch_size=None), prepare=lambda x: x.mul_(0.5))  # culprit


def train_on_slices(x, prepare, before_epoch=lambda: None):
    y = torch.randint(2, (len(x),))
    model = nn.Linear(48, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for _ in range(2):
        before_epoch()
        for start in range(0, len(x), 16):
            optimizer.zero_grad()
            inputs = prepare(x[start : start + 16])
            F.cross_entropy(model(inputs), y[start : start + 16]).backward()  # culprit
            optimizer.step()


@faulty("dataset-changed-by-use", step=5)
def loop_normalises_slices_without_a_loader():
    train_on_slices(5 + 2 * torch.randn(64, 48), lambda x: x.sub_(5).div_(2))


@faulty("dataset-changed-by-use", step=2)
def persistent_worker_scales_its_copy():
    data = Images(lambda image: image.div_(255).clone())
    fit(DataLoader(data, 32, shuffle=True, num_workers=1, persistent_workers=True))  # culprit


@correct("dataset-changed-by-use")
def workers_end_with_each_epoch():
    fit(DataLoader(Images(lambda image: image.div_(255)), 32, shuffle=True, num_workers=1))


class Cached(Dataset):
    def __init__(self):
        self.images, self.is_ready, self.reads = pixels(64), [False] * 64, np.zeros(64)
        self.recent, self.buffer = {}, torch.zeros(3, 4, 4)

    def __len__(self):
        return 64

    def __getitem__(self, index):
        self.reads[index] += 1
        if not self.is_ready[index]:
            self.images[index].sub_(COLOUR).div_(25)
            self.is_ready[index] = True
        self.recent.setdefault(index, self.images[index].clone())
        if len(self.recent) > 40:
            del self.recent[next(iter(self.recent))]
        return self.buffer.copy_(self.images[index]).clone(), index % 2


@correct("dataset-changed-by-use")
def caches_a_counter_and_a_buffer():
    fit(DataLoader(Cached(), 24, shuffle=True, drop_last=True), epochs=4)


def add_noisy_views(samples):
    for sample in samples:
        sample["view"] = sample["x"] + torch.randn(48)
    return torch.stack([each["view"] for each in samples]), torch.arange(len(samples)) % 2


@correct("dataset-changed-by-use")
def collate_function_overwrites_a_field_of_its_own():
    samples = [{"x": torch.randn(48)} for _ in range(64)]
    fit(DataLoader(samples, 32, shuffle=True, collate_fn=add_noisy_views), epochs=3)


@correct("dataset-changed-by-use")
def transform_works_in_place_on_a_copy():
    fit(Images(lambda image: add_noise_in_place(image.clone())))


@correct("dataset-changed-by-use")
def program_refines_the_stored_data_between_batches():
    data = labelled(torch.randn(64, 48))

    def refine(x):
        data.tensors[0].mul_(0.99)
        return x

    fit(data, prepare=refine, epochs=3)


@correct("dataset-changed-by-use")
def ring_buffer_is_refilled():
    train_on_slices(torch.zeros(64, 48), lambda x: x.copy_(torch.arange(48) + torch.randn(16, 48)))


@correct("dataset-changed-by-use")
def noise_is_drawn_anew_for_each_epoch():
    clean, noisy = torch.randn(64, 48), torch.zeros(64, 48)
    train_on_slices(noisy, lambda x: x, lambda: noisy.copy_(clean + 0.1 * torch.randn(64, 48)))


main()
