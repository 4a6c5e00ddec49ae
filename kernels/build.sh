#!/usr/bin/env bash
# Builds kernels.fatbin from the sources beside it; with --check, fails if the checked-in one differs.
# Needs micromamba, which fetches the CUDA compiler. It needs no GPU.
set -euo pipefail
export LC_ALL=C
cd "$(dirname "$0")"

cuda=${CUDA_PREFIX:-$PWD/../target/cuda-12.9}
if [ ! -x "$cuda/bin/nvcc" ]; then
  micromamba create --yes --quiet --prefix "$cuda" --channel conda-forge \
    cuda-nvcc-tools cuda-nvcc-dev_linux-64 cuda-nvvm-tools cuda-cudart-dev cuda-cccl cuda-version=12.9
fi

built=$(mktemp -d)
trap 'rm -r "$built"' EXIT
find . -name '*.cu' -o -name '*.cuh' -o -name '*.h' | sort | xargs sha256sum >"$built/sources.sha256"
find . -name '*.cu' | sort | sed 's/.*/#include "&"/' >"$built/kernels.cu"
# Machine code loads at once; the PTX serves chips newer than these.
# nvcc puts a hash of its input's path in symbols, so the input is one that every machine has.
"$cuda/bin/nvcc" --fatbin -std=c++17 -O3 --threads 2 -Werror all-warnings -Xfatbin -compress-all \
  -I . -I "$cuda/targets/x86_64-linux/include" \
  -gencode arch=compute_75,code=sm_75 -gencode arch=compute_80,code=sm_80 \
  -gencode 'arch=compute_90,code=[sm_90,compute_90]' \
  -o "$built/kernels.fatbin" -include "$built/kernels.cu" -x cu /dev/null

for file in kernels.fatbin sources.sha256; do
  if [ "${1:-}" != --check ]; then
    cp "$built/$file" "$file"
  elif ! cmp --silent "$built/$file" "$file"; then
    echo "kernels/$file does not match the sources: run kernels/build.sh" >&2
    exit 1
  fi
done
