"""What the ranks of a run did together. The distributed rules and `diff` build on this.

collectives          matches each collective call with its counterparts on the other ranks
suspect_results      which results of collectives and of DDP's averaging need a closer look
wrong_results        audits those suspects tensor by tensor
gradient_scaling     the factor between the ranks' own gradients and the applied ones
data_parallel        the ranks that average their gradients, and the steps that they share
same_data            which of those ranks got the same batches, and why
unequal_gradients    why replicas' gradients differ, going by the reductions in the trace
unreduced_shards     updates of a distributed optimizer whose gradients nothing has averaged
received_non_finite  which ranks were only handed a NaN, with an activation or its gradient
parameter_placement  which ranks hold each parameter, or a shard of it
own_parameters       the experts and shards that only one rank trains, and so must save
sharded_evaluations  each evaluation on a rank, and whether its result is shared before it is used
replicas/            which ranks should hold the same values, and where they do not
ddp/                 backward passes under DistributedDataParallel, and why one did not average
hangs/               where ranks were last seen, and in which collectives they still wait
"""
