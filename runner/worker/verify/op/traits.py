"""What the op checker must know of an ATen op, read once from its schema, its tags and a few lists."""

from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import Any

import torch

from runner.accelerators.arithmetic import PRODUCTS
from runner.core.reasons.excuses import Cause, WhyNot
from runner.worker.pytorch import compat
from runner.worker.verify.op.limits.sensitivity import Kind
from runner.worker.verify.references import definition_of, is_quantised_op


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These compute nothing, though they are not marked as views.
WITHOUT_VALUE = _names("""
    empty empty_like empty_strided empty_permuted new_empty new_empty_strided _efficientzerotensor _unsafe_view
    unsafe_split unsafe_split_with_sizes unsafe_chunk lift lift_fresh lift_fresh_copy resize resize_as set
    _local_scalar_dense is_same_size is_set_to is_pinned _pin_memory record_stream _fused_sdp_choice _use_cudnn_ctc_loss
    _nested_tensor_size _nested_tensor_strides _nested_tensor_storage_offsets _nested_tensor_from_mask_left_aligned
    _cudnn_rnn_flatten_weight _cudnn_init_dropout_state _assert_async _assert_scalar _assert_tensor_metadata
    _linalg_check_errors _has_same_storage_numel _new_zeros_with_same_feature_meta from_file _print
    _nnz _dimI _dimV sparse_dim dense_dim is_coalesced _coalesced sparse_resize sparse_resize_and_clear resize_as_sparse
    sparse_coo_tensor sparse_compressed_tensor _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors
    _sparse_compressed_tensor_with_dims _validate_compressed_sparse_indices
""")
# These only move or select values.
MOVING = _names("""
    _to_copy copy clone cat stack index index_select gather embedding where masked_fill masked_select masked_scatter
    flip roll repeat tril triu constant_pad_nd neg abs relu threshold_backward select_backward slice_backward zero zeros
    ones zeros_like ones_like new_zeros new_ones index_copy take amax amin max min maximum minimum sort topk
    to_padded_tensor _nested_tensor_from_mask as_strided_copy
""")
# These only copy or fill, so a model that calls nothing else computes nothing.
COPYING = _names("_to_copy copy clone cat stack repeat fill zero zeros ones full zeros_like ones_like full_like arange")
ELEMENTWISE = _names("""
    _fused_adam _fused_adamw _fused_sgd _fused_adagrad _amp_foreach_non_finite_check_and_unscale fill full full_like
    gelu gelu_backward native_dropout native_dropout_backward
""")
# torch adds these up term by term in the result's own dtype, on some devices or all.
ACCUMULATING = _names("""
    index_add index_put _index_put_impl scatter_add scatter_reduce index_reduce put embedding_dense_backward
    _embedding_bag_backward native_layer_norm_backward convolution_backward col2im unfold_backward nll_loss2d_forward
    upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward upsample_linear1d_backward
    upsample_bilinear2d_backward upsample_bicubic2d_backward upsample_trilinear3d_backward
""")
# Each is many ops in one, with a rounding after every one of them.
FUSED_LAYERS = {
    *("_transformer_encoder_layer_fwd", "_native_multi_head_attention", "_lstm_mps", "lstm_mps_backward"),
    *(f"{kernel}{part}" for kernel in ("mkldnn_rnn_layer", "_cudnn_rnn", "miopen_rnn") for part in ("", "_backward")),
}
# Their terms may cancel after a kernel has rounded them, as may those of any backward op.
ADDING = PRODUCTS | _names("""
    sum nansum mean cumsum add sub rsub lerp addcmul addcdiv addr linear _addmm_activation _grouped_mm _embedding_bag
    _embedding_bag_forward_only _fused_adam _fused_adamw _fused_sgd _fused_adagrad _cdist_forward _euclidean_dist
    linalg_cross _trilinear
""")
# These are right in proportion, however small a result is. Others may approximate a function to within a fixed amount.
PROPORTIONAL = PRODUCTS | _names("""
    sum nansum mean cumsum add sub rsub mul div lerp addcmul addcdiv addr _grouped_mm index_add scatter_add
    embedding_dense_backward avg_pool2d avg_pool3d _adaptive_avg_pool2d sqrt rsqrt reciprocal pow exp
    _softmax _safe_softmax native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward
""")
# Errors that do not shrink with the result: of the CPU's polynomial, and of squares that underflow in float32.
ABSOLUTE = {"erf": 2.0**-23, "norm": 2.0**-63, "linalg_vector_norm": 2.0**-63}
# The same in roundings of the dtype, to which the CPU rounds a sum of about 1 before it takes the logarithm.
ABSOLUTE_ROUNDINGS = {"_log_softmax": 0.5, "logsumexp": 1.0}
# A step in these lies where a quotient is whole, which depends on how that was rounded.
STEPPED = _names("floor_divide div remainder fmod round histc histogram fake_quantize_per_tensor_affine_cachemask")
# Their result for an infinity is the largest value of the dtype, and so is another in float64.
SATURATING = _names("nan_to_num nextafter")
# Equally right results differ by the layout of memory.
AMBIGUOUS = _names("as_strided_scatter _cudnn_ctc_loss")
DROPOUT_RATES = ("dropout", "dropout_p")
UNDECLARED_WRITES = ("running_mean", "running_var")  # of a batch norm


class Role(Enum):
    COMPUTES = "has values to compare"
    NOTHING = "is a view, an allocation or a question about a tensor"
    COMPOSITE = "is made of other ops, which are checked in its place"
    RANDOM = "its result is random"
    AMBIGUOUS = "it has several right results"
    FOREIGN = "it is not one of torch's own ops, so there is no reference for it"

    @property
    def why_not(self) -> WhyNot:
        """Why an op with this role is not compared."""
        return WhyNot(Cause.RANDOM if self is Role.RANDOM else Cause.NO_REFERENCE, self.value)


@dataclass(frozen=True)
class OpTraits:
    op: Any
    packet: str  # as reports name it, such as aten.add_
    name: str  # without its overload, `_foreach_` or the underscore of an op that works in place
    role: Role
    kind: Kind
    arguments: tuple[str, ...]
    defaults: dict[str, Any]
    written: tuple[str, ...]  # the arguments that it changes
    fresh: tuple[bool, ...]  # for each value that it returns, whether that is not one of those arguments

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return self.defaults | dict(zip(self.arguments, args, strict=False)) | kwargs


@cache
def traits_of(op: Any) -> OpTraits:
    schema = compat.schema_of(op)
    packet = op.overloadpacket.__name__
    name = packet.removeprefix("_foreach_").removesuffix("_")
    undeclared = UNDECLARED_WRITES if "batch_norm" in name and "backward" not in name else ()
    return OpTraits(
        op,
        str(op.overloadpacket),
        name,
        _role(op, name),
        _kind(op, name, packet),
        tuple(argument.name for argument in schema.arguments),
        {argument.name: argument.default_value for argument in schema.arguments if argument.has_default_value()},
        tuple(argument.name for argument in schema.arguments if _is_written(argument) or argument.name in undeclared),
        tuple(not _is_written(returned) for returned in schema.returns),
    )


def _is_written(argument: Any) -> bool:
    return bool(argument.alias_info and argument.alias_info.is_write)


def _role(op: Any, name: str) -> Role:
    if compat.is_composite(op):
        return Role.COMPOSITE
    if op.is_view or name in WITHOUT_VALUE or torch.Tag.inplace_view in op.tags or op.namespace in ("prim", "profiler"):
        return Role.NOTHING
    if definition_of(op) or is_quantised_op(op) or name == "native_dropout":
        return Role.COMPUTES
    if op.namespace != "aten":
        return Role.FOREIGN
    drops = any(argument.name in DROPOUT_RATES for argument in compat.schema_of(op).arguments)
    if torch.Tag.nondeterministic_seeded in op.tags and not drops:  # one that drops is random only at a rate above 0
        return Role.RANDOM
    return Role.AMBIGUOUS if name in AMBIGUOUS else Role.COMPUTES


def _kind(op: Any, name: str, packet: str) -> Kind:
    if name in MOVING:
        return Kind.EXACT
    each_alone = packet.startswith("_foreach_") and name not in ("norm", "powsum", "mm")
    return Kind.POINTWISE if each_alone or name in ELEMENTWISE or torch.Tag.pointwise in op.tags else Kind.SUMMING
