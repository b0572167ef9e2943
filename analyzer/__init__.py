"""Offline analysis of recorded runs. Never imports torch. Private to ranktrace.

Read in this order. Each part builds on those above it.

A run
    opening, listing     find a run's folder and open it
    strangers, allowance notice files of other runs; cap what reading may cost
    run, rank            the ranks of one attempt; one process
    events, updates      calls with their tensors; what an optimizer's call came to
    steps                divides events into steps, with `dropping` and `lookup`
    story, lazy          a rank's steps, read whole or only when they are asked for
    stored, kept         what a trace holds besides fingerprints; its whole tensors

Working things out once
    remembering          caches a function of a run or a rank. A *summary* is one that is small.
    survey, executor/    work out each rank's summaries on other processes

What one rank did
    models, parameters   what it holds
    effects              what each update did to each parameter
    loading, restores    passes over data loaders; loads of saved state
    scaling, schedules   loss scalers; learning-rate schedulers, with `decay`
    graphs, randomness   autograd graphs; draws from generators
    figures              a step's loss, norm and time, with `losses`, `gradient_norms`,
                         `update_sizes` and `outliers`
    history              one tensor through a run
    queues, whereabouts  how far its device is; where it was last seen

What ranks did together
    differences          between sets of tensors; also `weights`, `sketches` and `hyperparameters`
    collectives, waits   calls matched across ranks into *meetings*; those that are still open
    replicas/            who should agree, and where they do not
    audit, sums          which results of collectives need a closer look

Judging
    rule, finding, needs a rule's check yields *faults*, which `check` makes into *findings*
    rules/               one file for each rule
    baseline/            what the rules that need a good run build on
    config, config_file  the user's settings, with `expectations` and `own_rules`
    check, follow        apply the rules: once, or while a job runs
    diff/                where two ranks or two runs part ways

Rendering
    report/, export/     text, JSON and HTML; Parquet and Perfetto
    words                numbers and lists in sentences
"""
