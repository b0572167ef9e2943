"""A snapshot finds the variables of the user's program, and a replay can assign to them."""

import threading
from collections import deque

import torch

from ranktrace._tracer.runtime.snapshots.user_state import find_user_variables


class Holder:
    def __init__(self):
        self.count, self.parts = 3, {"a": [1.5, torch.ones(1)]}


def names(function):
    variables = find_user_variables([])
    return {each.name: each for each in variables if each.owner == function.__name__}


def test_variables_and_attributes_are_found_and_can_be_set():
    holder, step = Holder(), 1
    found = names(test_variables_and_attributes_are_found_and_can_be_set)
    assert found["holder.parts.a.1"].value is holder.parts["a"][1]
    assert "holder.parts.a.0" not in found
    found["step"].rebind(7)
    found["holder.count"].rebind(4)
    assert (step, holder.count) == (7, 4)


def test_a_queue_that_another_thread_fills_is_no_obstacle():
    queue, done = deque([[0]] * 4000, maxlen=4000), threading.Event()

    def fill():
        while not done.is_set():
            queue.append([0])

    thread = threading.Thread(target=fill)
    thread.start()
    try:
        for _ in range(10):
            assert "queue.3999" in names(test_a_queue_that_another_thread_fills_is_no_obstacle)
    finally:
        done.set()
        thread.join()
