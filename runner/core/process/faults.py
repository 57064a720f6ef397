"""The faults of `runner selftest`, by the names that the engine and a worker both use."""

FAULTS = {
    "scaled-op": "every product is 1% too large",
    "bad-element": "one element of every product is 10% too large",
    "half-nan": "one element of every product in bf16 or fp16 is NaN",
    "dropped-write": "in-place arithmetic, such as an optimizer's update, changes nothing",
    "wrong-gradient": "every product of a backward pass is 1% too large",
    "silent-tf32": "float32 products round their inputs to TF32",
    "stale-replay": "a graph's replays repeat its first",
    "bit-flip": "one bit flips in one product of every 32",
}
# Given in place of a fault's name, this plants no fault and only notes which ones the case would have triggered.
SURVEY = "survey"
# The worker reports the triggered faults under this value.
EXERCISED = "exercised_faults"

# This fault is planted once for each op that a half-precision case runs, as `any-one-op:aten.gelu`.
ONE_OP = "any-one-op"
ONE_OP_DESCRIPTION = "one op at a time is 2% too large in a half-precision model, and must be named"
# This survey also notes the ops that the case runs, and reports them under EXERCISED_OPS.
SURVEY_OPS = "survey:ops"
EXERCISED_OPS = "exercised_ops"
