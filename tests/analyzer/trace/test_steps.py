import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ranktrace._analyzer.trace.steps import StepEnding
from tests.fabricate import fabricate, healthy


def endings(run):
    return [str(step.ending) for step in run.rank(0).steps[:-1]]


def kinds(step):
    return [event.kind for event in step.events]


def test_an_update_ends_a_step_and_what_follows_is_the_tail(make_run):
    run = make_run(healthy)
    assert endings(run) == ["update"] * 4
    assert kinds(run.rank(0).steps[1]) == ["forward", "backward", "optimizer_step"]
    assert (run.rank(0).steps[4].ending, kinds(run.rank(0).steps[4])) == (StepEnding.TAIL, ["exit"])


def test_what_lies_between_two_updates_belongs_to_the_later_step(make_run):
    def program(rank):
        for number in range(2):
            rank.step(number)
            with rank.call("scheduler_step", "StepLR"):
                pass

    assert [event.step for event in make_run(program).rank(0).of_kind("scheduler_step")] == [1, 2]


def test_micro_batches_are_one_step(make_run):
    def program(rank):
        for batch in range(6):
            rank.forward(batch)
            rank.backward(batch)
            if batch % 3 == 2:
                rank.update()

    assert make_run(program).step_count == 2


def test_nested_steps_are_one_update_and_an_empty_wrapper_is_none(make_run):
    def program(rank):
        for batch in range(4):
            rank.forward(batch)
            rank.backward(batch)
            with rank.call("optimizer_step", "Wrapper", wrapper=True):
                if batch % 2:
                    rank.update()

    assert make_run(program).step_count == 2


@pytest.mark.parametrize(
    "steps",
    [
        "DG D DG",
        "C CATAT C CATAT",  # a delayed actor
        "A A A B B B",  # another phase
        "A A A B",
        "A A DG DG DG",
        "A A A B B B C C C",
        "A A" + 20 * " B" + " BA",  # too many to be one step
        ".GD .D .D .DG",  # a dot is a new batch
        ".A .A .B .B .A .A",
    ],
)
def test_a_step_lasts_until_its_first_optimizer_is_updated_again(make_run, steps):
    def program(rank):
        for number, optimizer in enumerate(steps.replace(" ", "")):
            if optimizer == ".":
                with rank.call("batch", "DataLoader"):
                    continue
            rank.forward(number)
            rank.backward(number)
            rank.update(optimizer=optimizer)

    found = make_run(program).rank(0).steps[:-1]
    names = ["".join(update.call.subject for update in step.updates) for step in found]
    assert names == steps.replace(".", "").split()


def test_an_optimizer_that_replaces_another_starts_its_own_step(make_run):
    def program(rank):
        for number, optimizer in enumerate(["Adam", "Adam", "Adam#2", "Adam#2"]):
            rank.step(number, optimizer=optimizer)

    assert make_run(program).step_count == 4


def test_a_step_that_the_scaler_skips_counts(make_run):
    def program(rank):
        for batch in range(3):
            rank.forward(batch)
            rank.backward(batch)
            with rank.call("scaler_step", "GradScaler"):
                if batch == 1:
                    rank.update()
            rank.gradients = {}

    assert endings(make_run(program)) == ["skipped", "update", "skipped"]


def dropping(batches):
    def program(rank):
        rank.forward(batches[0])
        rank.backward(0)
        rank.gradients = {}
        rank.forward(batches[1])
        rank.backward(1)
        rank.update()

    return program


def test_dropped_gradients_end_a_step_only_before_a_new_batch(make_run):
    assert endings(make_run(dropping(["a", "b"]))) == ["skipped", "update"]
    assert endings(make_run(dropping(["a", "a"]))) == ["update"]


def test_inputs_made_from_one_loaded_batch_are_no_new_batch(make_run):
    def adversarial(rank):
        with rank.call("batch", "DataLoader"):
            pass
        dropping(["clean", "perturbed"])(rank)

    assert endings(make_run(adversarial)) == ["update"]


def test_a_loop_without_an_optimizer_has_steps(make_run):
    def program(rank):
        for batch in range(6):
            rank.forward(batch)
            rank.backward(batch)
            if batch % 2:
                rank.weights = {n: w - rank.gradients[n] for n, w in rank.weights.items()}
                rank.gradients = {}

    assert endings(make_run(program)) == ["by hand"] * 3


def test_a_lone_backward_is_the_tail(make_run):
    run = make_run(lambda rank: (rank.forward(0), rank.backward(0)))
    assert run.step_count == 0
    assert "backward" in kinds(run.rank(0).steps[0])


def test_an_update_inside_backward_ends_its_step_when_that_returns(make_run):
    def program(rank):
        rank.forward(0)
        with rank.call("framework_backward", "engine.backward"):
            rank.backward(0)
            rank.update()
            rank.collective("all_gather")

    assert "collective" in kinds(make_run(program).rank(0).steps[0])


def test_an_update_that_never_returned_ends_nothing(make_run):
    def program(rank):
        rank.step(0)
        rank.begin("optimizer_step", "SGD")
        rank.exits = False

    assert make_run(program).step_count == 1


@given(st.lists(st.sampled_from(["forward", "backward", "A", "B", "drop"]), max_size=25))
def test_any_order_of_calls_is_divided_without_loss(tmp_path_factory, calls):
    def program(rank):
        for number, call in enumerate(calls):
            if call == "drop":
                rank.gradients = {}
            elif call in ("A", "B"):
                rank.update(optimizer=call)
            else:
                getattr(rank, call)(number)

    rank = fabricate(tmp_path_factory.mktemp("steps"), program).rank(0)
    assert [event for step in rank.steps for event in step.events] == rank.events
    assert len(rank.updates) == calls.count("A") + calls.count("B")
    for step in rank.steps:
        optimizers = [event.subject for event in step.of_kind("optimizer_step")]
        assert optimizers == [update.call.subject for update in step.updates]
        assert not set(optimizers[:1]) & set(optimizers[1:])


BACKWARD_LINE = 99
STEP = st.tuples(
    st.sampled_from(["plain", "nested", "two optimizers", "overflow", "dropped", "retried"]),
    st.integers(1, 3),  # micro-batches
    st.booleans(),  # a validation and a scheduler come first
)


@settings(max_examples=40)
@given(st.lists(STEP, max_size=6), st.booleans())
def test_steps_are_numbered_as_the_loop_numbers_them(tmp_path_factory, plan, crashes):
    """Each event's line is its step plus 1, apart from the loop's one call of backward."""
    plan = [*plan, ("plain", 1, False)]

    def program(rank):
        for line, (style, micro_batches, validates) in enumerate(plan, start=1):
            if validates:
                rank.forward("held out", line, grad=False)
                rank.event("scheduler_step", "StepLR", line)
            if style == "retried":
                rank.forward((line, 0), line)
                rank.backward("first try", line)
                rank.gradients = {}
            for batch in range(micro_batches):
                rank.forward((line, batch), line)
                rank.backward((line, batch), BACKWARD_LINE)
            if style == "overflow":
                with rank.call("scaler_step", "GradScaler", line):
                    pass
            elif style == "nested":
                with rank.call("optimizer_step", "Wrapper", line, wrapper=True):
                    rank.update(line)
            elif style != "dropped":
                for optimizer in ["SGD", "Adam"][: 1 + (style == "two optimizers")]:
                    rank.update(line, optimizer, clear=False)
            rank.gradients = {}
        if crashes:
            rank.forward("last", len(plan) + 1)
            rank.begin("backward", line=len(plan) + 1)
            rank.exits = False

    run = fabricate(tmp_path_factory.mktemp("steps"), program)
    events = [event for event in run.rank(0).events if event.stack]
    events = [event for event in events if event.stack[0].line != BACKWARD_LINE]
    assert [event.step + 1 for event in events] == [event.stack[0].line for event in events]
    assert endings(run) == [
        "skipped" if style in ("overflow", "dropped") else "update" for style, *_ in plan
    ]
