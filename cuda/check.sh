#!/usr/bin/env bash
# Builds, tests, sanitizes and times the CUDA kernels. Needs a GPU, nvcc, CMake, torch, pytest and
# hypothesis, but no Horovod and no network. Give step names to run only those.
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH=$PWD
python -c 'import torch; print(torch.cuda.get_device_name(), "with torch", torch.__version__)'

build() {
  HOROVOD_BUILD_CUDA_CC_LIST=$(python -c 'import torch; print(*torch.cuda.get_device_capability(), sep="")') \
    python setup.py --quiet build_ext --inplace
}

tests() {
  python -m pytest -q tests/kernels tests/gpu -k "cuda or gpu"
}

sanitize() {
  for tool in memcheck racecheck initcheck; do
    # Without the caching allocator, each tensor has bounds of its own.
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $tool --error-exitcode 1 \
      --kernel-name kns=dgc python -m pytest -q tests/kernels -k "cuda and not hard_inputs"
  done
}

benchmark() {
  python benchmarks/gpu.py
}

steps=("$@")
[ $# -gt 0 ] || steps=(build tests sanitize benchmark)
for step in "${steps[@]}"; do
  case $step in
    build | tests | sanitize | benchmark) echo "== $step" && $step ;;
    *) echo "unknown step: $step" >&2 && exit 2 ;;
  esac
done
