"""Runs in a container: writes files into a directory until a file named `stop` appears there.

It prints a line for sha256sum once a file has been synced and closed, and fails at any error.
"""

import hashlib
import itertools
import os
import sys
import time
from pathlib import Path
from random import Random

SIZES = (1, 4095, 70_001, 1 << 20, (3 << 20) + 5)

directory = Path(sys.argv[1])
directory.mkdir()
random = Random(str(directory))
for number in itertools.count():
    if (directory / "stop").exists():
        break
    data = random.randbytes(SIZES[number % len(SIZES)])
    with (directory / str(number)).open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    print(f"{hashlib.sha256(data).hexdigest()}  {file.name}", flush=True)
    time.sleep(0.2)
