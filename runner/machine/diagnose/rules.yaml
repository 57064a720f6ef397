# A failure gets the first rule that matches, so a specific rule stands before a general one.
# docs/diagnosis.md describes the keys, and facts.py has the facts.
# A rule with a `trouble` must match the words of torch, Python or a driver. Our own `Failure` carries its trouble itself.

# --- torch, and the packages built against it

- id: torch-missing
  trouble: setup
  message: No module named 'torch'
  cause: torch is not installed in this Python environment
  fix: install the build for this machine, as https://pytorch.org/get-started/locally describes

- id: allocator-setting
  log: Unrecognized (CachingAllocator option|key .* allocator)|AllocatorConfig|Error parsing .*Allocator
  suspects: {PYTORCH_CUDA_ALLOC_CONF: .+, PYTORCH_ALLOC_CONF: .+, PYTORCH_HIP_ALLOC_CONF: .+}
  cause: torch cannot read {variable}={value}
  fix: write it as option:value,option:value with options that torch {torch} knows, or unset it

- id: allocator-setting-abort
  log: 'Fatal Python error: Aborted'
  suspects: {PYTORCH_CUDA_ALLOC_CONF: .*=.*, PYTORCH_ALLOC_CONF: .*=.*}
  cause: "{variable}={value} has `=` where torch wants `:`"
  fix: write it as option:value,option:value, or unset it

- id: companion-mismatch
  trouble: setup
  message: &companion '(_XLAC|libtorchaudio|torchvision|torchaudio)\S*: undefined symbol|torchvision::\w+ does not exist|compiled with different CUDA'
  facts: {conflicts: .+}
  cause: "{conflicts}"
  fix: install the releases that belong together, in one pip command and from one index

- id: companion-unloadable
  trouble: setup
  message: *companion
  cause: the package's compiled part was built for another torch than {torch} ({build})
  fix: reinstall torch and that package together, from one index

- id: numpy-mismatch
  trouble: setup
  message: Numpy is not available|_ARRAY_API not found|compiled using NumPy 1\.x|numpy\.dtype size changed|cannot exchange arrays with NumPy
  cause: NumPy {numpy} is missing, damaged, or not the major version that torch {torch} or another package was built for
  fix: reinstall NumPy; for a package built before NumPy 2, upgrade it or install 'numpy<2'

- id: library-path
  log: &mixed 'unable to find an engine|CUBLAS_STATUS_INVALID_VALUE|__nvJitLink|lib(cu|nccl)\S*: undefined symbol|undefined symbol: (nccl|cu[a-z]*[A-Z])|Could not load library libcudnn|cuDNN version incompatibility|CUDNN_STATUS_SUBLIBRARY'
  suspects: {LD_LIBRARY_PATH: .+}
  cause: "LD_LIBRARY_PATH mixes the system's CUDA libraries with those that came with torch; their origins: {libraries}"
  fix: take the CUDA toolkit's and cuDNN's folders out of LD_LIBRARY_PATH

- id: mixed-libraries
  trouble: setup
  log: *mixed
  cause: "this error comes from CUDA libraries of different releases in one process; their origins: {libraries}"
  fix: reinstall torch with its own nvidia-* packages in a new environment, and check LD_PRELOAD

- id: torch-unimportable
  trouble: setup
  log: '(?m)^ +import torch$|torch[/\\]__init__\.py", line \d+,? in <module>'
  facts: {check: target, torch_answers: null}
  cause: torch {torch} is installed, but does not get through its own import
  fix: run python -c "import torch" to see it on its own, and reinstall torch in a new environment

- id: backend-unloadable
  message: backend '(?P<backend>[\w-]+)' cannot be loaded
  cause: a package offers the backend {backend} through the entry point runner.backends, and it does not load
  fix: update or uninstall that package, or name another target

- id: vendor-package-missing
  message: (?P<package>torch_\w+|habana_frameworks\.torch) is not installed
  facts: {hardware: .+}
  cause: this machine has {hardware}, which torch can use only through {package}
  fix: install the {package} that belongs to torch {torch}, or use --target cpu

- id: torch-xla-missing
  message: torch-xla is not installed
  facts: {lacking: xla|tpu}
  cause: XLA devices need torch-xla; a TPU needs that or torch-tpu
  fix: with torch 2.11 or newer, install torch-tpu; up to 2.9, the torch-xla whose version is that of torch ({torch}), on a TPU as 'torch-xla[tpu]'

- id: torch-xla-unimportable
  trouble: setup
  message: (?s)^(ImportError|OSError|ModuleNotFoundError).*torch_xla[/\\]__init__
  cause: torch-xla {torch_xla} is installed beside torch {torch}, but cannot be imported
  fix: install both in the same version; if libpython is what it lacks, add Python's lib folder to LD_LIBRARY_PATH

- id: noexec-cache
  message: (?s)\A(?=.*(?i:inductor|triton)).*(failed to map segment from shared object|at::vec\W+ has not been declared)
  facts: {noexec_cache: .+}
  cause: torch.compile loads its kernels from {noexec_cache}, which is on a mount with `noexec`
  fix: &elsewhere set TORCHINDUCTOR_CACHE_DIR and TRITON_CACHE_DIR to a folder from which programs may run, or remount it with `exec`

- id: unloadable-kernel
  message: (?s)\A(?=.*(?i:inductor|triton)).*?(?P<library>/\S+\.so). failed to map segment from shared object
  cause: the system refused to load the compiled kernel {library}, as it does from a mount with `noexec`
  fix: *elsewhere

- id: damaged-cache
  message: >-
    (?sx) \A(?=.*(?:inductor|triton)) .*?
    (?: \.so:\ (?:file\ too\ short|invalid\ ELF\ header) | Failed\ to\ import\ \S+\.py\n(?:Syntax|Indentation)Error
    | module\ 'torch\._inductor\.\S+\ has\ no\ attribute\ '(?:call|triton_\w+)'
    | pickle\ data\ was\ truncated | EOFError:\ Ran\ out\ of\ input | JSONDecodeError )
  facts: {outcome: error, check: compile}
  cause: a file in torch.compile's cache is cut short or damaged, as by a full disk or a job that was killed while it compiled
  fix: &new-cache delete {compile_cache}, and Triton's cache if it has its own, while no job uses them; or set TORCHINDUCTOR_CACHE_DIR to an empty folder

- id: truncated-library
  trouble: setup
  log: Fatal Python error. (Bus error|Segmentation fault)|at::vec\W+ has not been declared|(Import|OS)Error.*\.so\b
  facts: {check: compile, truncated_in_cache: .+}
  cause: "{truncated_in_cache} in torch.compile's cache is cut short, as by a full disk or a job that was killed while it compiled"
  fix: *new-cache

- id: died-importing
  trouble: setup
  log: '\(most recent call first\):\n(  File .*\n)*?  File "<frozen importlib'
  facts: {outcome: error, trouble: '(repeated-)?(crash|hang)|timeout|killed|setup'}
  cause: the worker crashed or hung while it imported a module; the stack in its stderr names it
  fix: reinstall that package, and check the file system that it is on

# --- A device that cannot be used

- id: nvml-fatal
  facts: {check: nvml, outcome: failed}
  cause: NVIDIA's driver has recorded a fatal error; gpu0 is the card that nvidia-smi numbers 0, and dmesg has the Xid
  fix: drain the node, then reset the card (nvidia-smi --gpu-reset) or reboot; have it replaced if the error stays

- id: zerogpu
  trouble: setup
  message: ZeroGPU|CUDA must not be initialized in the main process|CUDA has been initialized before importing the `spaces`
  cause: &zerogpu ZeroGPU lends a GPU only inside a function decorated with @spaces.GPU; outside one, its answers are canned
  fix: &lend call runner.run(...) inside such a function, or give the Space hardware of its own

- id: zerogpu-target
  facts: {platform: zerogpu, lacking: cuda|accelerator}
  cause: *zerogpu
  fix: *lend

- id: wrong-flavor
  message: the flavor is \S+ \(ACCELERATOR\)
  facts: {lacking: null}
  cause: Hugging Face has not given this process the hardware of flavor {ACCELERATOR}, or a setting hides part of it
  fix: look for CUDA_VISIBLE_DEVICES among the variables; otherwise restart the Space and check its hardware settings

- id: driver-mismatch
  facts: {lacking: cuda, nvml: .*version mismatch.*}
  cause: "NVML says {nvml}: the NVIDIA driver was upgraded while its old kernel module is still loaded"
  fix: reboot the host

- id: container-lost-gpus
  facts: {lacking: cuda, nvml: Unknown Error}
  cause: "NVML says {nvml}, as it does when a running container has lost access to its GPUs"
  fix: recreate the container; outside a container, look for NVRM lines in dmesg

- id: driver-not-loaded
  facts: {lacking: cuda, nvml: Driver Not Loaded}
  cause: this machine has {hardware}, but NVIDIA's driver is not loaded
  fix: install NVIDIA's driver for this kernel, and reboot

- id: driver-faulty
  facts: {lacking: cuda, nvml: .+}
  cause: "the NVIDIA driver does not work, even without torch. NVML: {nvml}"
  fix: look for Xid and NVRM lines in dmesg, and reboot the host; if it happens again, report the card

- id: device-list-malformed
  facts: {lacking: cuda|rocm, hardware: .+, corrected: .+, setting: CUDA_VISIBLE_DEVICES=.*, build: '(?!cpu).*'}
  suspects: {CUDA_VISIBLE_DEVICES: .+}
  cause: "{setting} hides GPUs by mistake: {setting_fault}"
  fix: set it to {corrected}

- id: device-list-wrong
  facts: {lacking: cuda|rocm, hardware: .+, setting_fault: .+, corrected: null}
  cause: "{setting} cannot be followed: {setting_fault}"
  fix: list devices that exist, by index from 0 or by UUID; a job or a container numbers its own from 0

- id: cpu-build
  facts: {lacking: cuda|rocm|xpu, hardware: .+, build: cpu}
  cause: this machine has {hardware}, but torch {torch} is a CPU-only build
  fix: &install-build install a {lacking} build of torch, as https://pytorch.org/get-started/locally describes

- id: cpu-build-in-model
  message: Torch not compiled with CUDA enabled
  facts: {lacking: null}
  cause: the model's own code asks for CUDA, and torch {torch} ({build}) is built without it
  fix: take .cuda() and fixed devices out of the model, which is built on the CPU and then moved; for a GPU, install a CUDA build

- id: other-vendors-build
  message: &missing is missing|torch cannot use
  facts: {lacking: cuda, hardware: .+, build: (rocm|xpu).*}
  cause: &other-build this machine has {hardware}, but torch {torch} is built for {build}
  fix: *install-build

- id: cuda-build-on-another-gpu
  message: *missing
  facts: {lacking: rocm|xpu, hardware: .+, build: cuda.*}
  cause: *other-build
  fix: *install-build

- id: device-list-malformed-rocm
  facts: {lacking: rocm, hardware: .+, corrected: .+, setting: (HIP|ROCR)_.*}
  cause: "{setting} hides GPUs by mistake: {setting_fault}"
  fix: set it to {corrected}

- id: hidden-on-purpose
  message: *missing
  facts: {hardware: .+, hides_all: .+}
  cause: this machine has {hardware}, but {setting} hides it
  fix: if it is yours to use, unset that variable; under a scheduler, ask for a device

- id: withheld
  message: *missing
  facts: {hardware: null, withheld: .+}
  cause: the host has {withheld}, but this container or job was given none
  fix: "ask for one: docker run --gpus all, a resource limit in Kubernetes, or --gres=gpu:1 in Slurm"

- id: no-such-index
  message: is missing. torch sees (?P<count>\d+)
  cause: the target's index is too high; devices are numbered from 0, and torch sees {count}
  fix: name a lower one, or write {lacking}:* for each device that there is

- id: mig-without-instances
  message: *missing
  facts: {lacking: cuda, mig_instances: "0(,0)*"}
  cause: MIG is enabled on {hardware}, but no instance has been made, so there is nothing to compute on
  fix: have an administrator create an instance (nvidia-smi mig -cgi PROFILE -C) or turn MIG off

- id: driver-too-old
  trouble: setup
  log: driver on your system is too old|driver version is insufficient
  facts: {lacking: cuda}
  cause: &behind torch {torch} is built for {build}, but the NVIDIA driver goes only as far as CUDA {driver_cuda}
  fix: &update update the driver, or install a build of torch for CUDA {driver_cuda} or older

- id: compat-library-path
  log: &compat 'Error 80[34]\b|unsupported display driver / cuda driver combination|forward compatibility was attempted'
  facts: {lacking: cuda}
  suspects: {LD_LIBRARY_PATH: .*compat.*}
  cause: LD_LIBRARY_PATH puts a compat libcuda ({libcuda}) before that of the host's driver {driver}
  fix: take the compat folder out of LD_LIBRARY_PATH

- id: compat-library
  trouble: setup
  log: *compat
  facts: {lacking: cuda}
  cause: the libcuda that is loaded ({libcuda}) does not belong to the host's driver {driver}; an image's compat copy often shadows it
  fix: remove the image's cuda-compat package and run ldconfig, or update the host's driver; after an update, reboot

- id: fabric-manager
  log: Error 802\b|system not yet initialized
  facts: {lacking: cuda}
  cause: the host's NVSwitch fabric is not up; the fault is the host's, not this environment's
  fix: have its administrator start nvidia-fabricmanager, in the version of the driver ({driver})

- id: driver-behind-build
  message: *missing
  facts: {lacking: cuda, driver_behind: .+}
  cause: *behind
  fix: *update

- id: amd-no-access
  message: *missing
  facts: {lacking: rocm, hardware: .+, kfd_forbidden: .+}
  cause: this user may not open /dev/kfd, through which ROCm reaches {hardware}
  fix: add the user to the groups render and video, and log in again

- id: no-accelerator-in-notebook
  message: is missing
  facts: {lacking: cuda|tpu|accelerator, hardware: null, platform: colab|kaggle}
  cause: this notebook's runtime has no {lacking} device
  fix: pick one under Runtime > Change runtime type in Colab, or Settings > Accelerator in Kaggle

- id: no-such-hardware
  message: is missing
  facts: {lacking: '(?!cpu|xla|auto).+', hardware: null}
  cause: no {lacking} device was found on this machine, with torch or without it
  fix: "run where there is one, or use --target auto; to make a case optional, give it `when: {available: BACKEND}`"

- id: forced-ptx
  message: no kernel image is available|CUBLAS_STATUS|CUDNN_STATUS|cudaErrorNoKernelImage|PTX
  suspects: {CUDA_FORCE_PTX_JIT: "1"}
  cause: CUDA_FORCE_PTX_JIT=1 makes the driver ignore the compiled kernels, and cuBLAS cannot do without them
  fix: unset CUDA_FORCE_PTX_JIT

- id: architecture-not-built
  trouble: setup
  message: (?<!HIP error. )no kernel image is available
  cause: "{name} is {architecture}, and torch {torch}, or an extension that the model uses, has no code for it; torch is built for {built_for}"
  fix: install {build_needed} build of torch, one that lists {architecture}; rebuild any extension for it too

- id: gfx-not-built
  trouble: setup
  message: "HIP error: (invalid device function|no kernel image)|hipErrorNoBinaryForGpu|hipErrorInvalidDeviceFunction"
  cause: "{name} is {architecture}, and torch {torch} is built for {built_for}"
  fix: install a ROCm build that lists {architecture}; do not pose as another card with HSA_OVERRIDE_GFX_VERSION, which can hang the machine

- id: virtual-mac
  trouble: setup
  message: 'MPS backend out of memory \(MPS allocated: 0 bytes.*Tried to allocate [\d.]+ (bytes|Ki?B)'
  cause: MPS is advertised but cannot allocate anything, as in a virtual Mac; this is no shortage of memory
  fix: use --target cpu here, or run on a physical Mac

- id: tpu-held
  trouble: busy
  log: '/dev/(vfio/|accel)\d+\)?.{0,40}(busy|not permitted)|(TPU|libtpu\S*) (is )?already in use'
  facts: {family: tpu}
  cause: "a TPU belongs to one process at a time, and it is held by: {tpu_holders}"
  fix: let that process finish, or restart that notebook's kernel; `sudo lsof /dev/accel* /dev/vfio/*` shows other users' too

- id: xla-already-initialized
  trouble: setup
  message: Runtime is already initialized
  cause: this process touched the XLA runtime before it spawned others, and so holds the devices itself
  fix: ask for an XLA device only inside the spawned function, never while a module is imported

- id: tpu-process-addresses
  trouble: setup
  log: Expected \d+ worker addresses, got \d+
  cause: TPU_PROCESS_ADDRESSES ({TPU_PROCESS_ADDRESSES}) has fewer addresses than there are processes; Kaggle sets it to local
  fix: unset TPU_PROCESS_ADDRESSES before the run

- id: libtpu-missing
  log: Defaulting to PJRT_DEVICE=CPU|has TPU chips, but torch-xla runs on|libtpu not found
  facts: {lacking: tpu}
  cause: torch-xla found no usable libtpu, so it cannot drive the TPU
  fix: install 'torch-xla[tpu]' in the version of torch ({torch}), and check TPU_LIBRARY_PATH if it is set

- id: no-autocast
  message: '\Ano op ran in (?P<half>\w+): autocast has no effect'
  cause: this build of torch casts nothing to {half} on this device, or the model has no op that autocast covers
  fix: upgrade torch and the device's package, or check the model in {half} with `backward`

- id: accelerate-on-cpu
  message: after Accelerate's prepare, \S+ is on cpu
  cause: "Accelerate is set to train on the CPU, by ACCELERATE_USE_CPU, ACCELERATE_TORCH_DEVICE or `use_cpu: true` in its configuration"
  fix: unset the variable, or run `accelerate config` again

# --- Resources and tools

- id: small-shm
  trouble: setup
  log: Bus error|signal SIGBUS|/dev/shm/nccl|unable to (write to file|allocate shared memory).*torch_
  facts: {shm_small: .+}
  cause: &shm processes pass tensors through /dev/shm, which had {shm_free} free as the run began
  fix: &more-shm "enlarge it: docker run --shm-size=8g, or an emptyDir of medium Memory in Kubernetes"

- id: full-shm
  log: DataLoader worker .*Bus error|insufficient shared memory
  cause: *shm
  fix: *more-shm

- id: out-of-memory
  trouble: memory
  message: (?i)\bout of memory|OutOfMemoryError|RESOURCE_EXHAUSTED|can't allocate memory|not enough memory|_ALLOC_FAILED|NVML_SUCCESS ==.*INTERNAL ASSERT FAILED at .*CUDACachingAllocator|\AMemoryError
  facts: {outcome: error}
  cause: the case needs more memory than is free, on {name} or on the host; another process may hold some
  fix: use smaller inputs or a smaller model, or free the device; the float64 reference takes several times the model's size on the host

- id: too-large-to-train
  message: is too large to train|a training step of model .* ran out of memory
  cause: the weights, their gradients, the optimizer's state and the activations do not fit in what is free on {name}
  fix: free the device, use smaller inputs, shard the model over several devices, or take a larger one

- id: no-compiler
  message: 'No working C\+\+ compiler|InvalidCxxCompiler|Compiler: \S+ is not found|Failed to find C compiler'
  cause: torch.compile builds its kernels with a C and C++ compiler, and finds none that works
  fix: install g++ (Xcode's command line tools on a Mac, MSVC on Windows), or point CC and CXX at one

- id: no-python-headers
  log: "Python.h'?:? (No such file|file not found)"
  facts: {outcome: error}
  cause: &headers torch.compile builds Python extensions, and Python's header files are missing
  fix: &install-headers install them, with python3-dev or python3-devel in the version of this Python

# Triton and torch's probes of the processor may drop the compiler's own words.
- id: no-python-headers-unsaid
  message: CppCompileError|CalledProcessError.*(cuda_utils|hip_utils|launcher|main\.c)
  facts: {no_python_headers: .+}
  cause: *headers
  fix: *install-headers

- id: no-triton
  message: Cannot find a working triton installation|TritonMissing
  cause: torch.compile needs Triton for a GPU, and it is missing or does not fit torch {torch}
  fix: reinstall torch with its dependencies, which brings the right Triton

- id: too-old-for-triton
  message: too old to be supported by the triton GPU compiler
  cause: Triton needs compute capability 7.0, and {name} has {capability}
  fix: "skip it on such cards, with `when: {capability: '>=7'}`"

- id: compile-disabled
  message: nothing was compiled
  suspects: {TORCH_COMPILE_DISABLE: "1", TORCHDYNAMO_DISABLE: "1"}
  cause: "{variable}=1 turns torch.compile off"
  fix: unset {variable}

- id: compiled-backward-autocast
  message: '(?s)the compiled model is wrong, but eager is right\ngradient of [^\n]*wrongly infinite.*\nseen under fp16 autocast'
  cause: a compiled backward runs under the forward's autocast, even for a block that turns it off, so float32 values may overflow fp16
  fix: "set torch._functorch.config.backward_pass_autocast = 'off' in the job, if torch {torch} has it, and `options: {backward_pass_autocast: off}` here"

- id: compiled-stale-number
  message: '(?s)the compiled model is wrong, but eager is right.*\nseen [^\n]*with other Python numbers'
  cause: the compiler of torch {torch} makes wrong code once a Python number among the inputs changes
  fix: "pass the number as a tensor, or compile with dynamic=False (`options: {dynamic: false}` here)"

- id: compiled-other-shapes
  message: '(?s)the compiled model (is wrong|raises), but eager.*\nseen [^\n]*with other shapes'
  cause: the compiler of torch {torch} gets this model wrong once its shapes change
  fix: "compile with dynamic=False (`options: {dynamic: false}` here); if the job's shapes never change, leave `shapes` out of `vary`"

- id: xla-dropout-scale
  message: '(?s)the compiled model is wrong, but eager is right.*with dropout on'
  facts: {torch_xla: '2\.9\..*', family: xla|tpu}
  cause: under torch.compile, torch-xla {torch_xla} scales what dropout keeps by 1/p instead of 1/(1-p), and its gradient by both
  fix: train this model without torch.compile; if the job never trains it, leave `dropout` out of `ways`

- id: compiler-raises
  message: the compiled model raises, but eager does not
  cause: the compiler of torch {torch} cannot handle this way of calling the model
  fix: try another version of torch; if the job never calls it that way, name the other `ways`

- id: bf16-emulated
  message: "(?m)timed out|^(tflops|native)\\w*: expected|does not support bfloat16"
  facts: {dtype: bf16, capability: '[1-7]\.\d+'}
  cause: &emulated "{name} has no bf16 hardware, which begins at capability 8.0; torch calls it supported, and emulates it slowly"
  fix: use fp16 on this card

- id: bf16-not-native
  message: "bf16: expected native"
  facts: {capability: '[1-7]\.\d+'}
  cause: *emulated
  fix: use fp16 on this card, or take one of capability 8.0 or more

# --- The model is at fault, not the machine

- id: fp16-overflow
  message: the model overflows fp16 in (?P<layer>\S+)
  cause: "the model is at fault, not the machine: its values in `{layer}` are too large for fp16"
  fix: use bf16, or keep `{layer}` in fp32

- id: host-constant
  message: "cannot be captured: it copies from the host|Cannot copy between CPU and CUDA tensors during"
  cause: the model makes a tensor on the host in each call, and a graph cannot record the copy; the machine is not at fault
  fix: make that constant once, in __init__ with register_buffer, or build it on the device with torch.full or torch.arange

- id: not-capturable
  message: cannot be captured|operation not permitted when stream is capturing
  cause: the model reads a computed value on the host or does something else that a graph cannot record; the machine is not at fault
  fix: replace .item(), nonzero, mask indexing and branches on tensors with fixed-shape ops such as torch.where

- id: lengths-on-device
  message: argument should be a 1D CPU int64 tensor|batch_sizes tensor should be on CPU
  facts: {outcome: error}
  cause: the lengths of a packed sequence must stay on the host, and every input is moved to the target
  fix: "give that input `device: cpu`"

- id: mixed-devices
  message: >-
    (?x) Expected\ all\ tensors\ to\ be\ on\ the\ same\ device | Input\ type\ \(.*\)\ and\ weight\ type\ \(torch\.(\w+\.)?\w+Tensor\)\ should
    | indices\ should\ be\ either\ on\ cpu | Placeholder\ storage\ has\ not\ been\ allocated | is\ not\ an\ XLA\ tensor
    | is\ on\ cpu,\ but\ expected | Tensor\ on\ device\ \S+\ is\ not\ on\ the\ expected
  facts: {outcome: error, check: '(?!kernels|precision|soak|throughput|transfer|collectives|target).*'}
  cause: the model mixes devices, as when it makes a tensor without naming one, names a fixed one, or keeps one outside its parameters and buffers; the machine is not at fault
  fix: "make tensors with device=x.device, and keep constants with register_buffer; an input that belongs on the host takes `device: cpu`"

- id: nested-padding
  message: without grad, TransformerEncoder drops the padded positions
  cause: in eval mode without grad, nn.TransformerEncoder loses its outputs at padded positions, and this model reads them; the machine is not at fault
  fix: mask those positions wherever the encoder's output is used (memory_key_padding_mask for a decoder), or pass enable_nested_tensor=False

- id: grad-mode
  message: the outputs depend on whether grad is enabled
  cause: the model, or a fast path that torch takes without grad, computes something else in inference than in training
  fix: look for a test of torch.is_grad_enabled() or requires_grad in the model; otherwise try another version of torch

- id: wrong-derivative
  message: a gradient differs from finite differences
  cause: the backward formula of that function in torch {torch} is wrong for these arguments, on every device
  fix: write the function with simpler ops, or try another version of torch, and report it

- id: input-shape
  message: >-
    (?x) mat1\ and\ mat2\ shapes\ cannot | Given\ normalized_shape | expected\ input\[.*\]\ to\ have\ \d+\ channels
    | must\ be\ equal\ to\ input_size | [Ee]xpected\ (input\ to\ be\ )?\dD | was\ expecting\ embedding\ dimension
    | size\ of\ tensor\ a\ \(\d+\)\ must\ match | is\ invalid\ for\ input\ of\ size
  facts: &model-raised {outcome: error, check: '(?!kernels|precision|soak|throughput).*'}
  cause: the tensors' shapes do not fit the model; the machine is not at fault
  fix: compare each `shape` under the model's `inputs` with what its forward expects

- id: input-indices
  message: "index out of range in self|argument #1 'indices' to have one of"
  facts: *model-raised
  cause: an embedding was given values that are not among its indices
  fix: "give that input whole numbers in its range, as `int: [0, VOCABULARY_SIZE]`"

- id: device-assert
  trouble: model
  message: device-side assert triggered
  cause: a kernel refused its input, most often an index that is out of range
  fix: run the case with --target cpu, where the error names the op

- id: input-arguments
  message: \ATypeError. \S*forward\(\) (missing \d+ required|got an unexpected keyword|takes )
  cause: the model's `inputs` are not the arguments of its forward
  fix: list one input for each argument, or give them by name in a mapping

# --- A wrong result whose blame has been found by running it again

- id: blame-transient
  message: 'blame transient: the same \w+ on (?P<device>[\w:]+)'
  cause: "{device} gave a wrong result once and the right one when asked again, which points to its hardware"
  fix: soak it with `runner run node --target {device}`, and look for the driver's messages in dmesg

- id: blame-device
  message: 'blame device: the \w+ is wrong (each time|again) on (?P<device>[\w:]+)'
  cause: "{device} computes it wrongly and another device of this machine does not, so that device is at fault"
  fix: "drain {device}: take it out of service, and have it tested or replaced"

- id: blame-library
  trouble: model
  message: 'blame kernel: [^\n]*; it belongs to (?P<library>\w+), not to torch, and differs from (?P<reference>.+)'
  cause: "a kernel of {library} does not compute what {reference} does; torch is not at fault"
  fix: mend that kernel, or report it to the authors of {library}; if the kernel is right, mend its reference

- id: blame-variable
  message: 'blame setting: the call is right without (?P<setting>.+)'
  cause: "{setting} makes this op wrong"
  fix: run without {setting}

- id: blame-switch
  message: 'blame setting: the call is right with (?P<setting>.+)'
  cause: the kernel that torch chooses with its present settings is wrong for this call
  fix: set {setting} at the start of the job, and report it upstream

- id: blame-compiler
  message: 'blame compiler: '
  cause: torch.compile makes this code compute something else than it does eagerly; the machine is not at fault
  fix: use the setting after `avoided by` if there is one, or leave this function uncompiled; report it with the reproducer

- id: blame-model
  message: 'blame model: '
  cause: the job's own values stop being finite there; the machine is not at fault
  fix: guard that line against zeros and large values, or lower the learning rate, or use a dtype of wider range

# --- Faults of torch and torch-xla themselves

# A sweep lists other faults first, and those may well be the machine's.
- id: known-fault
  message: '\Aknown fault [\w-]+:'
  facts: {check: kernels}
  cause: this is a recorded fault of torch or torch-xla itself, not of this machine
  fix: avoid the op as the message says, or try a newer release; docs/kernels.md lists these faults

- id: nll-loss-layout
  message: grad_input must be contiguous
  facts: {outcome: error}
  cause: torch's backward of nll_loss refuses an image that is not contiguous
  fix: call contiguous() on the input of the loss

- id: xla-dilated-pool
  message: Source shape does not match the shape of window-reduced operand
  facts: {outcome: error}
  cause: torch-xla has no backward for a dilated max pool
  fix: pool with dilation=1

- id: xla-frozen-batch-norm
  message: size of mean should be compatible with feature count
  facts: {outcome: error}
  cause: torch-xla has no backward for a batch norm in eval mode
  fix: run that layer in train mode, or replace it with a scale and a shift

- id: known-fault-of-an-op
  message: '\nblame kernel.*\nknown fault [\w-]+: (?P<what>[^;\n]+); (?P<remedy>.+)'
  facts: {outcome: failed}
  cause: "a known fault of torch {torch}: {what}"
  fix: "{remedy}"

# --- Wrong answers

- id: xla-stale-operand
  message: the first product is wrong[^\n]*\nfp32 \S+ \S+ \S+ relative error 1\.\de\+00
  facts: {name: XLA CPU}
  cause: the CPU runtime of torch-xla 2.9 is known to reuse the right operand of an earlier product of the same shape
  fix: set XLA_FLAGS=--xla_cpu_use_xnnpack=false; the fault is in that runtime, not in this machine

- id: tf32-override
  message: &inexact (?m)error \d\.\de|^float32 \w+ (runs in|is wrong)
  facts: &in-float32 {outcome: failed, dtype: fp32, check: '(?!autocast).*'}
  suspects: {NVIDIA_TF32_OVERRIDE: '(?!0).+', TORCH_ALLOW_TF32_CUBLAS_OVERRIDE: "1"}
  cause: "float32 products run in TF32: {variable}={value} is set"
  fix: unset {variable}

- id: float32-lowered
  message: *inexact
  facts: *in-float32
  suspects:
    {XLA_USE_BF16: "1", XLA_DOWNCAST_BF16: "1", ONEDNN_DEFAULT_FPMATH_MODE: &lax '(?i)(?!strict).+', DNNL_DEFAULT_FPMATH_MODE: *lax}
  cause: "float32 is computed with fewer bits: {variable}={value} is set"
  fix: unset {variable}

- id: fp16-convolution
  message: NaN|\bnan\b
  facts: {name: '.*GTX 16\d\d.*', dtype: fp16, outcome: failed}
  cause: the fp16 convolutions of GTX 16 cards are known to give NaN with some releases of cuDNN
  fix: compute in fp32 on this card, or try a torch with a newer cuDNN

- id: fp16-norms
  message: (rms|batch)_norm\(.*\n.*wrongly NaN
  facts: {kernel_family: norm, dtype: fp16, family: cpu, torch: '2\.[4-8]\..*'}
  cause: older releases of torch overflow fp16 inside rms_norm and batch_norm; this is {torch}, and the fault is not the machine's
  fix: update torch to 2.9 or newer, or keep norms in float32

- id: cudnn-attention
  message: (?i)cudnn.*gradient.*\bnan\b
  facts: {kernel_family: attention, dtype: bf16|fp16, family: cuda}
  cause: cuDNN's attention kernel gives a NaN gradient, a known fault with masks in half precision; the other kernels are separate code
  fix: update torch, or turn that kernel off with torch.backends.cuda.enable_cudnn_sdp(False)

- id: mps-strided-write
  message: \), (?!contiguous)[\w-]+, \S+ values
  facts: {kernel_family: inplace|optimizer, family: mps, outcome: failed}
  cause: MPS loses in-place writes to tensors that are not contiguous, so an optimizer can leave such weights unmoved
  fix: update macOS to 15 or newer, and torch; until then make parameters contiguous

- id: mps-wide-convolution
  message: conv\w*\(.*\b(6[5-9]|[7-9]\d|\d{3})\d{3}\b
  facts: {check: kernels, family: mps, outcome: failed}
  cause: MPS convolutions are known to be wrong beyond 65,536 output channels
  fix: update macOS and torch, or split the convolution

- id: mps-long-product
  message: (mm|matmul|linear)\w*\(.*\b(3[2-9]|[4-9]\d|\d{3})\d{3}\b
  facts: {check: kernels, family: mps, outcome: failed}
  cause: MPS matrix products are known to be wrong on M1 and M2 chips where the inner size passes 32,768
  fix: update macOS and torch, or split the inner dimension

- id: mps-non-blocking
  message: non.blocking|without blocking
  facts: {check: kernels|transfer, family: mps, outcome: failed}
  cause: MPS is known to read a non-blocking copy's source after it has been freed
  fix: update torch, or copy with non_blocking=False

- id: stale-replay
  message: replay \d+ (differs from eager and )?is stale
  cause: the graph holds on to something from its capture, such as a copy of an input, a Python number or a generator's state
  fix: have the model read everything that changes from its input tensors and parameters, on every call

- id: peer-copies
  message: copies between devices failed
  facts: {check: transfer}
  cause: each device works with the host, but direct copies between devices go astray, as when an IOMMU or PCIe ACS redirects them
  fix: boot with iommu=pt and turn ACS off in the firmware; until then NCCL_P2P_DISABLE=1 avoids such copies in collectives

- id: host-copies
  message: (came back|arrived) changed
  facts: {check: transfer|throughput|soak}
  cause: data is damaged on its way between the host and {name}
  fix: look for PCIe errors in dmesg and reseat the card; if only non-blocking copies fail, update torch

- id: collective-hangs
  message: (?i)timed? ?out|stopped answering
  facts: {check: collectives|parallel}
  cause: a collective never returned, because a rank is stuck or cannot reach another
  fix: run `transfer`, since broken copies between GPUs hang NCCL too; between hosts, check the firewall and NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME

- id: bad-memory
  message: the memory pattern|uncorrected ECC error
  cause: the memory of {name} does not keep what is written to it
  fix: &drain take the device out of service; undo any overclocking, check its cooling, and report it if it fails again

- id: unrepeatable
  message: differ from the first result|the result does not repeat|the comparison on the device is wrong
  cause: the same work gives different bits on {name}, which points to failing, overheated or overclocked hardware
  fix: *drain

- id: throttled
  message: &slow (?m)^(tflops|bandwidth|ratio|min_clock)\w*. expected
  log: the clocks were slowed by (?P<reason>[^\n;.]+)
  facts: {check: soak|throughput}
  cause: "{name} is throttled, by {reason}"
  fix: check its cooling, its power cables and its power limit

- id: slow-device
  message: *slow
  facts: {check: soak|throughput}
  cause: "{name} is slower than the suite expects; it may be shared with another process, capped in power or too hot"
  fix: see what else runs on it, and compare it with a peer of the same model

- id: kernels-do-nothing
  message: a 4x4 matrix product on \S+ is wrong|random numbers drawn on \S+ are all the same
  facts: {family: rocm}
  cause: kernels on {name} return without doing their work, as ROCm's do where the PCIe path lacks atomics
  fix: move the card to a slot wired to the CPU; in a virtual machine, enable PCIe atomics for it

- id: wrong-first-kernel
  message: \Aa 4x4 matrix product on (?P<device>\S+) is wrong
  cause: "{device} gets a tiny product of whole numbers wrong, which no rounding explains: the device, its driver or torch's build for it is broken"
  fix: take it out of service; if another device of the same machine passes, replace this one, else reinstall the driver and torch

- id: broken-device
  message: (?m)^(?P<device>\S+(?P<index>:\d+)) does not work. (?!.*busy or unavailable)
  facts: {check: detect|target}
  cause: torch lists {device}, but it cannot run a kernel, so it does not count
  fix: run `runner detect --target accelerator{index}` for its own error, and look for the driver's messages in dmesg

- id: device-held
  trouble: busy
  message: busy or unavailable
  cause: the device takes one process at a time, as a GPU in exclusive-process mode does, and another holds it
  fix: let that process finish (nvidia-smi lists it), or name another device with --target

- id: blame-function
  message: 'blame kernel: the fault is in the code of `(?P<library>\w+)`'
  cause: a function of {library} differs from its reference, so the machine is most likely not at fault
  fix: mend the kernel, or the reference if that is the wrong one

- id: blame-kernel
  message: (?s)wrong on its own inputs:\n(?P<op>aten\.\w+).*\nblame kernel.{,200}? on (?P<device>[\w:]+)
  facts: {outcome: failed}
  cause: "{op} is wrong each time for these inputs, so the fault is most likely in its kernel; if there is only {device} to try, it may also be that device's"
  fix: try other versions of torch and of the device's libraries, or avoid the op, and report it upstream

- id: wrong-op
  message: wrong on its own inputs:\n(?P<op>aten\.\w+)
  facts: {outcome: failed}
  cause: "{op} gives a wrong result on {name}, and no earlier op is to blame"
  fix: run this case on another machine with the same torch. If it fails there too, the fault is torch's, so update it or avoid the op; if not, it is this device's or its driver's
