"""Describes how a healthy device's arithmetic falls short of IEEE 754. Limits allow for that on this device only."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

# One unit in the last place (ULP) of a float32 is at most this fraction of its value.
ULP = 2.0**-23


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


IEEE = Arithmetic()
