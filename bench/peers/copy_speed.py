"""Print a device's bandwidth: the bytes read and written in a second by a copy that is far larger than any cache.

usage: copy_speed.py DEVICE
"""

import json
import sys
import time

import torch

source = torch.ones(2**26 if sys.argv[1] == "cpu" else 2**30, device=sys.argv[1])
target = torch.empty_like(source)
seconds = []
for _ in range(10):
    start = time.perf_counter()
    target.copy_(source)[0].item()
    seconds.append(time.perf_counter() - start)
print(json.dumps({"bytes_s": 2 * source.nbytes / min(seconds)}))
