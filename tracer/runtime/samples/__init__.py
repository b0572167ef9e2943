"""Records single samples, so that rules can compare an evaluation's data with the training's.

The user's dataset is never asked for a sample: what it stores is read from its attributes.

model_inputs.py    the samples that a forward pass is given
loaded_samples.py  the samples of a batch, as their dataset stores them
dataset_writes.py  notices that the use of a batch changes what its dataset stores
write_finder.py    finds the line that makes such a change
datasets.py        numbers datasets, and follows an index through those that wrap others
stored_data.py     finds the arrays and lists in which a dataset keeps its samples
budget.py          decides which calls are read
summaries.py       hashes and statistics of samples, in NumPy
readings.py        puts those into the form that a trace stores
"""
