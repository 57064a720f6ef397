# For each rule, failures that it must explain, in the words of torch, the driver or a check. `says` is in its cause or fix.
# `has` are the inventory's devices, `machine` its other facts, and `target` what the backend reported.
# `finds` is what a look at the compiler's files gives.

torch-missing:
  - {case: "target[auto]", error: "ModuleNotFoundError: No module named 'torch'", says: not installed}
torch-unimportable:
  - {case: "target[auto]", error: "OSError: libtorch.so", details: "    import torch\nOSError", says: torch 2.9.0 is installed}
allocator-setting:
  - case: target[cuda]
    error: "RuntimeError: Unrecognized CachingAllocator option: max_split_size_mb=128"
    env: {PYTORCH_CUDA_ALLOC_CONF: max_split_size_mb=128}
    says: cannot read PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb=128
allocator-setting-abort:
  - {case: "target[cuda]", error: the worker was killed by SIGABRT, stderr: "Fatal Python error: Aborted", env: {PYTORCH_ALLOC_CONF: a=1}, says: wants `:`}
companion-mismatch:
  - error: "RuntimeError: operator torchvision::nms does not exist"
    machine: {conflicts: ["torchvision 0.19.0 is built for torch 2.4, but torch is 2.9.0"]}
    says: torchvision 0.19.0 is built for torch 2.4
  - case: target[xla]
    error: "ImportError: /site/_XLAC.cpython-311-x86_64-linux-gnu.so: undefined symbol: _ZN5torch8autograd10deleteNodeEPNS0_4NodeE"
    env: {LD_LIBRARY_PATH: /opt/lib}
    machine: {conflicts: ["torch-xla 2.9.0 is built for torch 2.9, but torch is 2.13.0"]}
    says: torch-xla 2.9.0 is built for torch 2.9
companion-unloadable:
  - {error: "RuntimeError: operator torchvision::nms does not exist", says: than 2.9.0 (cuda 12.8)}
numpy-mismatch:
  - {error: "RuntimeError: Numpy is not available", machine: {packages: {numpy: 2.1.0}}, says: NumPy 2.1.0}
library-path:
  - error: "RuntimeError: GET was unable to find an engine to execute this computation"
    stderr: "loaded GPU libraries: /site/nvidia/libcublas.so.12, /usr/local/cuda/lib64/libcudnn.so.8\n"
    env: {LD_LIBRARY_PATH: /usr/local/cuda/lib64}
    says: libcublas.so.12 from /site/nvidia; libcudnn.so.8 from /usr/local/cuda/lib64
  - case: target[auto]
    error: "ImportError: /site/libcusparse.so.12: undefined symbol: __nvJitLinkComplete_12_4, version libnvJitLink.so.12"
    details: "    import torch\n"
    env: {LD_LIBRARY_PATH: /usr/local/cuda/lib64}
    says: out of LD_LIBRARY_PATH
mixed-libraries:
  - {error: "RuntimeError: CUDA error: CUBLAS_STATUS_INVALID_VALUE when calling `cublasSgemm`", says: different releases}
torch-xla-missing:
  - {case: "target[xla]", fails: "target xla is missing: torch-xla is not installed", says: that of torch (2.9.0)}
  - {case: "detect[auto]", has: [{family: tpu}], fails: "torch cannot use this machine's tpu devices (TPU v4)\ntorch-xla is not installed", says: "[tpu]"}
torch-xla-unimportable:
  - case: target[xla]
    error: "ImportError: libpython3.11.so.1.0: cannot open shared object file"
    details: '  File "/site/torch_xla/__init__.py", line 10, in <module>'
    says: cannot be imported

zerogpu:
  - {error: "RuntimeError: CUDA must not be initialized in the main process on Spaces with Stateless GPU environment.", says: "@spaces.GPU"}
  - {case: "detect[auto]", fails: ZeroGPU has lent this process no GPU, says: canned}
zerogpu-target:
  - {case: "target[cuda]", fails: &no-cuda "target cuda is missing: No CUDA GPUs are available", machine: {platforms: [zerogpu]}, says: "@spaces.GPU"}
wrong-flavor:
  - {case: "detect[auto]", fails: "the flavor is l4x4 (ACCELERATOR), but the hardware is l4", env: {ACCELERATOR: l4x4}, says: flavor l4x4}
driver-mismatch:
  - case: detect[auto]
    fails: &unusable "torch cannot use this machine's cuda devices (Tesla T4)"
    has: &t4 [{}]
    machine: {nvidia: {error: Driver/library version mismatch}}
    says: reboot
container-lost-gpus:
  - {case: "target[cuda]", fails: *no-cuda, has: *t4, machine: {nvidia: {error: Unknown Error}}, says: recreate the container}
driver-not-loaded:
  - {case: "detect[auto]", fails: *unusable, has: *t4, machine: {nvidia: {error: Driver Not Loaded}}, says: install NVIDIA's driver}
driver-faulty:
  - {case: "target[auto]", error: timed out after 60 s, has: *t4, machine: {nvidia: {error: no answer in 20 s}}, says: no answer in 20 s}
device-list-malformed:
  - {case: "target[cuda]", fails: *no-cuda, has: *t4, env: {CUDA_VISIBLE_DEVICES: "0,0"}, says: set it to 0}
  - {case: "detect[auto]", fails: *unusable, has: *t4, env: {CUDA_VISIBLE_DEVICES: '"0"'}, says: passes with CUDA_VISIBLE_DEVICES=0}
device-list-malformed-rocm:
  - {case: "target[cuda]", fails: *no-cuda, has: &amd [{family: rocm}], machine: &rocm {torch_build: rocm 6.4}, env: {HIP_VISIBLE_DEVICES: "[0]"}, says: set it to 0}
device-list-wrong:
  - {case: "target[cuda]", fails: *no-cuda, has: *t4, env: {CUDA_VISIBLE_DEVICES: "1"}, says: there is no GPU 1; this machine has only GPU 0}
  - case: target[cuda]
    error: 'RuntimeError: device >= 0 && device < num_gpus INTERNAL ASSERT FAILED at "CUDAContext.cpp":50'
    has: *t4
    env: {CUDA_VISIBLE_DEVICES: "0,4"}
    says: no GPU 4
cpu-build:
  - {case: "detect[auto]", fails: *unusable, has: *t4, machine: &cpu {torch_build: cpu}, says: "has Tesla T4, but torch 2.9.0 is a CPU-only"}
  - {case: "target[accelerator]", fails: target accelerator is missing, has: *amd, machine: *cpu, says: install a rocm build}
cpu-build-in-model:
  - {error: "AssertionError: Torch not compiled with CUDA enabled", machine: *cpu, says: (cpu) is built without it}
other-vendors-build:
  - {case: "detect[auto]", fails: *unusable, has: *t4, machine: *rocm, says: built for rocm 6.4}
cuda-build-on-another-gpu:
  - {case: "target[cuda]", fails: *no-cuda, has: *amd, says: install a rocm build}
hidden-on-purpose:
  - {case: "target[cuda]", fails: *no-cuda, has: *t4, env: {CUDA_VISIBLE_DEVICES: "-1"}, says: CUDA_VISIBLE_DEVICES=-1 hides it}
  - {case: "target[tpu]", fails: "target tpu is missing: PJRT_DEVICE=CPU is set", has: [{family: tpu}], env: {PJRT_DEVICE: CPU}, says: PJRT_DEVICE=CPU}
withheld:
  - {case: "target[cuda]", fails: *no-cuda, has: [{withheld: true}], says: --gpus all}
no-such-index:
  - {case: "target[cuda:3]", fails: "target cuda:3 is missing: torch sees 2 cuda devices", has: [{}, {}], says: torch sees 2}
mig-without-instances:
  - {case: "target[cuda]", fails: *no-cuda, has: [{mig: 0}], says: no instance}
driver-too-old:
  - case: detect[auto]
    fails: *unusable
    has: *t4
    startup: "UserWarning: CUDA initialization: The NVIDIA driver on your system is too old (found version 11040)."
    says: built for cuda 12.8, but the NVIDIA driver goes only as far as CUDA 11.4
driver-behind-build:
  - {case: "target[cuda]", fails: *no-cuda, has: *t4, machine: {nvidia: {cuda: "11.8"}}, says: CUDA 11.8 or older}
compat-library-path:
  - case: target[cuda]
    fails: "target cuda is missing: Error 804: forward compatibility was attempted on non supported HW"
    stderr: &compat "loaded GPU libraries: /usr/local/cuda/compat/libcuda.so.570.1\n"
    has: *t4
    env: {LD_LIBRARY_PATH: /usr/local/cuda/compat}
    says: (/usr/local/cuda/compat/libcuda.so.570.1)
compat-library:
  - case: target[cuda]
    fails: "target cuda is missing: Error 803: system has unsupported display driver / cuda driver combination"
    stderr: *compat
    has: *t4
    machine: {nvidia: {driver: "580.65"}}
    says: (/usr/local/cuda/compat/libcuda.so.570.1) does not belong to the host's driver 580.65
fabric-manager:
  - {case: "target[cuda]", fails: "target cuda is missing: Error 802: system not yet initialized", has: *t4, says: the fault is the host's}
amd-no-access:
  - {case: "target[rocm]", fails: "target rocm is missing: No HIP GPUs are available", has: *amd, machine: *rocm, says: render}
no-accelerator-in-notebook:
  - {case: "target[cuda]", fails: *no-cuda, machine: {platforms: [colab, linux]}, says: Change runtime type}
no-such-hardware:
  - {case: "target[cuda]", fails: "target cuda is missing: torch is not compiled with CUDA", machine: *cpu, says: no cuda device}
  - {case: "target[tpu]", fails: "target tpu is missing: the PCI bus shows no TPU chip", has: *t4, says: no tpu device}
forced-ptx:
  - {case: "target[cuda]", error: "RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED", has: *t4, env: {CUDA_FORCE_PTX_JIT: "1"}, says: unset CUDA_FORCE_PTX_JIT}
architecture-not-built:
  - error: &no-image "RuntimeError: CUDA error: no kernel image is available for execution on the device"
    target: {architecture: sm_120, built_for: &archs [sm_70, sm_80, sm_90a]}
    says: install a newer build
  - {error: *no-image, target: {architecture: sm_60, built_for: *archs}, says: install an older build}
gfx-not-built:
  - error: "RuntimeError: HIP error: invalid device function"
    target: &gfx {families: [rocm], name: Radeon, architecture: gfx1103, built_for: [gfx942, gfx1100]}
    says: "is gfx1103, and torch 2.9.0 is built for gfx942, gfx1100"
  - {error: "RuntimeError: HIP error: no kernel image is available for execution on the device", target: *gfx, says: ROCm build}
virtual-mac:
  - case: target[auto]
    error: "RuntimeError: MPS backend out of memory (MPS allocated: 0 bytes, other allocations: 0 bytes, max allowed: 7.93 GB). Tried to allocate 256 bytes on private pool."
    target: &mps {families: [mps], name: Apple M1}
    says: no shortage
tpu-held:
  - case: target[tpu]
    error: "RuntimeError: TPU initialization failed: open(/dev/vfio/0): Device or resource busy: Couldn't open iommu group"
    target: &tpu {families: [tpu]}
    says: "held by: jupyter (pid 7)"
xla-already-initialized:
  - {error: "RuntimeError: Runtime is already initialized. Do not use the XLA device before calling xmp.spawn.", says: before it spawned}
tpu-process-addresses:
  - {error: the worker was killed by SIGABRT, stderr: "Expected 4 worker addresses, got 1.", env: {TPU_PROCESS_ADDRESSES: local}, says: TPU_PROCESS_ADDRESSES (local)}
libtpu-missing:
  - {case: "target[tpu]", fails: "this machine has TPU chips, but torch-xla runs on CPU", stderr: Defaulting to PJRT_DEVICE=CPU, target: *tpu, says: libtpu}
accelerate-on-cpu:
  - {fails: "after Accelerate's prepare, fc1.weight is on cpu, not on cuda:0", says: use_cpu}

noexec-cache:
  - error: &unmapped "InductorError: OSError: /tmp/c/5n/c5n5.main.so: failed to map segment from shared object.  The most"
    finds: {noexec_cache: /tmp/c}
    says: from /tmp/c, which is on a mount with `noexec`
unloadable-kernel:
  - {error: *unmapped, says: kernel /tmp/c/5n/c5n5.main.so}
  - {error: "ImportError: /root/.triton/cache/a/cuda_utils.so: failed to map segment from shared object", says: TRITON_CACHE_DIR}
damaged-cache:
  - case: &compile compile[cpu,mlp,fp32]
    error: "BackendCompilerFailed: backend='inductor' raised:\nImportError: /tmp/c/sq/csqh.main.so: file too short"
    env: {TORCHINDUCTOR_CACHE_DIR: /tmp/c}
    says: delete /tmp/c
  - case: *compile
    error: "backend='inductor' raised:\nRuntimeError: Failed to import /tmp/c/iv/civm.py\nSyntaxError: unterminated triple-quoted"
    says: cut short
  - case: *compile
    error: "AttributeError: module 'torch._inductor.runtime.compile_tasks.civm' has no attribute 'call'"
    says: cut short
  - case: *compile
    error: "JSONDecodeError: Expecting value: line 1 column 1 (char 0)"
    details: 'File "/site/triton/compiler/compiler.py", line 254, in compile'
    says: cut short
truncated-library:
  - {case: *compile, error: the worker was killed by SIGBUS, stderr: "Fatal Python error: Bus error", machine: {shm_free: 1}, finds: &cut {truncated_in_cache: /c/a.so}, says: /c/a.so}
  - {case: *compile, error: "CppCompileError: C++ compile error\nerror: ‘at::vec’ has not been declared", finds: *cut, says: /c/a.so}
no-python-headers-unsaid:
  - error: "InductorError: CalledProcessError: Command '['/usr/bin/gcc', '/tmp/t/cuda_utils.c', '-O3']' returned non-zero exit status 1."
    finds: {lacks_python_headers: true}
    says: python3-dev
small-shm:
  - {error: the worker was killed by SIGBUS, stderr: "Fatal Python error: Bus error", machine: {shm_free: 67108864}, says: had 64 MiB free}
full-shm:
  - {error: "RuntimeError: DataLoader worker (pid 5) is killed by signal: Bus error.", says: "16,384 MiB"}
out-of-memory:
  - {error: "OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", says: more memory}
  - {error: "RuntimeError: MPS backend out of memory (MPS allocated: 17.2 GB). Tried to allocate 256 bytes", says: more memory}
too-large-to-train:
  - {fails: "model 't5' is too large to train: it needs 40 GiB", says: optimizer}
no-compiler:
  - {error: "InductorError: InvalidCxxCompiler: No working C++ compiler found in torch._inductor.config.cpp.cxx", says: g++}
no-python-headers:
  - {error: "CppCompileError: fatal error: Python.h: No such file or directory", says: python3-dev}
no-triton:
  - {error: "TritonMissing: Cannot find a working triton installation.", says: Triton}
too-old-for-triton:
  - {error: "GPUTooOldForTriton: Found Tesla P100 which is too old to be supported by the triton GPU compiler", target: {capability: "6.0"}, says: has 6.0}
compile-disabled:
  - {fails: "nothing was compiled: torch.compile ran it eagerly", env: {TORCHDYNAMO_DISABLE: "1"}, says: unset TORCHDYNAMO_DISABLE}
compiled-backward-autocast:
  - {fails: "the compiled model is wrong, but eager is right\ngradient of head.weight: 16 of 16 elements are NaN or wrongly infinite\nseen under fp16 autocast, with gradients, at the first call", says: "{backward_pass_autocast: off}"}
compiled-stale-number:
  - {fails: "the compiled model is wrong, but eager is right\noutput: relative error 1.2e+00\nseen with gradients, at call 5, with other Python numbers (0.5 for 2)", says: as a tensor}
compiled-other-shapes:
  - {fails: "the compiled model is wrong, but eager is right\noutput: relative error 1.2e+00\nseen under no_grad, at call 4, with other shapes ([5, 8])", says: dynamic=False}
xla-dropout-scale:
  - case: "compile[xla,m]"
    fails: "the compiled model is wrong, but eager is right\noutput: over 16 calls its norm averages 12.73, and 3.216 in eager\nseen in training mode, with dropout on"
    machine: {packages: {torch: 2.9.1, torch-xla: 2.9.0}}
    target: *tpu
    says: by 1/p
compiler-raises:
  - {error: "RuntimeError: the compiled model raises, but eager does not\nseen under no_grad, at the first call\nInductorError: KeyError", says: ways}
bf16-emulated:
  - {case: "throughput[cuda,bf16]", fails: "tflops: expected >= 40, found 2", target: &turing {name: Tesla T4, capability: "7.5"}, says: emulates}
bf16-not-native:
  - {case: "detect[cuda]", fails: "bf16: expected native, found emulated", target: *turing, says: Tesla T4 has no bf16}

fp16-overflow:
  - {case: "autocast[cuda,t5,fp16]", fails: "logits: NaN\nthe model overflows fp16 in block.7.wo (Linear)", target: &gtx {name: NVIDIA GeForce GTX 1660 Ti}, says: "keep `block.7.wo` in fp32"}
not-capturable:
  - {fails: "model 'a' cannot be captured: `item` makes the host wait", says: machine is not at fault}
  - {error: "RuntimeError: CUDA error: operation not permitted when stream is capturing", says: .item()}
input-shape:
  - {error: "RuntimeError: mat1 and mat2 shapes cannot be multiplied (2x5 and 3x4)", says: "`shape`"}
input-indices:
  - {error: "IndexError: index out of range in self", says: "`int:"}
device-assert:
  - {error: "RuntimeError: CUDA error: device-side assert triggered", says: --target cpu}
input-arguments:
  - {error: "TypeError: Linear.forward() missing 1 required positional argument: 'input'", says: "`inputs`"}

known-fault:
  - {case: "kernels[cpu,loss,fp32]", fails: "known fault nll-loss-layout: error 1.0e-02", env: {NVIDIA_TF32_OVERRIDE: "1"}, says: not of this machine}
nll-loss-layout:
  - {error: "RuntimeError: grad_input must be contiguous", says: contiguous()}
xla-dilated-pool:
  - {error: "RuntimeError: Source shape does not match the shape of window-reduced operand", says: dilation=1}
xla-frozen-batch-norm:
  - {error: "RuntimeError: The size of mean should be compatible with feature count", says: eval mode}

tf32-override:
  - {fails: &inexact "logits: relative error 3.1e-04, limit 1.0e-05", env: &override {NVIDIA_TF32_OVERRIDE: "1"}, says: unset NVIDIA_TF32_OVERRIDE (the case passes without it)}
  - {case: "precision[cuda]", fails: float32 matmul runs in TF32 even when IEEE is asked for, env: *override, says: TF32}
float32-lowered:
  - {fails: *inexact, env: {XLA_USE_BF16: "1"}, says: XLA_USE_BF16=1}
fp16-convolution:
  - {case: "kernels[cuda,conv,fp16]", fails: "conv2d([2, 640, 64, 64]), contiguous, normal values: 9 are wrongly NaN", target: *gtx, says: GTX 16}
xla-stale-operand:
  - case: throughput[xla,fp32]
    fails: "the first product is wrong, against float64 on the CPU\nfp32 [256, 1024, 256]: relative error 1.4e+00, limit 2.0e-05"
    target: {name: XLA CPU, families: [xla]}
    says: xla_cpu_use_xnnpack=false
fp16-norms:
  - case: kernels[cpu,norm,fp16]
    fails: "rms_norm([2, 33, 65]), contiguous, small values, seed 0\n  gradient of operand 0: 4,290 of 4,290 elements are wrongly NaN"
    machine: {packages: {torch: 2.4.1}}
    target: {families: [cpu]}
    says: update torch to 2.9
cudnn-attention:
  - case: kernels[cuda,attention,bf16]
    fails: "attention[cudnn]([2, 192, 64]), contiguous, normal values: gradient of operand 0: 64 are wrongly NaN, infinite or finite"
    target: {families: [cuda]}
    says: enable_cudnn_sdp
mps-strided-write:
  - {case: "kernels[mps,inplace,fp32]", fails: "addcmul_([8, 8]), transposed, normal values: operand 0: 64 are wrong", target: *mps, says: contiguous}
mps-wide-convolution:
  - {case: "kernels[mps,conv,fp32]", fails: "conv1d([1, 1, 4], [65537, 1, 1]), contiguous, normal values: wrong", target: *mps, says: "65,536"}
mps-long-product:
  - {case: "kernels[mps,matmul,fp32]", fails: "bmm([1, 2, 32769], [1, 32769, 2]), contiguous, normal values: wrong", target: *mps, says: "32,768"}
mps-non-blocking:
  - {case: "transfer[mps]", fails: a copy from host to mps:0 and back without blocking arrived changed, target: *mps, says: non_blocking=False}
stale-replay:
  - {fails: replay 1 differs from eager and is stale, says: from its capture}
peer-copies:
  - {case: "transfer[cuda]", fails: "2 of 2 copies between devices failed\na copy from cuda:0 to cuda:1 arrived changed", says: IOMMU}
host-copies:
  - {case: "transfer[cuda]", fails: a copy from host to cuda:0 and back arrived changed, says: PCIe}
collective-hangs:
  - {case: "collectives[cuda]", error: "RuntimeError: rank 1: stopped answering the other ranks; it crashed or hangs", says: "`transfer`"}
  - {case: "collectives[cuda]", error: timed out after 300 s, says: never returned}
bad-memory:
  - {case: "soak[cuda]", fails: the memory pattern changed in 1 of 9 words, says: out of service}
unrepeatable:
  - {case: "soak[cuda]", fails: at least 1 of products 1 to 9 differ from the first result, says: different bits}
throttled:
  - {case: "soak[cuda]", fails: "tflops: expected > 500, found 90", warnings: [the clocks were slowed by thermal], says: by thermal}
slow-device:
  - {case: "throughput[cuda,bf16]", fails: "tflops_share: expected > 0.5, found 0.1", target: {capability: "10.0"}, says: slower}
kernels-do-nothing:
  - {case: "target[auto]", fails: "a 4x4 matrix product on cuda:0 is wrong: got [[0.0]]", target: *gfx, says: PCIe atomics}
wrong-first-kernel:
  - {case: "target[auto]", fails: "a 4x4 matrix product on npu:1 is wrong: got [[0.0]]", says: "npu:1 gets a tiny product"}
broken-device:
  - {case: "detect[auto]", fails: "cuda:1 does not work: RuntimeError: CUDA error: unspecified launch failure", says: "--target accelerator:1"}
device-held:
  - {case: "target[cuda]", error: "RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable", has: [{}], target: {families: [cuda], available: [cuda]}, says: one process}
backend-unloadable:
  - {case: "target[auto]", error: "ImportError: backend 'acme' cannot be loaded: OSError: libacme.so", says: entry point}
vendor-package-missing:
  - case: detect[auto]
    fails: "torch cannot use this machine's npu devices (Ascend NPU)\ntorch_npu is not installed"
    machine: {accelerators: [{family: npu, name: Ascend NPU}]}
    says: install the torch_npu
host-constant:
  - {fails: "model 'm' cannot be captured: it copies from the host\nat model.py:9: scale = torch.tensor(2.0, device=x.device)", says: register_buffer}
lengths-on-device:
  - {error: "RuntimeError: 'lengths' argument should be a 1D CPU int64 tensor, but got 1D cuda:0 Long tensor", says: "device: cpu"}
mixed-devices:
  - {error: "RuntimeError: Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!", says: device=x.device}
  - {error: "RuntimeError: Input type (torch.cuda.FloatTensor) and weight type (torch.FloatTensor) should be the same", says: mixes devices}
  - {error: "RuntimeError: Placeholder storage has not been allocated on MPS device!", says: mixes devices}
nested-padding:
  - {fails: "the outputs depend on whether grad is enabled; without grad, TransformerEncoder drops the padded positions", says: enable_nested_tensor}
grad-mode:
  - {fails: the outputs depend on whether grad is enabled, says: is_grad_enabled}
wrong-derivative:
  - {fails: "a gradient differs from finite differences, even in float64 on the CPU\nsin: relative error 2.0e-02", says: backward formula}
known-fault-of-an-op:
  - case: backward[cpu,m,bf16]
    fails: "which is wrong on its own inputs:\naten.native_layer_norm_backward(bf16[16384, 64] strides [64, 1])\nblame kernel: the call is wrong each time on cpu\nknown fault cpu-layer-norm-sum: layer_norm adds up its gradients in half precision; keep norms in float32"
    says: keep norms in float32
wrong-op:
  - {case: "forward[cpu,m,fp32]", fails: "first diverges in 1 (Tanh), which is wrong on its own inputs:\naten.tanh(fp32[2] strides [1])", says: aten.tanh}
blame-transient:
  - {case: "forward[cpu,m,fp32]", fails: "blame transient: the same call on cuda:1 was then right 3 of 3 times", says: "--target cuda:1"}
blame-device:
  - {case: "forward[cpu,m,fp32]", fails: "blame device: the call is wrong each time on cuda:1, and right on cuda:0", says: "drain cuda:1:"}
blame-variable:
  - {case: "forward[cpu,m,fp32]", fails: "blame setting: the call is right without MKL_CBWR=AUTO", says: run without MKL_CBWR=AUTO}
blame-switch:
  - {case: "forward[cpu,m,fp32]", fails: "blame setting: the call is right with torch.backends.cudnn.enabled = False", says: set torch.backends.cudnn.enabled = False}
blame-compiler:
  - {case: "workload[cpu]", fails: "a compiled graph is wrong on its own inputs:\nblame compiler: the same graph is right in eager mode on cpu", says: the machine is not at fault}
blame-model:
  - {case: "workload[cpu]", fails: "an op made NaN, which reached the loss:\naten.log(fp32[2] strides [1])\nblame model: the op is right", says: not at fault}
blame-kernel:
  - {case: "forward[cpu,m,fp32]", fails: "an op is wrong on its own inputs:\naten.tanh(fp32[2] strides [1])\nblame kernel: the call is wrong each time on cpu", says: report it upstream}
blame-function:
  - {case: "function[cpu,mine:rms,fp32]", fails: "mine:rms is wrong with rows=1\nblame kernel: the fault is in the code of `mine`, not in an op of torch's", says: mend the kernel}
blame-library:
  - {case: "forward[cpu,m,fp32]", fails: "an op is wrong on its own inputs:\nmine.rms(fp32[2] strides [1])\nblame kernel: the call is wrong each time on cpu; it belongs to mine, not to torch, and differs from kernels:plain", says: authors of mine}
died-importing:
  - error: the worker was killed by SIGSEGV
    trouble: crash
    stderr: |
      Fatal Python error: Segmentation fault

      Current thread 0x00007f10 (most recent call first):
        File "/site/triton/__init__.py", line 8 in <module>
        File "<frozen importlib._bootstrap>", line 241 in _call_with_frames_removed
    says: while it imported a module
nvml-fatal:
  - {case: "nvml[host]", fails: gpu1 failed to remap a memory row, says: nvidia-smi --gpu-reset}
no-autocast:
  - {case: "autocast[npu,mlp]", fails: "no op ran in bf16: autocast has no effect on npu:0", says: casts nothing to bf16}
