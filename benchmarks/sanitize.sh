#!/usr/bin/env bash
# Runs each kernel's tests on the GPU under one of NVIDIA compute-sanitizer's tools.
# Usage: benchmarks/sanitize.sh memcheck|racecheck|synccheck [PYTEST_FLAG...]    Run from the repository root.
set -euo pipefail
tool=${1:?usage: benchmarks/sanitize.sh memcheck|racecheck|synccheck [PYTEST_FLAG...]}

# Every tensor gets an allocation of its own, so that a stray access cannot land in its neighbour. Graphs cannot be
# captured that way, which rules out the whole pass. The kernels left out are torch's and cuDNN's, in the reference ops.
PYTORCH_NO_CUDA_MEMORY_CACHING=1 exec compute-sanitizer --tool "$tool" --error-exitcode 1 \
  --target-processes all --kernel-name-exclude kns=_Z --kernel-name-exclude kns=cudnn \
  python -m pytest -q tests/engine/test_kernels.py tests/engine/test_architecture_kernels.py \
  tests/engine/test_expert_kernels.py \
  -k "not whole_pass and not compiles" "${@:2}"
