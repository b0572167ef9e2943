"""Compares a run with good runs (`trace check --against`), for the rules named `*-changed`.

The run that is checked is called `current` throughout, and the one that the user trusts `good`.

What a rule is given and yields:
    change            `@baseline_rule`, and the `Change` that such a rule yields
    rank_pair         a rank beside its counterpart in the good run, and lines to point at
    run_pair          what the two runs have in common, and so what can be compared
    matched_rank      one rank of either run, under the current run's model and parameter names

What rules compare:
    invariants        general ways in which something held in the good run and no longer does
    step_calls        the calls of a step
    collectives       the collectives of a step
    operations        the operations in the autograd graph
    param_groups      the hyperparameters of each parameter group, step by step
    trained_tensors   which tensors were trained, and when
    source_hints      what the source and the command line say about the intended training
    first_divergence  with the same seed and data, the first value that differs (`divergence`);
                      `same_samples` tells other preprocessing from other data

What the engine calls:
    good_runs         applies a rule against each good run, and keeps what held in all
    causes            drops the changes that a fault explains, and nests the rest
"""
