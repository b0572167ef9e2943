"""What happened in training on one rank, as typed objects that rules and reports can ask about.

| Topic | Files |
|---|---|
| Updates | `update_effects` (what moved), `update_ratios` (how far), `optimizers` |
| Their size and direction | `weight_changes`, `optimizer_families`, `update_multiples` |
| Gradients | `gradient_history`, `gradient_reuse`, `gradient_discards`, `gradient_norms` |
| | `accumulation`, `zero_gradients` |
| Backward passes | `applied_backwards`, `autograd_graphs`, `loss_scaling` |
| Forward passes | `forward_passes` (modes), `forward_purpose`, `evaluations` |
| Models | `models`, `weight_history`, `checkpoints` |
| Saving and resuming | `saved_weights`, `resumes`, `resumed_rates`, `resumed_data` |
| The batches of an optimizer | `trained_batches`, `changed_datasets` |
| Copies (EMA, target, reference) | `model_copies`, `copy_uses`, `partial_copies` |
| | `averages`, `self_updates`, `initial_weights` |
| Schedules | `lr_schedules`, `lr_decay` |
| Data and randomness | `data_loading`, `epochs`, `unchanging_inputs`, `rng` |
| Samples in training and evaluation | `sample_uses`, `input_statistics` |
| Samples that both share | `evaluation_overlap`, `evaluation_data`, `sample_overlap` |
| Numbers | `step_metrics` (loss, rate and norms of a step), `spikes`, `non_finite` |

These files state facts, and the rules decide which are faults. A function under `@cached` is
computed once for each rank, however many rules call it.
"""
