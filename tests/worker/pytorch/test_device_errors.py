import pytest

from runner.core.reasons.trouble import Trouble
from runner.worker.pytorch.device_errors import trouble_of


@pytest.mark.parametrize(
    ("error", "trouble"),
    [
        (RuntimeError("CUDA error: uncorrectable ECC error encountered\nFor debugging"), Trouble.DEVICE_ERROR),
        (RuntimeError("HIP error: an illegal memory access was encountered"), Trouble.DEVICE_ERROR),
        (RuntimeError("Native API returns: 20 (UR_RESULT_ERROR_DEVICE_LOST)"), Trouble.DEVICE_ERROR),
        (RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable"), Trouble.BUSY),
        (RuntimeError("CUDA error: out of memory"), Trouble.MEMORY),
        (RuntimeError("CUDA error: device-side assert triggered"), Trouble.MODEL),
        (RuntimeError("CUDA error: no kernel image is available for execution on the device"), Trouble.ERROR),
        (ValueError("CUDA error: unknown error"), Trouble.ERROR),
        (ImportError("libcudnn.so.9"), Trouble.SETUP),
    ],
)
def test_only_the_runtimes_own_word_for_a_fault_counts_against_the_device(error, trouble):
    wrapped = Exception("in layer 3")
    wrapped.__cause__ = error
    assert trouble_of(error) is trouble_of(wrapped) is trouble
