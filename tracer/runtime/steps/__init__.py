"""The parts of a training step, and the live count of steps.

counter.py           predicts, while training runs, which step each event is in
read_schedule.py     leaves out the large readings of most steps, on a device without the kernel
without_update.py    tells the counter of steps that end without an optimizer's update
optimizer_step.py    observes `optimizer.step()`: hyperparameters, gradients and new weights
autograd_graph.py    describes the graph behind a loss
schedule_numbers.py  finds the integers, such as a length, inside a learning-rate function
attached_schedulers.py  says which scheduler an optimizer has, even one that never steps
"""
