# Faults of torch and torch-xla themselves. docs/kernels.md describes the keys, and how the ranges and sizes are chosen.
version: 1

x-torch: &torch {torch: ">=2.4,<2.17"}  # seen from the oldest torch that is supported up to 2.14
x-xla-cpu: &xla-cpu {hardware: [xla], device: ^XLA CPU$, versions: {torch-xla: ">=2.4,<2.12"}}  # seen on 2.9

faults:

# --- Measured on x86 CPUs

- name: cpu-fused-sgd
  explanation: SGD with fused=True leaves half-precision weights as they were, and corrupts their momentum; use foreach=True
  hardware: [cpu]
  versions: &mended-in-2-14 {torch: ">=2.4,<2.14"}
  symptoms:
    - {call: 'sgd\[fused\]', result: operand 0, error: {bf16: 1, fp16: 1}}
    - {call: 'sgd\[fused\]', result: operand 2, error: {bf16: 2, fp16: 2}, garbage: 0.06}
    - {call: &fused-sgd aten\._fused_sgd, result: 'self\[\d+\]', error: {bf16: 1, fp16: 1}}
    - {call: *fused-sgd, result: 'momentum_buffer_list\[\d+\]', error: {bf16: 2, fp16: 2}, garbage: 0.06}

- name: cpu-layer-norm-sum
  explanation: layer_norm adds up its weight and bias gradients row by row in half precision; keep norms in float32
  hardware: [cpu]
  versions: *torch
  symptoms:
    - {call: 'layer_norm\(\[32769, 8\]', result: 'gradient of operand [12]', error: {bf16: 0.7, fp16: 0.1}}
    - {call: 'layer_norm\(\[2, 33, 65\]', result: 'gradient of operand [12]', error: {bf16: 0.03, fp16: 0.004}}
    - {call: &layer-norm aten\.native_layer_norm_backward$, result: &sums 'output [12]', terms: [32, 256], error: {bf16: 0.1, fp16: 0.015}}
    - {call: *layer-norm, result: *sums, terms: [257, 1024], error: {bf16: 0.6, fp16: 0.08}}
    - {call: *layer-norm, result: *sums, terms: [1025, 2048], error: {bf16: 0.9, fp16: 0.15}}
    - {call: *layer-norm, result: *sums, terms: [2049, 4096], error: {bf16: 0.95, fp16: 0.55}}
    - {call: *layer-norm, result: *sums, terms: [4097, .inf], error: {bf16: 1, fp16: 1}}

- name: cpu-long-norm
  explanation: >-
    the norm of some 100 million values or more comes out too small, as in clip_grad_norm_ of a large embedding;
    use x.square().sum().sqrt()
  hardware: [cpu]
  versions: *torch
  symptoms:
    - {call: &long-norm 'aten\.(linalg_vector_norm|norm|_foreach_norm)$', result: &norms 'output.*', terms: [60000000, 268435456], error: {fp32: 0.06}}
    - {call: *long-norm, result: *norms, terms: [268435457, 1073741824], error: {fp32: 0.3}}

- name: cpu-batch-norm-count
  explanation: >-
    the gradient of batch_norm loses a term for a strided input of 65,520 or more values a channel;
    call contiguous() on it
  hardware: [cpu]
  versions: *torch
  symptoms:
    - call: 'batch_norm\(\[2, 2, 32769\].*training=True\), (sliced|transposed)'
      result: gradient of operand 0
      error: {fp16: 0.03}

- name: cpu-batch-norm-bias-sum
  explanation: >-
    batch_norm rounds its float32 bias gradient to bf16 if its input and gradient differ in layout;
    give them the same memory format
  hardware: [cpu]
  versions: *torch
  symptoms:
    - {call: aten\.native_batch_norm_backward$, result: output 2, error: {bf16: 0.008}}

- name: cpu-group-norm-variance
  explanation: >-
    for a channels-last input, group_norm takes the variance in one pass, which loses it under a large mean;
    call contiguous() on the input
  hardware: [cpu]
  versions: *torch
  symptoms:
    - {call: 'group_norm\(.*channels-last, far values', result: output|gradient of operand 0, error: {fp32: 0.07}}

- name: cpu-fp16-norms
  explanation: rms_norm and batch_norm overflow inside in fp16; update torch to 2.9 or newer, or keep norms in float32
  hardware: [cpu]
  versions: {torch: ">=2.4,<2.9"}  # seen on 2.4, and gone from 2.9
  symptoms:
    - {call: 'rms_norm\(.* small values', result: gradient of operand 0, error: {fp16: 0.01}, garbage: 1}
    - call: 'batch_norm\(\[2, 2, 32769\].*training=True'
      result: 'output|operand 2|gradient of operand [03]'
      error: {fp16: 1.01}
      garbage: 1

- name: cpu-bag-frequency
  explanation: >-
    with scale_grad_by_freq, embedding_bag divides a row's gradient by the count of another row;
    use an embedding and a sum
  hardware: [cpu]
  versions: *mended-in-2-14
  symptoms:
    - call: &by-frequency 'embedding_bag\(.*scale_grad_by_freq=True'
      result: gradient of operand 1
      error: &frequencies {fp32: 3, bf16: 3, fp16: 3}
    - {call: aten\._embedding_bag_backward$, result: output, flag: scale_grad_by_freq, error: *frequencies}

- name: cpu-adaptive-pool-sum
  explanation: adaptive_avg_pool3d adds up each window in half precision; call float() before pooling a large one
  hardware: [cpu]
  versions: *torch
  symptoms:
    - {call: 'adaptive_avg_pool3d\(\[1, 2, 32, 16, 16\]', result: output, error: {bf16: 0.9, fp16: 0.03}}
    - {call: &pool aten\._adaptive_avg_pool3d$, result: output, terms: [32, 256], error: {bf16: 0.1, fp16: 0.015}}
    - {call: *pool, result: output, terms: [257, 2048], error: {bf16: 0.9, fp16: 0.15}}
    - {call: *pool, result: output, terms: [2049, 4096], error: {bf16: 0.95, fp16: 0.55}}
    - {call: *pool, result: output, terms: [4097, .inf], error: {bf16: 1, fp16: 1}}

- name: conv-batch-sum
  explanation: >-
    where oneDNN or cuDNN lacks the dtype, a convolution adds up its weight gradient sample by sample in half
    precision; use smaller batches, or float32
  hardware: [cpu, cuda, rocm]
  versions: *torch
  symptoms:
    - {call: 'conv1d\(\[4097, ', result: gradient of operand 1, error: {bf16: 0.5, fp16: 0.08}}

- name: nll-loss-layout
  explanation: the backward pass of nll_loss raises on an image that is not contiguous; call contiguous() on it
  hardware: [cpu, cuda, rocm]
  versions: *torch
  symptoms:
    - {call: 'nll_loss\(', raises: grad_input must be contiguous}

- name: grid-sample-coordinates
  explanation: grid_sample works out its coordinates in half precision; call float() on the image and the grid
  hardware: [cpu, cuda, rocm, xpu]
  versions: *torch
  symptoms:
    - {call: 'grid_sample\(.* fraction,', result: output|gradient of operand 0, error: {bf16: 0.12, fp16: 0.015}}
    # A coordinate that is rounded into the next pixel reads another value, or takes another slope.
    - {call: &sampler aten\.grid_sampler_\dd, result: &samples 'output( [01])?', terms: [0, 16], error: {bf16: 0.5, fp16: 0.3}}
    - {call: *sampler, result: *samples, terms: [17, 64], error: {bf16: 0.9, fp16: 0.5}}
    - {call: *sampler, result: *samples, terms: [65, 128], error: {bf16: 1.5, fp16: 0.7}}
    - {call: *sampler, result: *samples, terms: [129, .inf], error: {bf16: 4, fp16: 4}, garbage: 0.15}

- name: half-matrix-exp
  explanation: matrix_exp gives NaN in half precision; call float() first
  hardware: [cpu, accelerator]  # every device shares this code
  versions: *torch
  symptoms:
    - {call: aten\.linalg_matrix_exp, result: output, error: {bf16: 1, fp16: 1}, garbage: 1}

- name: fp16-soft-margin
  explanation: soft_margin_loss overflows in fp16 where input times target is under -11; call float() first
  hardware: [cpu, accelerator]  # every device shares this code
  versions: *torch
  symptoms:
    - {call: aten\.soft_margin_loss, result: output, error: {fp16: 2}, garbage: 1}  # what does not overflow may underflow

- name: cpu-half-logit
  explanation: logit rounds eps, and each step, to half precision; call float() first
  hardware: [cpu]
  versions: *torch
  symptoms:
    - {call: aten\.logit$, result: output, error: {fp16: 0.01}}
    - {call: aten\.logit_backward, result: output, error: {bf16: 1}}  # an input next to 1 - eps is on the wrong side

- name: grouped-mm-layout
  explanation: the backward pass of grouped_mm raises on the gradient of a sum; call contiguous() on it in a hook
  hardware: [cpu, accelerator]
  versions: *torch
  symptoms:
    - {call: 'grouped_mm\(.*expanded gradient', raises: Invalid strides/sizes}

- name: half-group-sums
  explanation: >-
    a reduction by index keeps each group's sum and count in half precision, where they stop growing;
    call float() first if a group has hundreds of members
  hardware: [cpu, xla, accelerator]  # torch adds into the destination itself, whatever the device
  versions: *torch
  symptoms:
    - {call: '(index|scatter)_reduce\(\[4, 4\]', result: output, error: {bf16: 0.6, fp16: 0.01}}
    - {call: aten\.(index|scatter)_reduce, result: output|self, terms: [257, .inf], error: {bf16: 1, fp16: 1}}

- name: cosine-loss-underflow
  explanation: the gradient of a mean cosine_embedding_loss underflows in fp16 on its way; scale the loss, or use bf16
  hardware: [cpu, xla, accelerator]  # torch writes it in simple ops, whatever the device
  versions: *torch
  symptoms:
    - {call: 'cosine_embedding_loss\(.*mean', result: 'gradient of operand [01]', error: {fp16: 0.03}}

# --- Measured on an H100

- name: cuda-adaptive-pool-launch
  explanation: the backward pass of an adaptive average pool raises for a long channels-last input; call contiguous() first
  hardware: [cuda]
  versions: &seen-on-2-11 {torch: ">=2.4,<2.14"}
  symptoms:
    - {call: 'adaptive_avg_pool[12]d\(', raises: Couldn't reduce launch bounds}

- name: cudnn-attention-gradient-layout
  explanation: >-
    cuDNN's attention gives wrong gradients for an upstream gradient with a stride of 0, such as that of a sum;
    call contiguous() on it in a hook, or choose another kernel with sdpa_kernel
  hardware: [cuda]
  versions: *seen-on-2-11
  symptoms:
    - {call: 'attention\[cudnn\]\(.*expanded gradient', result: 'gradient of operand [012]', error: {bf16: 10, fp16: 10}, garbage: 1}

# --- From bug reports and from torch's source. The sizes are those of imitations in the tests.

- name: atomic-group-sums
  explanation: >-
    an accelerator adds the members of a group one by one in half precision, where their sum and count stop growing;
    call float() first if a group has hundreds of members
  hardware: [xla, accelerator]
  versions: *torch
  symptoms:
    - {call: '(index|scatter)_add\(\[4, 4\]', result: output, error: {bf16: 0.6, fp16: 0.01}}
    - {call: '(index|scatter)_reduce\(\[4, 4\]', result: output, error: {bf16: 1.1}}
    - {call: '(index|scatter)_reduce\(\[4, 4\]', result: gradient of operand 2, error: {bf16: 3.5}}

- name: cuda-avg-pool-padding
  explanation: >-
    the gradient of a padded average pool is wrong for a channels-last input; call contiguous() on it, or update torch
  hardware: [cuda, rocm]
  versions: {torch: ">=2.4,<2.15"}  # mended while 2.14 was being made
  symptoms:
    - call: 'avg_pool(2d\(.*padding=1.*channels-last|1d\(.*padding=1.*(channels-last|transposed))'
      result: gradient of operand 0
      error: {fp32: 1.5, bf16: 1.5, fp16: 1.5}

- name: cudnn-attention-mask
  explanation: >-
    cuDNN's attention gives a NaN query gradient under a mask, for 64, 192, 320... keys and logits below -88;
    update torch, or call torch.backends.cuda.enable_cudnn_sdp(False)
  hardware: [cuda]
  device: &hopper '\bG?H(20|100|200|800)\b'
  versions: *torch  # the fault is cuDNN's, and an older torch can load a newer one
  symptoms:
    # A mask of 64 or 192 keys, and either it or the query brings every logit near -120.
    - call: 'attention\[cudnn\]\((?=.* deep).*, (64|192)\] (mask|holes|deep)\)'
      result: gradient of operand 0
      error: &rounding {bf16: 0.05, fp16: 0.01}
      garbage: 1

- name: cudnn-attention-one-query
  explanation: >-
    cuDNN's attention gives NaN key and value gradients for a single query with very negative logits;
    update torch, or call torch.backends.cuda.enable_cudnn_sdp(False)
  hardware: [cuda]
  device: *hopper
  versions: *torch
  symptoms:
    - call: 'attention\[cudnn\]\(\[1, 1, 1, 64\] deep-query'
      result: 'gradient of operand [12]'
      error: *rounding
      garbage: 1

- name: mps-non-blocking-source
  explanation: >-
    a non-blocking copy to MPS reads its source later, even if that has been freed; keep the source until
    torch.mps.synchronize(), or pass non_blocking=False
  hardware: [mps]
  versions: *torch
  symptoms:  # it delivers whatever took the source's place
    - {call: 'to\[device\]\(.*non_blocking=True, pinned=False', result: output, error: &replaced {fp32: 2, bf16: 2, fp16: 2}, garbage: 1}
    - {call: 'copy_\[from host\]\(.*non_blocking=True', result: operand 1, error: *replaced, garbage: 1}

- name: mps-bag-frequency
  explanation: embedding_bag ignores scale_grad_by_freq on MPS; use an embedding and a sum
  hardware: [mps]
  versions: *torch
  symptoms:
    - {call: *by-frequency, result: gradient of operand 1, error: {fp32: 5, bf16: 5, fp16: 5}}

# --- Measured on XLA's CPU runtime. None of them excuses a TPU, where none has been measured.

- name: xla-stale-weight
  explanation: >-
    on a CPU, a large product goes on using a weight's old values after it has changed;
    set XLA_FLAGS=--xla_cpu_use_xnnpack=false
  <<: *xla-cpu
  symptoms:
    - {call: '(mm|linear)\[updated\]\(', result: output 1, error: {fp32: 1.6}}

- name: xla-elu-gradient
  explanation: the gradient of elu is wrong for negative inputs; write it with where and expm1
  <<: *xla-cpu
  symptoms:
    - {call: 'elu\(.* unit values', result: gradient of operand 0, error: {fp32: 1, bf16: 1, fp16: 1}}
    - {call: 'elu\(.* small values', result: gradient of operand 0, error: {fp32: 0.0001}}
    - {call: 'elu\(.* hundreds values', result: gradient of operand 0, error: {fp32: 6, bf16: 6, fp16: 6}, garbage: 0.6}

- name: xla-elu-near-zero
  explanation: elu subtracts 1 from an exponential in half precision, which loses small inputs; write it with expm1
  <<: *xla-cpu
  symptoms:
    - {call: 'elu\(.* small values', result: output, error: {bf16: 0.2, fp16: 0.03}}

- name: xla-softplus-overflow
  explanation: softplus overflows in fp16 for inputs from 11 to 20; use bf16, or threshold=10
  <<: *xla-cpu
  symptoms:
    - {call: 'softplus\(.* hundreds values', result: output|gradient of operand 0, error: {fp16: 0.002}, garbage: 0.07}

- name: xla-running-variance
  explanation: >-
    batch_norm keeps a biased running variance, too small by one part in the number of values for each channel
  <<: *xla-cpu
  symptoms:
    - {call: 'batch_norm\(\[(8|17), .*training=True', result: operand 2, error: {fp32: 0.04, bf16: 0.04, fp16: 0.04}}
    - {call: 'batch_norm\(.*training=True', result: operand 2, error: {fp32: 0.007, fp16: 0.007}}

- name: xla-norm-variance
  explanation: the norms take the variance in one pass, which loses it under a large mean; subtract the mean first
  <<: *xla-cpu
  symptoms:
    - {call: '(layer|group|instance)_norm\(.* far values', result: output|gradient of operand 0, error: {fp32: 0.1}}
    - {call: 'batch_norm\(.* far values', result: output|operand 2|gradient of operand 0, error: {fp32: 0.25}}

- name: xla-frozen-batch-norm
  explanation: the backward pass of batch_norm raises in eval mode; write it as a scale and a shift
  <<: *xla-cpu
  symptoms:
    - {call: 'batch_norm\(.*training=False', raises: size of mean should be compatible}

- name: xla-pool-dilation
  explanation: the backward pass of a dilated max pool raises
  <<: *xla-cpu
  symptoms:
    - {call: 'max_pool\dd\(.*dilation=2', raises: Source shape does not match}

- name: xla-cummax-values
  explanation: a graph that uses the values of cummax and not its indices may fail to compile
  <<: *xla-cpu
  symptoms:
    - {call: 'cummax\(\[33, 9\]', raises: "RET_CHECK failure.*when replacing 'reduce-window"}

- name: xla-amax-all
  explanation: amax and amin without dim reduce nothing; use max and min
  <<: *xla-cpu
  symptoms:
    - {call: 'am(ax|in)\(\[33, 65\]\)', result: output, flaw: shape}

- name: xla-bool-count
  explanation: count_nonzero and cumsum of a bool tensor return bool; call long() on it first
  <<: *xla-cpu
  symptoms:
    - {call: '(count_nonzero|cumsum\[bool\])\(', result: output, flaw: dtype}

- name: xla-baddbmm-beta
  explanation: baddbmm with beta=0 lets NaN in its input through; pass zeros, not torch.empty
  <<: *xla-cpu
  symptoms:
    - {call: 'baddbmm\(\[[\d, ]*\] nan', result: output, error: {fp32: 0.0001, bf16: 0.01, fp16: 0.002}, garbage: 1}

- name: xla-fused-adamw
  explanation: a fused AdamW step fails an internal assertion; leave `fused` unset
  <<: *xla-cpu
  symptoms:
    - {call: 'adamw\[fused\]', raises: INTERNAL ASSERT}

- name: xla-exponential
  explanation: exponential_ in half precision now and then draws infinity; draw in float32
  <<: *xla-cpu
  symptoms:
    - {call: 'exponential_\(', result: output, error: {bf16: 0, fp16: 0}, garbage: 0.008}

- name: xla-resize-scale
  explanation: >-
    interpolate takes its scale from the sizes and not from scale_factor, as if recompute_scale_factor were set;
    pass `size`, which means the same on every device
  <<: *xla-cpu
  symptoms:
    - call: 'interpolate\(\[2, 4, 11, 13\], scale_factor=[\d.]+, mode=.(nearest|bilinear).\)'
      result: output
      error: {fp32: 1.1, bf16: 1.1, fp16: 1.1}

- name: xla-resize-coordinates
  explanation: bilinear interpolation works out its coordinates in half precision; call float() on the image
  <<: *xla-cpu
  symptoms:
    - {call: 'interpolate\(\[2, 4, 11, 13\], size=.*bilinear', result: output, error: {bf16: 0.08, fp16: 0.01}}
    - {call: 'interpolate\(\[1, 2, 3, 1031\].*bilinear', result: output, error: {bf16: 1.5, fp16: 0.6}, garbage: 0.005}

- name: xla-window-count
  explanation: >-
    an average pool or a weighted nll_loss adds up its terms and their count in half precision, where both stop
    growing; call float() first if there are hundreds of terms
  <<: *xla-cpu
  symptoms:
    - {call: '(adaptive_)?avg_pool\dd\(.* fraction values', result: output, error: {bf16: 1.1, fp16: 1.1}}
    - {call: &wide 'adaptive_avg_pool\dd\(.* fraction values', result: gradient of operand 0, error: {fp16: 1.1}}
    - {call: *wide, result: gradient of operand 0, error: {bf16: 16}, garbage: 1}  # 4,096 is counted as 256
    - call: '(nll_loss|cross_entropy)\(\[2, 3, 45, 47\]'
      result: output|gradient of operand 0
      error: {bf16: 2.5, fp16: 0.04}

- name: xla-fp16-overflow
  explanation: >-
    a mean, variance or norm holds its count and its sum in fp16, where more than 65,504 overflows;
    use bf16, or call float() first
  <<: *xla-cpu
  symptoms:
    - call: '(mean|var|std|norm)\(\[(2, )?6\d{4}'
      result: output|gradient of operand 0
      error: {fp16: 4}
      garbage: 1
    - call: '(layer|batch|group|instance|rms)_norm\((\[2, (2, 32769|65537)\]|.* hundreds values)'
      result: 'output|operand 2|gradient of operand [013]'
      error: {fp16: 1.1}
      garbage: 1
    - {call: 'batch_norm\(.* shifted values', result: 'output|operand 2|gradient of operand [03]', error: {fp16: 0.5}}

- name: xla-half-sums
  explanation: sums of half-precision values are rounded to half precision at every step; call float() before a long sum
  <<: *xla-cpu
  symptoms:
    - {call: '\w*(loss|entropy|entropy_with_logits|kl_div)\((?!.*none)', result: output, error: {bf16: 0.15, fp16: 0.02}}
    - {call: '(sum|mean|var|std|norm)\(.* fraction values', result: &any 'output|(gradient of )?operand \d', error: {bf16: 0.15, fp16: 0.02}}
    - {call: '\w+_norm\(.* shifted values', result: *any, error: {bf16: 0.08, fp16: 0.08}}
    - {call: '\w+_norm\(', result: *any, error: {bf16: 0.06, fp16: 0.008}}
    - {call: '(log_)?softmax\(', result: *any, error: {bf16: 0.02, fp16: 0.003}}
    - {call: 'conv\w+\(', result: gradient of operand 2, error: {bf16: 0.12, fp16: 0.02}}
    # The gradient of a broadcast operand is a sum.
    - {call: '(add|sub|mul|div)\(\[33, 65\], \[\]', result: gradient of operand 1, error: {bf16: 0.12, fp16: 0.016}}
    - {call: 'softmax\(\[2, 65537\]', result: gradient of operand 0, error: {fp16: 0.07}}

- name: xla-fp16-products
  explanation: convolutions and batched products in fp16 add up their terms in fp16; use bf16
  <<: *xla-cpu
  symptoms:
    - {call: '(conv\w+|bmm)\(.* ends values', result: *any, error: {fp16: 0.13}}
    - {call: '(conv\w+|\w*bmm|matmul|einsum)\(', result: *any, error: {fp16: 0.01}}
