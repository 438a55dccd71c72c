"""What nvidia-smi says of a node's GPUs, and whether a run can work on them."""

import os
import re
import runpy
import shutil
import subprocess
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from rayrl.errors import UserError

DEFAULT_CUDA = 13  # of the torch and vLLM wheels on PyPI
OLDEST_DRIVER = {12: 525, 13: 580}  # by CUDA's major version
OLDEST_CAPABILITY = {13: 7.5}
BFLOAT16_CAPABILITY = 8.0


@dataclass(frozen=True)
class Gpu:
    node: str  # what messages call it
    driver: str
    capability: float | None  # drivers before 510 do not say
    cuda: int  # the major version that the node's torch is built for
    has_compatibility_package: bool = False  # which lets an older driver run that version
    compiler_problem: str = ""  # why its node cannot build a Python extension

    @property
    def has_bfloat16(self) -> bool:
        return self.capability is None or self.capability >= BFLOAT16_CAPABILITY


def local_gpus(node: str = "This machine") -> list[Gpu]:
    """Returns the GPUs that this process may use, without starting CUDA, which would take memory on each."""
    rows = _query("driver_version,compute_cap") or _query("driver_version")
    cuda = _torch_cuda()
    compiler_problem = _compiler_problem() if rows else ""
    gpus = []
    for row in rows:
        if found := re.match(r"(\d+[\d.]*)(?:, *(\d+\.\d+))?", row):
            covered = _is_too_old(found[1], cuda) and _cuda_of_driver() >= cuda
            gpus.append(Gpu(node, found[1], float(found[2]) if found[2] else None, cuda, covered, compiler_problem))
    return gpus


def local_gpu_bytes() -> int | None:
    mebibytes = next(iter(_query("memory.total")), "")
    return int(mebibytes) << 20 if mebibytes.isdigit() else None


def check_gpus(gpus: Sequence[Gpu], dtypes: dict[str, str]) -> None:
    """Raises UserError if a GPU or its driver is too old for torch, or for one of `dtypes`, given by option name;
    or if its node cannot compile."""
    for gpu in gpus:
        build = f"the installed torch and vLLM are built for CUDA {gpu.cuda}"
        older = f"builds for CUDA {gpu.cuda - 1} (docs/launching.md has the steps)"
        if _is_too_old(gpu.driver, gpu.cuda) and not gpu.has_compatibility_package:
            raise UserError(
                f"{gpu.node} has NVIDIA driver {gpu.driver}, and {build}, which needs driver "
                f"{OLDEST_DRIVER[gpu.cuda]} or newer. Update the driver, or install {older}."
            )
        if gpu.capability and gpu.capability < OLDEST_CAPABILITY.get(gpu.cuda, 0):
            raise UserError(
                f"{gpu.node} has a GPU of compute capability {gpu.capability}, and {build}, which needs "
                f"{OLDEST_CAPABILITY[gpu.cuda]} or more. Use a newer GPU, or install {older}."
            )
        if not gpu.has_bfloat16 and (keys := [key for key, dtype in dtypes.items() if dtype == "bfloat16"]):
            raise UserError(
                f"{gpu.node} has a GPU of compute capability {gpu.capability}, and bfloat16 needs "
                f"{BFLOAT16_CAPABILITY} or more. Give {' '.join(f'--{key} float32' for key in keys)}."
            )
        if gpu.compiler_problem:
            raise UserError(
                f"{gpu.node} cannot build Triton's launcher, which torch and vLLM need on a GPU: "
                f"{gpu.compiler_problem}. Install a C compiler and Python's headers (on Debian, gcc and "
                f"python{sysconfig.get_python_version()}-dev), or name a compiler in CC."
            )


def _compiler_problem() -> str:
    """Has the compiler that Triton would choose read Python.h, and returns what went wrong, if anything."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not (compiler and shutil.which(compiler)):
        return f"CC is {compiler}, which is no program" if compiler else "it has neither gcc nor clang"
    command = [compiler, "-E", "-I", sysconfig.get_path("include", "posix_prefix"), "-x", "c", "-"]
    done = subprocess.run(command, input="#include <Python.h>\n", capture_output=True, text=True)
    if not done.returncode:
        return ""
    errors = [line for line in done.stderr.splitlines() if "error" in line]
    return f"{compiler} cannot read Python.h" + (f" ({errors[0]})" if errors else "")


def _is_too_old(driver: str, cuda: int) -> bool:
    return int(driver.partition(".")[0]) < OLDEST_DRIVER.get(cuda, 0)


def _torch_cuda() -> int:
    """Returns the major CUDA version of torch's build, without importing torch, which takes seconds."""
    spec = find_spec("torch")
    assert spec and spec.origin
    version = runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"]
    return int(version.partition(".")[0]) if version else DEFAULT_CUDA


def _cuda_of_driver() -> int:
    """Returns the newest major CUDA version that the driver runs, with its compatibility package if that is in use."""
    found = re.search(r"CUDA Version: *(\d+)", _nvidia_smi())
    return int(found[1]) if found else 0


def _query(fields: str) -> list[str]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible == "":
        return []
    only = [f"--id={visible}"] if visible else []
    return _nvidia_smi(f"--query-gpu={fields}", "--format=csv,noheader,nounits", *only).splitlines()


def _nvidia_smi(*arguments: str) -> str:
    if not shutil.which("nvidia-smi"):
        return ""
    done = subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True)
    return "" if done.returncode else done.stdout
