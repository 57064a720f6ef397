description: A speech model and a chat model with default settings, for the false alarms in docs/measurements.md.
vars: {dtype: fp32}
defaults: {timeout: 15m}
models:
  whisper: {huggingface: openai/whisper-tiny}
  smollm2: {huggingface: HuggingFaceTB/SmolLM2-135M-Instruct}
checks:
  - {check: forward, model: whisper, dtype: "${dtype}"}
  - {check: backward, model: whisper, dtype: "${dtype}"}
  - {check: autocast, model: whisper}
  - {check: forward, model: smollm2, dtype: "${dtype}"}
  - {check: backward, model: smollm2, dtype: "${dtype}"}
  - {check: autocast, model: smollm2}
