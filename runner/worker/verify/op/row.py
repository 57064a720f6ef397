"""The columns of the table in `table.py`: everything that can be special about an op."""

from dataclasses import dataclass
from enum import Enum, auto

# These are the elementary functions that a softmax uses.
SOFTMAX = ("exp", "reciprocal")


class Cut(Enum):
    """How a large call is cut into smaller calls. `pieces/axes.py` has a function for each member."""

    NEVER = auto()
    ELEMENTWISE = auto()
    FILL = auto()
    REDUCTION = auto()
    ALONG_DIM = auto()
    STACK = auto()
    MATMUL = auto()
    CONVOLUTION = auto()
    ATTENTION = auto()
    SPATIAL = auto()
    LAYER_NORM = auto()
    GROUP_NORM = auto()
    BATCH_NORM = auto()
    EMBEDDING = auto()
    SPARSE_BAG = auto()
    NLL_BACKWARD = auto()
    CAT = auto()
    CUMSUM = auto()
    SORT = auto()
    TRIANGLE = auto()
    PAD = auto()
    SELECT_BACKWARD = auto()
    EINSUM = auto()
    SCALED_MATMUL = auto()
    GROUPED_MATMUL = auto()
    INT4_MATMUL = auto()
    ATTENTION_BY_TOKEN = auto()
    INDEX_ALONG_DIM = auto()
    ADVANCED_INDEX = auto()
    NLL = auto()
    LOSS = auto()
    UNSCALE = auto()


class Steps(Enum):
    """Why an op's result jumps at a boundary whose position depends on rounding."""

    QUOTIENT = "it jumps where a quotient crosses a whole number"
    ROUNDING_MODE = "it does the same, but only if it is given a rounding mode"
    BINS = "it counts values in bins"
    EQUAL_BINS = "it counts values in bins of equal width"


class Picks(Enum):
    """What the indices in an op's last result point at. Among equal values, any index is right."""

    ALONG_DIM = "elements along `dim`, or of the flattened input"
    DISTINCT = "elements along `dim`, none of them twice"
    POOL = "elements of the flattened spatial dimensions"


class Writes(Enum):
    """How an op indexes the elements that it overwrites. If an index repeats, any of its values may win."""

    SCATTER = auto()
    INDEX_COPY = auto()
    INDEX_PUT = auto()
    PUT = auto()


@dataclass(frozen=True)
class Saved:
    """The results of a forward op that its backward op takes as arguments."""

    forward: str
    # These are the backward op's names for the results, in order, with `_` for one that it does not take. A name that
    # depends on the version of torch is written `one|other`.
    names: str


@dataclass(frozen=True, kw_only=True, eq=False)
class Row:
    """What is special about an op. Each comment says what holds of an op that has the field set."""

    # --- What the op does

    no_value: bool = False  # It computes nothing that could be compared, although it is not marked as a view.
    ambiguous: bool = False  # It has several right results, which differ by the layout of memory.
    exact: bool = False  # It only moves or selects values.
    copies: bool = False  # It only copies or fills, so a model that calls nothing else has computed nothing.
    elementwise: bool = False  # It is elementwise, although it lacks torch's `pointwise` tag.
    foreach_reduces: bool = False  # Its `_foreach_` form is not elementwise, unlike the others.
    fused_optimizer: bool = False  # It takes lists of tensors, and updates each tensor independently.
    overwrites: bool = False  # It does not read the old values of its first argument.
    also_writes: str = ""  # It may write these arguments, although its schema does not say so.
    reads_storage: bool = False  # It can read memory outside of its input tensor.
    spatial_dims: int = 0  # It pools, pads or resizes this many trailing dimensions.

    # --- What is private to the kernel: a workspace, a random state, padding, or memory that it never writes. That may
    # hold any bits, so `OpTraits.results` and `OpTraits.public` hide it from every check.

    private_results: tuple[int, ...] = ()  # The results at these positions are private.
    private_arguments: str = ""  # The arguments with these names are private.
    # If the argument of this name has this value, all its results but the first are private. In a backward op, the
    # arguments that `saved` names are.
    saves_nothing_if: tuple[str, int] | None = None
    # Its logsumexp has a value for each position along this dimension of `query`, and padding after those.
    query_dim: int | None = None
    grouped: bool = False  # It is a grouped product, which neither reads nor writes what follows its last offset.

    # --- How much rounding error a healthy kernel may have

    product: bool = False  # It is a matrix product or a convolution, whose operands TF32 and the like may shorten.
    cancels: bool = False  # Its terms may cancel after a kernel has rounded them, as may those of any backward op.
    proportional: bool = False  # Even its smallest results have a small relative error.
    accumulates: bool = False  # On some devices, torch adds its terms one by one in the result's own dtype.
    fused_layer: bool = False  # It is a whole layer in one op, with a rounding after each inner step.
    custom: bool = False  # It is a user's kernel, which is held against their reference or against its CPU kernel.
    normalises: bool = False  # It divides by the standard deviation of its input.
    functions: tuple[str, ...] = ()  # It uses these elementary functions. An op such as `log` need not list itself.
    absolute: float = 0.0  # It may have this absolute error, however small the result is.
    absolute_roundings: float = 0.0  # It may have an absolute error of this many unit roundoffs of its dtype.
    repeated_squaring: bool = False  # It squares a matrix repeatedly, which doubles the error each time.
    rough_logsumexp: bool = False  # In half precision, its float32 logsumexp sums a fast, inexact exponential.
    samples_grid: bool = False  # Its error grows with the side of its input image, and not with the length of a sum.

    # --- Other results that are also right

    saturates: bool = False  # It turns an infinity into the dtype's largest value, which differs in float64.
    steps: Steps | None = None
    picks: Picks | None = None
    writes: Writes | None = None
    least_squares: bool = False  # Its solution depends on a driver, and on a cutoff whose default depends on the dtype.

    # --- Inputs that excuse a mismatch

    squares: bool = False  # It squares its inputs, so float32 overflows and underflows sooner.
    defined_for_nan: bool = False  # Every device treats NaN and infinity alike in it, so such inputs excuse nothing.
    compares: bool = False  # It is `exact`, but selects by comparing values, so devices differ in how it treats NaN.

    # --- Cutting a large call

    cut: Cut | None = None  # If this is not set, only an elementwise op or a batched solver is cut.
    # For `Cut.EINSUM`, these label its first arguments and a result, from the last dimension back. `_` is never cut.
    subscripts: str = ""
    has_bias: bool = False  # It is a matrix product whose first argument is a term to add.
    has_activation: bool = False  # It applies an activation to a product, so the product's checksum does not hold.
    expands: bool = False  # Its result may be far larger than its inputs. Several kinds of `cut` imply this.

    # --- Sparse tensors

    makes_sparse: bool = False  # It returns a sparse tensor, even for a dense input.
    optionally_sparse: bool = False  # It returns a sparse tensor if its argument `sparse` is true.
    coalesces: bool = False  # The indices of its result must be sorted and unique.
    jumps: bool = False  # Its result jumps at fixed input values, as that of `floor` does.

    # --- Recording a call, and replaying it on random values

    saved: Saved | None = None
    matrix: str = ""  # This argument must be a positive definite matrix, or a well-conditioned factor.
    ldl_pivots: bool = False  # It takes the pivots of an LDL factorisation, which must suit that matrix.
    makes_range: bool = False  # The length of its result follows from its arguments `start`, `end` and `step`.

    # --- Simulating rounding in a whole float64 pass

    keeps_rounding: bool = False  # It passes on values that are already rounded, so its result needs no rounding.
    cancelling_tail: bool = False  # It adds 1 to a value near -1, which costs a float32 rounding of its first operand.
    spectral: bool = False  # It is exact for a matrix whose every element is off by a rounding of the largest one.
    fft: bool = False  # Any element of its result may be off by a rounding of the largest one.

    # --- Following NaN and infinity through a watched job

    reads_scalar: bool = False  # It is the op behind `Tensor.item`.
    returns_bool: bool = False  # It returns a Python bool, so there is no tensor to check.
    looks_up_token: bool = False  # It uses its indices as tokens.
    chooses_token: bool = False  # It chooses a token from scores, in which negative infinity is a mask.
    ranks: bool = False  # It ranks values, either to choose a token or only for a statistic.
    orders: bool = False  # It orders values, which is meaningful for an infinity but not for a NaN.
    tests_for_nan: bool = False  # A job uses it to find values that are not finite.
    replaces_nan: bool = False  # A job uses it to replace values that are not finite.
    casts: bool = False  # It copies or casts a whole tensor, which may be uninitialised memory.
