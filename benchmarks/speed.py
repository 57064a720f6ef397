"""Times `runner` against importing torch, `accelerate test` and pytest. It needs a quiet machine.

    python benchmarks/speed.py [--rounds N] [--cuda]

The commands take turns, so that a drift in the machine's speed touches all alike. The figure is the median wall time.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BIN = Path(sys.executable).parent
RUNNER = str(BIN / "runner")
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
ONE_PRODUCT = "import torch; x = torch.ones(64, 64, device='cuda'); (x @ x).sum().item()"
PARENT_PEAK = """
import resource, sys
from runner.cli import main
main(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024))
"""
COMMANDS = {
    "import torch": [sys.executable, "-c", "import torch"],
    "accelerate test": [str(BIN / "accelerate"), "test", "--config_file", "accelerate.yaml"],
    "colab on the CPU": [RUNNER, "run", "colab", "--target", "cpu"],
    "pytest, 1,000 empty tests": [*PYTEST, "test_1000.py", "--junitxml", "pytest.xml"],
    "1,000 parse cases": [RUNNER, "run", "1000.yaml"],
    "10,000 parse cases": [RUNNER, "run", "10000.yaml"],
    "pytest, one empty test": [*PYTEST, "test_1.py"],
    "validate colab": [RUNNER, "validate", "colab"],
}
ON_CUDA = {
    "one product on CUDA": [sys.executable, "-c", ONE_PRODUCT],
    "colab on CUDA": [RUNNER, "run", "colab", "--target", "cuda"],
}
TARGETS = [
    ("colab on the CPU", "import torch", 1.25),
    ("colab on the CPU", "accelerate test", 1 / 3),
    ("colab on CUDA", "one product on CUDA", 1.5),
    ("1,000 parse cases", "pytest, 1,000 empty tests", 1),
    ("10,000 parse cases", "1,000 parse cases", 11),
    ("validate colab", "pytest, one empty test", 1),
]
MEMORY_TARGETS = {"colab on the CPU": 60, "10,000 parse cases": 200}


def write_inputs(folder: Path) -> None:
    for count in (1000, 10000):
        entry = "  - {{check: parse, name: p{}, accelerator: a100x4, expect: {{count: 4}}}}\n"
        (folder / f"{count}.yaml").write_text("checks:\n" + "".join(map(entry.format, range(count))))
    for count in (1, 1000):
        (folder / f"test_{count}.py").write_text("".join(f"def test_{n}(): pass\n" for n in range(count)))
    (folder / "accelerate.yaml").write_text(
        "compute_environment: LOCAL_MACHINE\ndistributed_type: 'NO'\nuse_cpu: true\n"
    )


def run(command: list[str], folder: Path) -> str:
    # pytest is at its fastest: with no plugins, and its bytecode cached as an installed package's is.
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    return subprocess.run(command, cwd=folder, env=env, check=True, capture_output=True, text=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--cuda", action="store_true", help="also time the main suite on a CUDA GPU")
    arguments = parser.parse_args()
    commands = COMMANDS | (ON_CUDA if arguments.cuda else {})
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_inputs(folder)
        for _ in range(1 + arguments.rounds):  # the first round fills the caches
            for label, command in commands.items():
                started = time.perf_counter()
                run(command, folder)
                seconds[label].append(time.perf_counter() - started)
        median = {label: statistics.median(times[1:]) for label, times in seconds.items()}
        for work, other, target in TARGETS:
            if work in median:
                ratio = median[work] / median[other]
                print(
                    f"{work}: {median[work]:.2f} s, {ratio:.2f} x {other} ({median[other]:.2f} s); target {target:.2f}"
                )
        for work, target in MEMORY_TARGETS.items():
            peak = float(run([sys.executable, "-c", PARENT_PEAK, *commands[work][1:]], folder).split()[-1])
            print(f"{work}: the parent peaks at {peak:.0f} MB; target {target}")


if __name__ == "__main__":
    main()
