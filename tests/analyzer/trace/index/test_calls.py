"""The table of calls has everything that steps depend on, so equal tables mean equal steps."""

import ast
import importlib
import inspect

import numpy as np
import pytest

from ranktrace._analyzer.trace import steps
from ranktrace._analyzer.trace.index import calls
from ranktrace._analyzer.trace.index.rank_index import index_of
from ranktrace._tracer.format.vocabulary import KIND_SPECS, Kind

TRACE_MODEL = "ranktrace._analyzer.trace."


def syntax_trees(module, found):
    """Return the source of a module and of those of the trace model that it imports, by name."""
    if module.__name__ not in found:
        found[module.__name__] = tree = ast.parse(inspect.getsource(module))
        for node in tree.body:
            if isinstance(node, ast.ImportFrom) and node.module.startswith(TRACE_MODEL):
                syntax_trees(importlib.import_module(node.module), found)
    return found


def definitions(trees):
    """Return the functions and constants by their names, and the methods by `.name`."""
    found = {}
    for tree in trees:
        for node in tree.body:
            if isinstance(node, ast.FunctionDef):
                found.setdefault(node.name, []).append(node)
            elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
                found.setdefault(node.targets[0].id, []).append(node)
            elif isinstance(node, ast.ClassDef):
                for method in node.body:
                    if isinstance(method, ast.FunctionDef):
                        name = node.name if method.name.startswith("__") else f".{method.name}"
                        found.setdefault(name, []).append(method)
    return found


def looked_up_key(node):
    """Return the constant in `x["key"]`, `x.get("key")` or `"key" in x`, and otherwise None."""
    match node:
        case (
            ast.Subscript(slice=ast.Constant(key))
            | ast.Call(func=ast.Attribute(attr="get"), args=[ast.Constant(key), *_])
            | ast.Compare(left=ast.Constant(key))
        ):
            return key
    return None


@pytest.fixture(scope="module")
def step_division():
    """Every syntax node that `divide_into_steps` can reach, going by names alone."""
    unvisited = definitions(syntax_trees(steps, {}).values())
    pending = unvisited.pop(steps.divide_into_steps.__name__)
    reached = []
    while pending:
        for node in ast.walk(pending.pop()):
            reached.append(node)
            if isinstance(node, ast.Name):
                pending += unvisited.pop(node.id, [])
            elif isinstance(node, ast.Attribute):
                pending += unvisited.pop(f".{node.attr}", [])
    return reached


def test_it_has_all_kinds_that_steps_depend_on(step_division):
    used = set()
    for node in step_division:
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "Kind":
            used.add(getattr(Kind, node.attr))
    assert Kind.ZERO_GRAD in used  # it is several calls away
    assert used <= calls.STEP_KINDS | calls.SUMMARISED_KINDS


def test_it_has_all_details_that_steps_depend_on(step_division):
    keys = set()
    for spec in KIND_SPECS.values():
        keys.update(inspect.get_annotations(spec.details), inspect.get_annotations(spec.outcome))
    used = set(map(looked_up_key, step_division)) & keys
    assert {"grad", "raised", "new_optimizer"} <= used  # one for each way to look up a key
    assert used <= {
        *calls.STEP_DETAILS,
        *calls.SUMMARISED_DETAILS,
    }


def have_equal_patterns(make_run, program):
    ours, theirs = (index_of(rank).calls.pattern for rank in make_run(program, 2).ranks.values())
    return np.array_equal(ours, theirs)


def test_values_and_timing_are_not_in_the_pattern(make_run):
    def program(rank):
        if rank.number:
            rank.event("warning", "UserWarning", message="slow")
        bucket = rank.begin("collective", "all_reduce")
        if rank.number:
            rank.end(bucket, "collective")
        rank.step(0, lr=0.1 + rank.number)
        if not rank.number:
            rank.end(bucket, "collective")

    assert have_equal_patterns(make_run, program)


def test_a_framework_that_keeps_gradients_on_one_rank_is_in_the_pattern(make_run):
    def program(rank):
        with rank.call("framework_backward", keeps_gradients=bool(rank.number)):
            rank.backward(0)

    assert not have_equal_patterns(make_run, program)
