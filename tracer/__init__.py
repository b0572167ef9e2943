"""Records training: everything that runs inside the user's processes, and the trace format.

launch/         starts the command, and injects the recorder into each of its Python processes
runtime/        the recorder
probes/         one file for each thing that is observed, such as optimizers or collectives
adapters/       one file for each framework, such as DDP or DeepSpeed
fingerprint/    computes the fingerprints of tensors
torch_private/  wrappers of private torch APIs
format/         writes and reads the files; the only part that the analyzer imports
"""
