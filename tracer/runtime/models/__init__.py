"""What the recorder knows about the user's models.

catalog.py       which model each module belongs to, and the names of a model's tensors
module_cache.py  caches the walk over a model's modules
declaration.py   the `model` event, which introduces a model
weights.py       reads weights and gradients
main_gradients.py  gradients that accumulate in `main_grad`, as Megatron's do
freed_losses.py  losses whose memory a pipeline schedule has freed
constructors.py  finds the tensors that a module's constructor leaves uninitialised
unwritten.py     watches uninitialised tensors until they are written or used
forward_code.py  finds the attributes that a module's `forward` can read
train_modes.py   the train and eval flags of a model's layers
"""
