"""Describes how a healthy device's arithmetic falls short of IEEE 754. Limits allow for that on this device only."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

# One unit in the last place (ULP) of a float32 is at most this fraction of its value.
ULP = 2.0**-23
PRODUCTS = frozenset(
    ["mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "convolution", "convolution_backward"]
)
SOFTMAX = ("exp", "reciprocal")
# The elementary functions inside an ATen op. An op that is itself one, such as `log`, needs no row.
INSIDE = {
    **dict.fromkeys(["_softmax", "_safe_softmax", "_scaled_dot_product_flash_attention_for_cpu"], SOFTMAX),
    **dict.fromkeys(["_log_softmax", "logsumexp", "logcumsumexp", "pow"], ("exp", "log")),
    **dict.fromkeys(["softplus", "log_sigmoid_forward", "logaddexp"], ("exp", "log1p")),
    **dict.fromkeys(["binary_cross_entropy_with_logits", "soft_margin_loss"], ("exp", "log1p")),
    **dict.fromkeys(["binary_cross_entropy", "xlogy", "logit"], ("log",)),
    **dict.fromkeys(["silu", "silu_backward", "glu", "glu_backward", "softplus_backward"], ("sigmoid",)),
    **dict.fromkeys(["_log_softmax_backward_data", "elu_backward", "log_sigmoid_backward"], SOFTMAX),
    **dict.fromkeys(["elu", "celu"], ("expm1",)),
    **dict.fromkeys(["mish", "mish_backward"], ("exp", "log1p", "tanh")),
    **dict.fromkeys(["gelu", "gelu_backward"], ("erfc",)),
    **dict.fromkeys(["div", "addcdiv", "binary_cross_entropy_backward"], ("reciprocal",)),
    "mkldnn_rnn_layer": ("sigmoid", "tanh"),
}


@dataclass(frozen=True)
class Arithmetic:
    """The shortcuts that a device takes by design."""

    narrow_sums: bool = False  # The device sums half-precision values in a half-precision accumulator.
    ulps: Mapping[str, float] = field(default_factory=dict)  # This is the error of each function that it approximates.
    products: float = 0.0  # This is the relative error of a product's operands if it shortens them, as TF32 does.
    tanh_gelu: bool = False  # The device uses GELU's tanh approximation, as a GPU's fused encoder layer does.

    def error_from(self, functions: Iterable[str], is_product: bool) -> float:
        """Returns the relative error of an op that uses these elementary functions, and may be a product."""
        error = ULP * sum(self.ulps.get(function, 0) for function in functions)
        return self.products + error if is_product else error

    def error_of(self, op: str, approximate: str = "none") -> float:
        """The relative error that approximated functions may give this op's result. `approximate` is GELU's."""
        name = op.removeprefix("_foreach_").removesuffix("_")
        functions = ("tanh",) if approximate == "tanh" else INSIDE.get(name, (name,))
        return self.error_from(functions, name in PRODUCTS)


IEEE = Arithmetic()
