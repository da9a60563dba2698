#!/bin/bash
# test_gpu.sh PYTHON JOBS "PROGRAM..." [PYTEST_ARGUMENT...]
# Runs the C++ programs, the Python examples and then the Python tests, on the GPU. A failure does not stop the rest.
python=$1 jobs=$2 programs=$3
shift 3
failed=()
for program in $programs; do
  PAGEWARP_REQUIRE_GPU=1 "$program" || failed+=("$program")
done
for example in "$(dirname "$0")"/../examples/*.py; do
  # It needs a model, so its tests make one and run it.
  [[ $example == */generate.py ]] && continue
  "$python" "$example" || failed+=("$example")
done
# Neighbouring tests share kernels, and work stealing keeps them on one worker.
"$python" -m pytest -q -n "$jobs" --dist=worksteal --target=gpu "$@" || failed+=(pytest)
if ((${#failed[@]})); then
  echo "Failed on the GPU: ${failed[*]}" >&2
  exit 1
fi
