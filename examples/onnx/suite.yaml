name: onnx
description: ONNX Runtime against the torch model that was exported. Needs `pip install onnx onnxscript onnxruntime`.
targets: [cpu]
models:
  original: {import: "engine:classifier", inputs: [{shape: [4, 3, 16, 16]}]}
  exported: {import: "engine:in_onnx_runtime"}  # it is given the inputs of its reference
checks:
  - {check: forward, model: exported, reference: original}
