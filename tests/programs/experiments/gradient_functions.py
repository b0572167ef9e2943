"""Custom autograd Functions and ops: wrong ones, right ones, and those that differ on purpose."""

import numpy as np
import torch
import torch.nn.functional as F
from gradient_training import WIDTH, Lambda, around, batches, train
from harness import correct, faulty, main
from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint

RANKS = 1


class Swish(Function):
    @staticmethod
    def forward(ctx, x, is_right):
        ctx.save_for_backward(x)
        ctx.is_right = is_right
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        gate = x.sigmoid()
        if ctx.is_right:
            return grad * (gate + x * gate * (1 - gate)), None
        return grad * gate, None  # culprit


swish = Swish.apply  # bound before anything is observed


@faulty("wrong-custom-backward", says="Swish in 1 returns a gradient for `x`")
def product_rule_forgotten():
    train(around(lambda x: swish(x, False)))


@faulty("wrong-custom-backward")
def wrong_under_autocast():
    train(around(lambda x: swish(x, False)), autocast=True)


@faulty("wrong-custom-backward")
def wrong_inside_a_reentrant_checkpoint():
    train(around(lambda x: checkpoint(swish, x, False, use_reentrant=True)))


@correct("wrong-custom-backward", "wrong-gradient")
def right_under_autocast_and_checkpoint():
    train(
        around(lambda x: checkpoint(swish, swish(x, True), True, use_reentrant=True)), autocast=True
    )


class NumpySoftplus(Function):
    @staticmethod
    def forward(ctx, x, is_right):
        ctx.x, ctx.is_right = x.detach().numpy().astype(np.float32), is_right
        return torch.from_numpy(np.log1p(np.exp(2 * ctx.x)) / 2)

    @staticmethod
    def backward(ctx, grad):  # culprit
        slope = 1 / (1 + np.exp(-(2 if ctx.is_right else 1) * ctx.x))
        return torch.from_numpy(grad.numpy() * slope), None


@faulty("wrong-custom-backward", says="0.weight")
def opaque_forward_wrong_backward():
    train(around(lambda x: NumpySoftplus.apply(x, False)))


@correct("wrong-custom-backward", "wrong-gradient")
def opaque_forward_right_backward():
    train(around(lambda x: NumpySoftplus.apply(x, True)))


class KernelSquare(Function):
    """Writes into a tensor that torch has made, as a Triton kernel does."""

    @staticmethod
    def forward(ctx, x, into_clone, factor):
        ctx.save_for_backward(x)
        ctx.factor = factor
        out = x.clone() if into_clone else torch.empty_like(x)
        np.square(x.detach().numpy(), out=out.numpy())
        return out + 1

    @staticmethod
    def backward(ctx, grad):
        return ctx.factor * grad * ctx.saved_tensors[0], None, None  # culprit


@faulty("wrong-custom-backward")
def kernel_lacks_a_factor():
    train(around(lambda x: KernelSquare.apply(x, False, 1)))


@correct("wrong-custom-backward", "wrong-gradient")
def kernel_into_a_clone():
    train(around(lambda x: KernelSquare.apply(x, True, 2)))


class FusedSquaredError(Function):
    """Computes its gradient in the forward, and should scale it by what arrives."""

    @staticmethod
    def forward(ctx, prediction, target, scales):
        ctx.gradient, ctx.scales = 2 * (prediction - target) / target.numel(), scales
        return (prediction - target).square().mean()

    @staticmethod
    def backward(ctx, grad):  # culprit
        return ctx.gradient * (grad if ctx.scales else 1), None, None


@faulty("wrong-custom-backward", says="75% away")
def fused_loss_ignores_its_weight():
    train(around(nn.Tanh()), loss_of=lambda p, y: FusedSquaredError.apply(p, y, False) / 4)


@correct("wrong-custom-backward", "wrong-gradient")
def fused_loss_stops_at_a_teacher():
    teacher, student = around(nn.Tanh()), around(nn.Tanh())
    optimizer = torch.optim.SGD(student.parameters(), lr=0.05)
    for x, _ in batches():
        optimizer.zero_grad()
        (FusedSquaredError.apply(student(x), teacher(x), True) / 4).backward()
        optimizer.step()


class Affine(Function):
    @staticmethod
    def forward(x, scale, shift):
        return x * scale + shift

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs[:2])

    @staticmethod
    def backward(ctx, grad):  # culprit
        x, scale = ctx.saved_tensors
        return grad * scale, (grad * x).sum(0), None


@faulty("wrong-custom-backward", says="no gradient for `shift`")
def a_weight_gets_none():
    layer = Lambda(lambda x: Affine.apply(x, layer.scale, layer.shift))
    layer.scale, layer.shift = nn.Parameter(torch.ones(WIDTH)), nn.Parameter(torch.zeros(WIDTH))
    train(around(layer))


def cube_op(factor):
    @torch.library.custom_op("programs::cube", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        return x**3

    def save(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    def backward(ctx, grad):
        return factor * grad * ctx.saved_tensors[0] ** 2  # culprit

    cube.register_autograd(backward, setup_context=save)
    return cube


@faulty("wrong-custom-backward", says="programs::cube")
def registered_backward_wrong():
    train(around(cube_op(2)))


@correct("wrong-custom-backward", "wrong-gradient")
def registered_backward_right():
    train(around(cube_op(3)))


class Shrink(Function):
    """Has a sign and a clamp, and is continuous all the same."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sign() * (x.abs() - 0.2).clamp(min=0) ** 2

    @staticmethod
    def backward(ctx, grad):
        return grad * (ctx.saved_tensors[0].abs() - 0.2).clamp(min=0)  # culprit


@faulty("wrong-custom-backward", says="50% away")
def shrinkage_lacks_a_factor():
    train(around(Shrink.apply))


class SeededDropout(Function):
    generator = torch.Generator().manual_seed(0)

    @staticmethod
    def forward(ctx, x):
        return 2 * x * (torch.rand(x.shape, generator=SeededDropout.generator) > 0.5)

    @staticmethod
    def backward(ctx, grad):
        is_kept = torch.rand(grad.shape, generator=SeededDropout.generator) > 0.5
        return 2 * grad * is_kept  # culprit


@faulty("wrong-custom-backward")
def mask_drawn_again_in_backward():
    train(around(SeededDropout.apply))


def function_of(forward, backward):
    """Return the `apply` of a Function of one tensor. `backward` is given it and the gradient."""

    class Custom(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return backward(ctx.saved_tensors[0], grad)

    return Custom.apply


def side_by_side(*functions):
    """Each gets its own backward, since none is behind another."""
    return around(lambda x: sum(function(x) for function in functions) / len(functions))


def through_numpy(function):
    return lambda x: torch.from_numpy(function(x.detach().numpy())).to(x.dtype)


def bump(x, grad):
    return grad / (1 + 4 * x.abs()) ** 2


@correct("wrong-custom-backward", "wrong-gradient")
def reversal_and_straight_through():
    reverse = function_of(lambda x: x.view_as(x), lambda x, grad: -0.1 * grad)
    scale = function_of(torch.clone, lambda x, grad: 0.5 * grad)
    binarize = function_of(
        lambda x: x.sign() * x.abs().mean(), lambda x, grad: grad * (x.abs() < 1)
    )
    to_int8 = function_of(
        lambda x: (x * 16).to(torch.int8) / 16 + 0.1 * x, lambda x, grad: 1.1 * grad
    )
    squash = function_of(torch.tanh, lambda x, grad: grad)
    train(side_by_side(reverse, scale, binarize, to_int8, squash))


@correct("wrong-custom-backward", "wrong-gradient")
def surrogates():
    spike = function_of(lambda x: (x > 0).float(), bump)
    reset = function_of(lambda x: x - (x > 0.5).float(), lambda x, grad: grad - bump(x, grad))
    smooth_relu = function_of(torch.relu, lambda x, grad: grad * (3 * x).sigmoid())
    bound = function_of(lambda x: x.clamp(min=0), lambda x, grad: grad * ((x >= 0) | (grad < 0)))
    truncated_exp = function_of(torch.exp, lambda x, grad: grad * x.clamp(max=0.2).exp())
    train(side_by_side(spike, reset, smooth_relu, bound, truncated_exp))


@correct("wrong-custom-backward", "wrong-gradient")
def opaque_surrogates():
    spike = function_of(through_numpy(lambda x: x > 0), bump)
    quantize = through_numpy(lambda x: np.round(x / abs(x).max() * 7) * abs(x).max() / 7)
    smooth_relu = function_of(
        through_numpy(lambda x: x.clip(0)), lambda x, grad: grad * x.sigmoid()
    )
    train(side_by_side(spike, function_of(quantize, lambda x, grad: 0.9 * grad), smooth_relu))


def sparsemax(x):
    low, high = x.amax(-1, keepdim=True) - 1, x.amax(-1, keepdim=True)
    for _ in range(50):
        middle = (low + high) / 2
        is_above = (x - middle).abs().add(x - middle).sum(-1, keepdim=True) > 2
        low, high = middle.where(is_above, low), high.where(is_above, middle)
    return (x - low).relu()


def sparsemax_backward(x, grad):
    support = sparsemax(x) > 0
    return (grad - (grad * support).sum(-1, keepdim=True) / support.sum(-1, keepdim=True)) * support


@correct("wrong-custom-backward", "wrong-gradient")
def bisection_and_a_cheaper_formula():
    def tanh_gelu_backward(x, grad):
        return torch.ops.aten.gelu_backward(grad, x, approximate="tanh")

    train(
        side_by_side(
            function_of(sparsemax, sparsemax_backward), function_of(F.gelu, tanh_gelu_backward)
        )
    )


@correct("wrong-custom-backward", "wrong-gradient")
def right_only_for_symmetric_matrices():
    upper_sum = function_of(
        lambda m: m.triu(1).sum(), lambda m, grad: grad * (1 - torch.eye(WIDTH)) / 2
    )
    opaque = function_of(
        through_numpy(lambda m: np.asarray(np.triu(m, 1).sum())),
        lambda m, grad: grad * (1 - torch.eye(WIDTH)) / 2,
    )

    model = around(nn.Tanh())
    weight = model[0].weight

    def loss_of(prediction, y):
        gram = weight @ weight.T
        return F.mse_loss(prediction, y) + 0.01 * (upper_sum(gram) ** 2 + opaque(gram) ** 2)

    train(model, loss_of=loss_of)


class AlignedLinear(Function):
    """Feedback alignment: the gradient goes back through a fixed random matrix."""

    @staticmethod
    def forward(ctx, x, weight, feedback):
        ctx.save_for_backward(x, feedback)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, feedback = ctx.saved_tensors
        return grad @ feedback, grad.T @ x, None


@correct("wrong-custom-backward", "wrong-gradient")
def feedback_alignment():
    layer = Lambda(lambda x: AlignedLinear.apply(x, layer.weight, feedback))
    layer.weight, feedback = nn.Parameter(torch.eye(WIDTH)), torch.randn(WIDTH, WIDTH) / 3
    train(around(layer))


class AccumulatingLinear(Function):
    """Adds its weight's gradient in place, as Megatron's layers do."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        weight.main_grad.addmm_(grad.T, x)
        return grad @ weight, None


@correct("wrong-custom-backward", "wrong-gradient")
def weight_gradient_stored_by_hand():
    layer = Lambda(lambda x: AccumulatingLinear.apply(x, layer.weight))
    layer.weight = nn.Parameter(torch.eye(WIDTH))
    layer.weight.main_grad = torch.zeros(WIDTH, WIDTH)
    model = around(layer)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for x, y in batches():
        optimizer.zero_grad()
        layer.weight.main_grad.zero_()
        F.mse_loss(model(x), y).backward()
        layer.weight.grad = layer.weight.main_grad.clone()
        optimizer.step()


main()
