#!/usr/bin/env bash
# All that needs a real card. Run it from the repository's root, with the extras and test tools installed.
#
#     benchmarks/gpu_check.sh [tests] [sanitize] [accuracy] [speed] [opencl_speed]
#
# With no argument every part runs. One that fails does not stop the others.
set -uo pipefail
python=${PYTHON:-python3}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

cnnctl() { "$python" -m cnnctl "$@"; }

tests() {
    # Tests skip a device that is missing, so first make sure that both are cards.
    "$python" -c '
from cnnctl.backends.devices import open_backend
print(open_backend("cuda").identity)
assert "no GPU" not in open_backend("opencl").description, "OpenCL offers no GPU"'
    local found=$?
    "$python" -m pytest -q -n 8 -k "cuda or opencl" && return $found
}

sanitize() {
    local tool status=0
    for tool in memcheck racecheck synccheck; do
        compute-sanitizer --tool $tool --error-exitcode 1 --report-api-errors no \
            "$python" -m pytest -q -k cuda tests/backends/test_{cases,gpu_kernels,gpu_training}.py || status=1
    done
    return $status
}

accuracy() {
    local device status=0
    for device in cpu cuda opencl; do
        cnnctl train jobs/fashion_mnist.yaml device=$device --out "$scratch/$device" | tail -n 4 || status=1
    done
    return $status
}

speed() { "$python" -m benchmarks.steps --device cuda --eager; }

opencl_speed() {
    "$python" -c '
from cnnctl.training.synthetic import random_data, synthetic_trainer
from cnnctl.training.timing import step_seconds
job = {"model": {"zoo": "resnet20"}, "train": {"batch_size": 128}, "precision": "float32"}
for device in ("cuda", "opencl"):
    trainer = synthetic_trainer(random_data((32, 32, 3), 10, 1024), device=device, **job)
    print(f"ResNet-20 in float32 on {device}: {1000 * step_seconds(trainer):.2f} ms")'
}

cnnctl devices
(($#)) || set -- tests sanitize accuracy speed opencl_speed
failed=()
for part; do
    echo "== $part"
    "$part" || failed+=("$part")
done
((${#failed[@]} == 0)) || { echo "Failed: ${failed[*]}"; exit 1; }
