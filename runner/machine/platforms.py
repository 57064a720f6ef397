"""Where this is running. Files are only tested for existence: some hold credentials."""

import os
import sys

from runner.machine import files

# The most specific first. Any one sign will do: a /file, or variables that are all set, perhaps to one of some values.
SIGNS = {
    "kaggle": ["KAGGLE_KERNEL_RUN_TYPE"],
    "colab": ["COLAB_RELEASE_TAG", "/var/colab/hostname", "VERTEX_PRODUCT=colab_enterprise"],
    "zerogpu": ["SPACES_ZERO_GPU=1|t|true"],
    "hf-spaces": ["SPACE_ID", "SPACE_HOST"],
    "hf-jobs": ["JOB_ID ACCELERATOR CPU_CORES MEMORY"],
    "snowflake": [
        "/snowflake/session/token",
        "SNOWFLAKE_RUNNING_INSIDE_SPCS=1|true|yes",
        "SNOWFLAKE_SERVICE_NAME",
        "IN_SPCS_ML_RUNTIME",
    ],
    "sagemaker": [
        "SM_TRAINING_ENV",
        "SM_CURRENT_HOST",
        "/opt/ml/input/config/resourceconfig.json",
        "/opt/ml/metadata/resource-metadata.json",
    ],
    "slurm": ["SLURM_JOB_ID"],
    "github-actions": ["GITHUB_ACTIONS=true"],
    "kubernetes": ["KUBERNETES_SERVICE_HOST", "/var/run/secrets/kubernetes.io/serviceaccount/token"],
}


def platforms() -> list[str]:
    """Returns every platform that applies, the most specific first and the operating system last."""
    found = [name for name, signs in SIGNS.items() if any(map(_shows, signs))]
    if "kaggle" in found and "colab" in found:  # Kaggle's image is built on Colab's
        found.remove("colab")
    return [*found, {"darwin": "macos", "win32": "windows"}.get(sys.platform, sys.platform)]


def _shows(sign: str) -> bool:
    if sign.startswith("/"):
        return files.exists(sign[1:])
    names, _, values = sign.partition("=")
    found = [os.environ.get(name, "").lower() for name in names.split()]
    return all(value in values.split("|") if values else value for value in found)
