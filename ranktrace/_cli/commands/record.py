"""`trace record`: its options. `_cli/recording.py` does the work."""

from pathlib import Path
from typing import Any

import click

from ranktrace._cli.options import PATH, config_options, joined


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-o", "--output", type=PATH, metavar="RUN", help="Default: traces/<time>-<script>.")
@click.option("--force", is_flag=True, help="Replace an earlier job's run of that name.")
@click.option(
    "-n",
    "--ranks",
    type=click.IntRange(min=1),
    metavar="N",
    help="Start N local ranks through torchrun.",
)
@click.option(
    "--job-id", metavar="ID", help="Joins the commands of one job, on several nodes, in one RUN."
)
@click.option(
    "--level",
    type=click.Choice(["step", "module", "op"]),
    help="step (the default); module adds every submodule's tensors; op adds every ATen op.",
)
@click.option(
    "--steps",
    metavar="A:B",
    multiple=True,
    callback=joined,
    help="Only these steps get the deeper level and --keep.",
)
@click.option(
    "--match", metavar="GLOB", multiple=True, help="Only these modules get the deeper level."
)
@click.option(
    "--keep",
    metavar="WHAT",
    multiple=True,
    callback=joined,
    help="Store whole tensors: any of weights,grads,inputs,activations,optimizer,collectives.",
)
@click.option(
    "--snapshot-every",
    type=click.IntRange(min=0),
    metavar="N",
    help="Steps between snapshots; 0 for none. Default: as often as 1% of the time allows.",
)
@click.option(
    "--max-size",
    metavar="SIZE",
    help="Drop old detail and snapshots beyond this. Default: 50GB or a quarter of the free "
    "space, if less, and snapshots take at most half of what is left.",
)
@click.option(
    "--stop-on",
    type=click.Choice(["error", "warning"]),
    help="Check while recording, and end the job at the first such finding.",
)
@config_options
@click.option("--deterministic", is_flag=True, help="Turn on PyTorch's deterministic settings.")
@click.argument(
    "words", metavar="SCRIPT.py [ARGS]... | -- COMMAND...", nargs=-1, type=click.UNPROCESSED
)
def record(
    output: Path | None,
    force: bool,
    ranks: int | None,
    job_id: str | None,
    stop_on: str | None,
    config_file: Path | None,
    rule_files: tuple[Path, ...],
    words: tuple[str, ...],
    **settings: Any,  # the options that `parse_settings` takes
) -> int:
    """Run a training script, unmodified, and record every rank.

    The command's output, signals and exit status pass through.

    \b
    trace record train.py --epochs 3
    trace record -n 4 train.py
    trace record -o runs/big -- torchrun --nproc-per-node 8 train.py
    trace record --level op --steps 100:102 --match 'encoder.*' train.py
    trace record -- accelerate launch train.py
    """
    from ranktrace._analyzer.check.config_file import load_config
    from ranktrace._cli.recording import record_command
    from ranktrace._tracer.format.hdf5 import metadata_process
    from ranktrace._tracer.format.run_folder import RUNS
    from ranktrace._tracer.format.settings import parse_settings
    from ranktrace._tracer.launch.supervisor.output_folder import free_bytes

    if not words:
        raise click.UsageError("Name a script, or a command after --.")
    if job_id is not None and not job_id.strip():
        raise click.UsageError("--job-id is empty.")
    # This command reads only what its own job writes, so it needs no guard against crafted files.
    click.get_current_context().with_resource(metadata_process.in_this_process())
    config = load_config(config_file, rule_files)
    return record_command(
        words,
        parse_settings(**settings, free_bytes=free_bytes(output or RUNS)),
        config,
        output=output,
        force=force,
        ranks=ranks,
        job_id=job_id,
        stop_on=stop_on,
    )
