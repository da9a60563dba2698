"""What holds for the CPU back end alone."""

import os
import subprocess
import sys

PROGRAM = """
import re
import numpy as np
import pagewarp

def peak_kib():
    with open("/proc/self/status") as status:
        return int(re.search(r"VmHWM:\\s*(\\d+)", status.read())[1])

q, k, v = np.random.default_rng(0).standard_normal((3, 8192, 1, 32)).astype(np.float16)
pagewarp.attention(q[:300], k[:300], v[:300])
before = peak_kib()
pagewarp.attention(q, k, v)
print(peak_kib() - before)
"""


def test_memory_does_not_grow_as_queries_times_keys():
    variables = os.environ | {"PAGEWARP_CPU_THREADS": "3"}
    growth_kib = int(subprocess.check_output([sys.executable, "-c", PROGRAM], env=variables))
    assert growth_kib << 10 < 8192 * 8192 // 2  # Half a byte for each score.
