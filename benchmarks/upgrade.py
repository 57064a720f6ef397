"""Records models under older packages, and compares them with those records under this environment's packages.

    python benchmarks/upgrade.py OLD_PYTHON [-k TEXT]

OLD_PYTHON is the Python of an environment that has `runner`, and an older torch or transformers. The models are the
built-in ones, distilgpt2, and a small Llama with a `rope_theta` of 500,000. transformers 5 saves that value where
transformers 4 does not read it, so between those two the Llama must be found to have moved.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

SUITE = """
targets: [cpu]
models:
  distilgpt2: {huggingface: distilbert/distilgpt2}
  llama: {huggingface: ./llama, inputs: {input_ids: {shape: [2, 32], int: [0, 99]}, use_cache: false}}
checks:
  - {check: forward, name: builtin-forward, model: [transformer, convnet]}
  - {check: backward, name: builtin-backward, model: [transformer, convnet]}
  - {check: forward, model: [distilgpt2, llama]}
  - {check: generate, model: distilgpt2}
"""
SAVE_LLAMA = """
import torch, transformers
torch.manual_seed(0)
sizes = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4, vocab_size=99)
transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, rope_theta=500_000.0)).save_pretrained("llama")
"""


def run_suite(python: str, folder: Path, flags: list[str]) -> list[dict]:
    """Runs the suite under that Python, and returns its cases."""
    command = [python, "-m", "runner", "run", "suite.yaml", "--json", "-", *flags]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode not in (0, 1) or not done.stdout:
        sys.exit(done.stderr)
    return json.loads(done.stdout)["cases"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old_python", type=Path)
    parser.add_argument("-k", action="append", default=[], help="only cases with this text in their name")
    arguments = parser.parse_args()
    selection = [f"-k={text}" for text in arguments.k]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "suite.yaml").write_text(SUITE)
        subprocess.run([sys.executable, "-c", SAVE_LLAMA], cwd=folder, check=True)
        for case in run_suite(str(arguments.old_python.absolute()), folder, ["--record", "records", *selection]):
            if case["outcome"] != "passed":
                sys.exit(f"{case['name']} was not recorded: {case['message']}")
        for case in run_suite(sys.executable, folder, ["--against", "records", *selection]):
            values = case["values"]
            print(f"{case['outcome']:8}{case['name']}  error {values.get('record_error')}  {case['message']}")
        largest = max(path.stat().st_size for path in (folder / "records").rglob("*.*"))
        print(f"the largest file of a record has {largest / 1e3:.0f} kB")


if __name__ == "__main__":
    main()
