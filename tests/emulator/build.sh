#!/usr/bin/env bash
# Compiles the kernels for the host into DIRECTORY/libcuda.so, unless that is up to date.
set -euo pipefail
out=$(realpath -m "${1:?usage: build.sh DIRECTORY}")
cd "$(dirname "$0")"
mkdir -p "$out"
exec 9>"$out/lock"
flock 9

if [ -e "$out/libcuda.so" ] && [ -z "$(find . ../../kernels -newer "$out/libcuda.so" -print -quit)" ]; then
  exit 0
fi
find "$PWD/../../kernels" -name '*.cu' | sed 's/.*/#include "&"/' >"$out/kernels.cpp"
# The device faults on a misaligned access, so the emulator does too. The hardened longjmp refuses
# to change stacks.
"${CXX:-c++}" -std=c++17 -O2 -g1 -shared -fPIC -fvisibility=hidden -fno-strict-aliasing -U_FORTIFY_SOURCE \
  -fsanitize=alignment,bounds -fsanitize-undefined-trap-on-error \
  -Wall -Wno-unknown-pragmas -Wl,-soname,libcuda.so -I . -include intrinsics.h \
  "$out/kernels.cpp" fibers.cpp driver.cpp -o "$out/libcuda.so.new"
mv "$out/libcuda.so.new" "$out/libcuda.so"
