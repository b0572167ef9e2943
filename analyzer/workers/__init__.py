"""Does the work for each rank of a large run in parallel. docs/scale.md is the user's side.

executor       `Executor.map`, which chooses between this process, local workers and a cluster
indexing       has workers read each rank, and keeps only its index and its summaries
processes      local worker processes
cluster        the workers of a Dask cluster
cluster_tasks  checks that a cluster's worker has the same code and sees the same files
tasks          runs a pickled task, and carries back its result or its exception
progress       the progress bar
"""
