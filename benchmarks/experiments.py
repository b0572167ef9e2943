"""What the experiments of `trace verify` cost on distilgpt2: `python -m benchmarks.experiments`.

One process trains a few steps, and then one more step with all experiments, at the end of which it
saves the model. Times are CPU times on one thread. Memory is the peak of the resident set, less
what the process had before it loaded the model. This downloads distilgpt2.
"""

import argparse
import resource
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2LMHeadModel

import ranktrace
from ranktrace._analyzer.check.experiments import all_experiments
from ranktrace._replay.verify.experiment import ExperimentOutcome
from ranktrace._replay.verify.runner import ExperimentRunner
from ranktrace._tracer.runtime.attach import the_recorder

MODEL = "distilbert/distilgpt2"
TEXT = Path(__file__).parent.parent / "README.md"
PLAIN_STEPS = 3  # the first of them makes the optimizer's state, and is not timed


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def measure(names: list[str], samples: int, tokens: int, folder: Path) -> None:
    recorder = the_recorder()
    runner = ExperimentRunner(recorder, names)
    ids = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(TEXT.read_text())["input_ids"])
    rows = ids.repeat(samples * tokens * (PLAIN_STEPS + 1) // len(ids) + 1).unfold(
        0, tokens, tokens
    )
    batches = iter(DataLoader(rows, batch_size=samples))
    before_model = peak_gigabytes()
    model: GPT2LMHeadModel = AutoModelForCausalLM.from_pretrained(MODEL).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

    def train_one_step() -> None:
        batch = next(batches)
        optimizer.zero_grad()
        model(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()

    def seconds_of(work, *args) -> float:
        started = time.process_time()
        work(*args)
        return time.process_time() - started

    step = statistics.mean([seconds_of(train_one_step) for _ in range(PLAIN_STEPS)][1:])
    save = seconds_of(model.save_pretrained, folder / "plain")
    plain_peak = peak_gigabytes() - before_model
    started = time.process_time()
    recorder.guarded(runner.begin)
    train_one_step()
    model.save_pretrained(folder / "examined")
    report = recorder.guarded(runner.close)
    extra = time.process_time() - started - step - save
    peak = peak_gigabytes() - before_model

    for name, outcome in report.outcomes.items():
        print(f"{name:32} {outcome.seconds:6.1f} s by the clock  {describe(outcome)}")
    print(f"a step of {samples} x {tokens} tokens: {step:.2f} s, {plain_peak:.2f} GB")
    print(f"the experiments add {extra:.1f} s, which is {extra / step:.1f} steps")
    print(f"their peak is {peak:.2f} GB, which is {peak / plain_peak:.2f} times a step's")


def describe(outcome: ExperimentOutcome) -> str:
    if not outcome.examined:
        return f"skipped, as {outcome.obstacles[0]}"
    return "; ".join(violation.message for violation in outcome.violations) or "nothing found"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--only", type=lambda text: text.split(","), help="names of experiments")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    names = args.only or [each.name for each in all_experiments()]
    with tempfile.TemporaryDirectory() as scratch, ranktrace.record(Path(scratch, "run")):
        measure(names, args.samples, args.tokens, Path(scratch))


if __name__ == "__main__":
    main()
