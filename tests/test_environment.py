"""The tests see only the caller's variables that tests/environment.py lists."""

import json
import os
import subprocess
import sys

import pytest

from runner.worker.pytorch.switches import VARIABLES
from tests.environment import KEPT, environment_for_tests
from tests.support import ROOT

# What a GPU host, a launcher, a CI job or a user's shell may have set.
UNWANTED = """
    OPENBLAS_CORETYPE MKL_CBWR ONEDNN_DEFAULT_FPMATH_MODE CUBLAS_WORKSPACE_CONFIG CUDNN_LOGLEVEL_DBG NCCL_DEBUG
    NVIDIA_TF32_OVERRIDE CUDA_MODULE_LOADING PYTORCH_CUDA_ALLOC_CONF TORCH_COMPILE_DISABLE OMP_NUM_THREADS XLA_FLAGS
    PJRT_DEVICE TPU_VISIBLE_CHIPS ACCELERATE_USE_CPU SLURM_JOB_ID SLURM_PROCID RANK WORLD_SIZE MASTER_ADDR
    CI GITHUB_ACTIONS GITHUB_STEP_SUMMARY COLAB_RELEASE_TAG TERM COLUMNS FORCE_COLOR NO_COLOR LANG LC_ALL
    HF_TOKEN HF_HUB_OFFLINE AWS_SECRET_ACCESS_KEY RUNNER_WATCH RUNNER_WORKER STANDIN_DEVICE
    PYTHONDONTWRITEBYTECODE PYTHONUNBUFFERED PYTHONWARNINGS PYTHONOPTIMIZE A_NAME_THAT_NOBODY_KNOWS
"""
NEEDED = """
    PATH HOME PYTHONPATH LD_LIBRARY_PATH CUDA_HOME CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES CXX
    https_proxy REQUESTS_CA_BUNDLE HF_HOME PIP_INDEX_URL RUNNER_TEST_REQUIRE JUNIT_XSD PARSE_CASES
"""


def test_unwanted_variables_make_no_difference():
    assert environment_for_tests(dict.fromkeys(UNWANTED.split(), "1")) == environment_for_tests({})


def test_what_finds_devices_libraries_and_downloads_arrives_unchanged():
    caller = {name: f"the value of {name}" for name in NEEDED.split()}
    assert environment_for_tests(caller) == environment_for_tests({}) | caller


def test_a_kept_variable_is_tried_as_the_cause_of_a_fault_only_if_a_gpu_needs_it():
    """Each such variable costs an import of torch for each planted fault. Some AMD cards need this one."""
    names = " ".join(KEPT.values()).split()
    assert [name for name in names if VARIABLES.fullmatch(name.replace("*", "ANY"))] == ["HSA_OVERRIDE_GFX_VERSION"]


def test_xla_stays_on_the_cpu_and_off_the_metadata_server_unless_a_real_tpu_is_asked_for():
    tpu_host = {"PJRT_DEVICE": "TPU", "TPU_ACCELERATOR_TYPE": "v5e-8"}
    held_back = environment_for_tests(tpu_host)
    assert (held_back["PJRT_DEVICE"], held_back["TPU_SKIP_MDS_QUERY"]) == ("CPU", "1")
    real = environment_for_tests(tpu_host | {"RUNNER_TEST_TPU": "1"})
    assert real.items() >= tpu_host.items()
    assert "TPU_SKIP_MDS_QUERY" not in real


@pytest.mark.parametrize("caller", [{}, {"RUNNER_TEST_TPU": "1", "PJRT_DEVICE": "TPU"}])
def test_a_worker_of_xdist_differs_from_its_parent_only_in_having_one_thread(caller):
    inherited = environment_for_tests(caller) | {"PYTEST_XDIST_WORKER": "gw0"}
    assert environment_for_tests(inherited) == inherited | {"OMP_NUM_THREADS": "1"}


def test_conftest_applies_the_rule_before_torch_is_imported():
    program = """
import json, os, sys, tests.conftest
print(json.dumps([list(os.environ), "torch" in sys.modules, sys.dont_write_bytecode]))
"""
    unwanted = {"OPENBLAS_CORETYPE": "Haswell", "PYTHONDONTWRITEBYTECODE": "1"}
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, env=os.environ | unwanted)
    names, torch_is_imported, bytecode_is_off = json.loads(printed)
    assert unwanted.keys().isdisjoint(names)
    assert "PATH" in names
    assert not torch_is_imported
    assert not bytecode_is_off
