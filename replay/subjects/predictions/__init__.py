"""What a taped backward pass shows of a model's predictions, its targets and its inputs.

Nothing here goes by names. Predictions are found by the ops of the loss, targets and padding by
their values, and what a prediction reads by its derivative with respect to the inputs. That is
exactly zero for an input that is masked, and misses only what passes through a discrete choice.

What experiments use:

- `analysis.py`     `PredictionAnalysis`, which is computed once for each backward. Start here.
- `readings.py`     Measures which positions the predictions of a sequence's own tokens read.
- `edges.py`        Finds targets that are wrong or lost at the edges of chunks and shards.
- `copies.py`       Finds targets that are equal to elements of an input.
- `leaks.py`        Measures whether those are read, and tells that from an autoencoder.
- `crossing.py`     Finds the op at which influence passes from one position to another.
- `mixing.py`       The same for samples, where it also tells deliberate mixing from mistakes.
- `dropped.py`      Finds inputs that are encoded, and whose encoding is then dropped.
- `lines.py`        Chooses the lines of source that a finding shows.

What the analysis is made of:

- `lineage.py`      Which values follow from the weights and from the inputs.
- `inputs.py`       The tokens and real values that the model is given.
- `heads.py`        The ops at which predictions meet their targets.
- `grids.py`        Follows a head's rows back to their samples and positions.
- `prediction.py`   `Prediction`: the rows of one term of the loss, with their targets.
- `influence.py`    One run of the tape, through which gradients are sent back many times.
- `companions.py`   The masks, lengths and positions that come with the inputs.
- `padding.py`      Finds padding.
- `documents.py`    Finds packed documents.
- `alignment.py`    Finds the shift at which targets are a sequence's own tokens.
- `sequences.py`    `InputSequence`: an input with its batch axis, its padding and its alignments.
"""
