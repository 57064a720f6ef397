import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.slow
def test_the_op_checker_does_not_import_the_table_of_known_faults():
    """The table needs a YAML parser, which the Python of a watched job may not have."""
    program = "import sys, runner.worker.verify.checker; assert 'runner.machine.known_faults' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
