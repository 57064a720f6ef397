"""Describes a call as plain data, and makes the same call again from that description."""

from runner.worker.verify.recording.records import (
    Record,
    arguments_of,
    draw_tensors,
    record_of,
    tensor_records,
    traits_of_record,
    with_forward_results,
)
