"""The ATen ops that a capsule may run, and what is special about some of them.

Ops are listed by `family`, which covers an op's overloads and its in-place and foreach forms.

Each allowed op computes tensors from tensors and numbers. None names a file, prints, or reaches
beyond its arguments' own elements, as `from_file`, `_print`, `set_` and `as_strided_copy` do.
"""

import re

_ATEN_NAME = re.compile(r"aten\.([A-Za-z0-9_]+)\.([A-Za-z0-9_]+)")


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These ops replace every element of their first argument.
OVERWRITING = _names("""
    bernoulli cauchy copy exponential fill geometric log_normal normal random uniform zero
""")
# These ops use only the shape and dtype of their first argument.
SHAPE_ONLY = _names("""
    full_like new_full new_ones new_zeros ones_like rand_like randint_like randn_like zeros_like
""")
# These ops may pick a few rows from a dataset.
LOOKUPS = _names("gather index index_select")
# These ops update the running statistics at these positions, though their schemas do not say so.
UNDECLARED_WRITES = dict.fromkeys(
    ["native_batch_norm", "batch_norm", "instance_norm", "cudnn_batch_norm"], (3, 4)
) | {"batch_norm_gather_stats_with_counts": (3, 4)}
# These ops' results at these positions are partly uninitialised, or vary between machines.
SCRATCH = {
    "_batch_norm_with_update": (3,),
    "_ctc_loss": (1,),
    "_cudnn_rnn": (3, 4),
    "_embedding_bag": (1, 2, 3),
    "_embedding_bag_forward_only": (1, 2, 3),
    "_scaled_dot_product_cudnn_attention": (1, 2, 3, 4, 5, 6),
    "_scaled_dot_product_efficient_attention": (1, 2, 3),
    "_scaled_dot_product_flash_attention": (1, 2, 3, 4, 5, 6),
    "cudnn_batch_norm": (3,),
    "log_sigmoid_forward": (1,),
    "mkldnn_rnn_layer": (3,),
}
# Only an accelerator has these ops' kernels, so their results are stored for other devices.
ACCELERATOR_ONLY = _names("""
    _conv_depthwise2d _cudnn_rnn _cudnn_rnn_backward _fused_rms_norm_backward _masked_scale
    _scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward
    _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward
    _thnn_fused_gru_cell _thnn_fused_gru_cell_backward _thnn_fused_lstm_cell
    _thnn_fused_lstm_cell_backward_impl batch_norm_backward_elemt batch_norm_backward_reduce
    batch_norm_elemt batch_norm_gather_stats_with_counts batch_norm_stats
    cudnn_affine_grid_generator cudnn_affine_grid_generator_backward cudnn_grid_sampler
    cudnn_grid_sampler_backward
""")

_ELEMENTWISE = _names("""
    __and__ __iand__ __ilshift__ __ior__ __irshift__ __lshift__ __or__ __rshift__ __xor__ abs acos
    acosh add addcdiv addcmul angle asin asinh atan atan2 atanh bitwise_and bitwise_left_shift
    bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil clamp clamp_max clamp_min complex
    conj_physical _conj_physical copysign cos cosh deg2rad digamma div eq erf erfc erfinv exp exp2
    expm1 floor floor_divide fmax fmin fmod frac frexp gcd ge gt heaviside hypot i0 igamma igammac
    isinf isnan isneginf isposinf lcm ldexp le lerp lgamma log log10 log1p log2 logaddexp logaddexp2
    logical_and logical_not logical_or logical_xor lt masked_fill maximum minimum mul mvlgamma
    nan_to_num ne neg nextafter polar polygamma pow rad2deg reciprocal remainder round rsqrt rsub
    sgn sign signbit sin sinc sinh special_entr special_erfcx special_i0e special_i1 special_i1e
    special_log_ndtr special_ndtri special_xlog1py special_zeta sqrt sub tan trunc where xlogy
""")
_REDUCING = _names("""
    _is_all_true _is_any_true _local_scalar_dense _unique2 all allclose amax amin aminmax any argmax
    argmin bincount bucketize count_nonzero cummax cummin cumprod cumsum dist equal histc isin
    kthvalue linalg__powsum linalg_vector_norm logcumsumexp logsumexp max mean median min mode
    nanmedian nansum nonzero norm powsum prod renorm searchsorted sort std std_mean sum topk trace
    histogram nonzero_static unique_consecutive unique_dim var var_mean
""")
_ARRANGING = _names("""
    _chunk_cat _index_put_impl _pack_padded_sequence _to_copy _unsafe_index _unsafe_index_put
    block_diag cat channel_shuffle clone col2im constant_pad_nd diag_embed diagonal_backward
    diagonal_scatter flip im2col index_add index_copy index_fill index_put index_reduce
    lift_fresh_copy masked_scatter masked_scatter_backward masked_select pixel_shuffle
    pixel_unshuffle put repeat repeat_interleave roll rot90 scatter scatter_add scatter_reduce
    select_backward select_scatter slice_backward slice_scatter split_with_sizes_copy stack take
    tril triu unfold_backward
""")
_MAKING = _names("""
    _sample_dirichlet _standard_gamma _standard_gamma_grad _dirichlet_grad arange binomial eye full
    hamming_window hann_window linspace logspace multinomial ones poisson rand randint randn
    randperm scalar_tensor tril_indices triu_indices zeros
""")
_ALGEBRA = _names("""
    _addmm_activation _euclidean_dist _fft_c2c _fft_c2r _fft_r2c _grouped_mm _int_mm
    _linalg_check_errors _linalg_det _linalg_eigh _linalg_eigvals _linalg_slogdet _linalg_solve_ex
    _linalg_svd
    _scaled_mm _trilinear addbmm addmm addmv addr baddbmm bmm cholesky_inverse cholesky_solve dot
    _pdist_backward _pdist_forward cholesky linalg_householder_product linalg_lu triangular_solve
    linalg_cholesky_ex linalg_cross linalg_eig linalg_inv_ex linalg_lu_factor_ex linalg_lu_solve
    linalg_matrix_exp linalg_pinv linalg_qr linalg_solve_triangular mm mv vdot
""")
# Each of these is allowed with the ending `_backward` too.
_LAYERS = _names("""
    _adaptive_avg_pool2d _adaptive_avg_pool3d _ctc_loss _prelu_kernel
    _scaled_dot_product_flash_attention_for_cpu _upsample_bicubic2d_aa _upsample_bilinear2d_aa
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    _weight_norm_interface adaptive_max_pool2d adaptive_max_pool3d avg_pool2d avg_pool3d
    binary_cross_entropy convolution cudnn_batch_norm elu gelu glu grid_sampler_2d grid_sampler_3d
    hardshrink hardsigmoid hardswish hardtanh huber_loss leaky_relu logit max_pool2d_with_indices
    max_pool3d_with_indices mish mkldnn_rnn_layer mse_loss multi_margin_loss native_batch_norm
    native_dropout native_group_norm native_layer_norm reflection_pad1d reflection_pad2d
    reflection_pad3d replication_pad1d replication_pad2d replication_pad3d sigmoid silu
    smooth_l1_loss soft_margin_loss softplus softshrink tanh threshold upsample_bicubic2d
    upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    upsample_trilinear3d _embedding_bag
""")
_TRAINING = _names("""
    _amp_foreach_non_finite_check_and_unscale _amp_update_scale _assert_async _batch_norm_no_update
    _batch_norm_with_update _cdist_backward _cdist_forward _embedding_bag_forward_only
    _embedding_bag_per_sample_weights_backward _fused_adagrad _fused_adam _fused_adamw
    _fused_rms_norm _fused_sgd _log_softmax _log_softmax_backward_data _native_batch_norm_legit
    _native_batch_norm_legit_no_training _native_multi_head_attention _safe_softmax _softmax
    _softmax_backward_data _transformer_encoder_layer_fwd affine_grid_generator batch_norm_backward
    binary_cross_entropy_with_logits celu embedding embedding_dense_backward embedding_renorm
    log_sigmoid_backward log_sigmoid_forward max_unpool2d max_unpool3d nll_loss2d_backward
    nll_loss2d_forward nll_loss_backward nll_loss_forward relu
""")
# torch usually splits these into other ops, but in inference mode they arrive whole.
_COMPOSITE = _names("""
    adaptive_avg_pool2d batch_norm contiguous conv1d conv2d conv3d cross_entropy_loss dropout einsum
    flatten group_norm instance_norm is_nonzero isfinite item l1_loss layer_norm linear log_softmax
    matmul max_pool2d nll_loss_nd one_hot pad reshape rms_norm scaled_dot_product_attention softmax
    square to type_as
""")
_ALLOWED = frozenset().union(
    OVERWRITING,
    SHAPE_ONLY,
    LOOKUPS,
    ACCELERATOR_ONLY,
    _ELEMENTWISE,
    _REDUCING,
    _ARRANGING,
    _MAKING,
    _ALGEBRA,
    _LAYERS,
    {f"{name}_backward" for name in _LAYERS},
    _TRAINING,
    _COMPOSITE,
)


def family(name: str) -> str:
    """Return `add` for `aten.add_.Tensor` and `aten._foreach_add.List`, and "" outside ATen."""
    match = _ATEN_NAME.fullmatch(name)
    if match is None:
        return ""
    packet = match[1]
    if packet.endswith("__"):  # such as __and__, whose last underscore does not mean in-place
        return packet
    return packet.removeprefix("_foreach_").removesuffix("_")


def is_allowed(name: str) -> bool:
    """Whether a capsule may run the op with a name such as `aten.add.Tensor`."""
    return family(name) in _ALLOWED
