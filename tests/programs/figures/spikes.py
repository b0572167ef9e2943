"""Jumps of the loss and the gradient norm: real ones, and those between unrelated figures."""

from loops import by_norm, loss_of, make, record, with_norm


def train(model, optimizer, steps, factor=lambda step: 1.0, clip=by_norm):
    for step in range(steps):
        (factor(step) * loss_of(model)).backward()
        clip(list(model.parameters()))
        optimizer.step()
        optimizer.zero_grad()


def hidden_by_clipping():
    model, optimizer = make()
    model[2].register_full_backward_pre_hook(lambda _, given: (given[0] * next(factors),))
    factors = iter([1] * 7 + [1000, 1])
    train(model, optimizer, 9, clip=with_norm)
    return []


def new_segment_on_another_scale():
    train(*make(), 7)
    train(*make(), 7, lambda step: 1000.0)
    return []


def two_optimizers(spike):
    first, second = make(), make()
    for step in range(16):
        train(*first, 1)
        if step >= 7:
            train(*second, 1, lambda _, step=step: 1000.0 * (spike if step == 14 else 1))
    return []


def vanishing_in_the_first_of_two():
    (model, optimizer), other = make(), make()
    model[0].weight.register_hook(lambda gradient: gradient * 1e-10)
    for _ in range(6):
        train(model, optimizer, 1)
        train(*other, 1)
    return []


record(
    {
        "hidden_by_clipping": hidden_by_clipping,
        "new_segment_on_another_scale": new_segment_on_another_scale,
        "late_optimizer_on_another_scale": lambda: two_optimizers(1),
        "in_the_second_optimizer": lambda: two_optimizers(10),
        "vanishing_in_the_first_of_two": vanishing_in_the_first_of_two,
    }
)
