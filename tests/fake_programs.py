"""Stand-ins for the programs of machines that the tests do not run on."""

import os

NVIDIA_SMI = """
case "$*" in
  -L) echo "GPU 0: NVIDIA" ;;
  *driver_version,compute_cap*) [ -n "{capability}" ] && echo "{driver}, {capability}" ;;
  *driver_version*) echo "{driver}" ;;
  *memory.total*) echo 15360 ;;
  "") echo "| NVIDIA-SMI {driver}    Driver Version: {driver}    CUDA Version: {cuda}  |" ;;
esac
"""


def write_program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/usr/bin/env bash\n{script}")
    path.chmod(0o755)


def path_with_gpu(folder, driver="580.65.06", capability="9.0", cuda="13.0"):
    """A PATH whose nvidia-smi describes this card, and whose gcc works. An old one refuses to give the capability."""
    write_program(folder / "nvidia-smi", NVIDIA_SMI.format(driver=driver, capability=capability, cuda=cuda))
    write_program(folder / "gcc", "true")
    return f"{folder}:{os.environ['PATH']}"
