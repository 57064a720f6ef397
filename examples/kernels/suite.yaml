# On a GPU:     runner run examples/kernels/suite.yaml
# Without one:  TRITON_INTERPRET=1 runner run examples/kernels/suite.yaml --target cpu
checks:
  - check: function
    function: kernels:rms_norm
    reference: kernels:plain_rms_norm
    inputs: [{shape: [rows, width]}, {shape: [width]}]
    sizes: {rows: [1, 8, 65], width: [50, 64, 4096]}
    dtype: [fp32, fp16]
