"""Checking that a GPU can be used, and explaining the cause and the fix if it cannot.

A worker never falls back to the CPU, or to the reference kernels as a whole, unless it is asked to.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import warnings
from importlib.util import find_spec
from pathlib import Path

import torch

from denoised.worker.errors import LoadError, first_line

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_OR_CPU = "To run on the CPU, give --device cpu."
_OR_REFERENCE = "To run without Triton, several times more slowly, give --reference-kernels."


def has_usable_gpu() -> bool:
    """Return False if there is no NVIDIA GPU or it is hidden. Raise LoadError if it is unusable."""
    with warnings.catch_warnings(record=True, action="always") as complaints:
        if torch.cuda.is_available():
            return True
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return False
    driver = _driver_version()
    if driver is None and not _on_pci_bus():
        return False
    if torch.version.cuda is None:
        cause = f"torch {torch.__version__} is built without CUDA. Install a CUDA build of torch."
    elif driver is None:
        cause = (
            "nvidia-smi does not reach it. Install NVIDIA's driver, or restart the machine if it "
            "was just updated. A container must be given the GPU, as by docker run --gpus all."
        )
    else:
        said = f" ({first_line(Exception(complaints[0].message))})" if complaints else ""
        cause = (
            f"torch is built for CUDA {torch.version.cuda}, which does not start on driver "
            f"{driver}{said}. Update the driver, or install a torch that is built for the CUDA "
            "version which nvidia-smi shows. Check CUDA_VISIBLE_DEVICES too, if it is set."
        )
    raise LoadError(f"This machine has an NVIDIA GPU that torch cannot use: {cause} {_OR_CPU}")


def check_torch_runs(device: torch.device) -> None:
    """Raise LoadError unless torch can run on the device. A build covers only some GPUs."""
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        raise LoadError(
            f"torch {torch.__version__} cannot run on {device}: {first_line(error)}. Free the GPU "
            f"if it is in use, or install a torch that is built for it. {_OR_CPU}"
        ) from error


def check_triton_runs(device: torch.device) -> None:
    """Compile and launch one Triton kernel, and raise LoadError if that fails."""
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        cause = f"they need compute capability 8.0, and {device} has {major}.{minor}."
    elif not find_spec("triton"):
        cause = "Triton is not installed. PyTorch's CUDA builds for Linux bring it."
    else:
        try:
            from denoised.worker.kernels.cuda import rowwise

            rowwise.norm(torch.ones(1, 64, device=device), None, 0.1)
            return
        except Exception as error:  # a compiler, a linker or a cache folder: each fails its own way
            cause = f"Triton cannot compile. {_missing_tool() or f'It said: {error!r:.300}.'}"
    raise LoadError(f"The GPU's tuned kernels cannot run: {cause} {_OR_REFERENCE}")


def require_working_device(checked: str) -> None:
    """After a fault such as an illegal access, CUDA fails every call until the process ends."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        message = f"Checking {checked} left the GPU unusable: {first_line(error)}"
        raise LoadError(message) from error


def row_fp8_fault(capability: tuple[int, int], torch_version: str) -> str | None:
    """Return why FP8 with a scale for each row is unsafe on this GPU, or None if it is safe."""
    release = tuple(int(part) for part in torch_version.split(".")[:2])
    if capability != (8, 9) or release >= (2, 12):
        return None
    # pytorch/pytorch#177651. A graph would miss the matmul, or the GPU would hang.
    return (
        f"On Ada GPUs, the FP8 matmul of torch {torch_version} ignores the CUDA stream, which "
        "gives wrong results. Install torch 2.12 or later."
    )


def _missing_tool() -> str | None:
    """Name the build tool that Triton needs and this machine lacks, if any."""
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "It needs a C compiler: install gcc, or name one in CC."
    if not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").is_file():
        package = f"python{sys.version_info.major}.{sys.version_info.minor}-dev"
        return f"It needs Python's headers: on Debian or Ubuntu, install {package}."
    return None


def _driver_version() -> str | None:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return next(iter(listing.stdout.split()), None)


def _on_pci_bus() -> bool:
    """Whether an NVIDIA GPU is on the PCI bus. This finds one that has no working driver."""
    return any(
        vendor.read_text().strip() == _NVIDIA
        and vendor.with_name("class").read_text().startswith(_DISPLAY_CLASS)
        for vendor in _PCI_DEVICES.glob("*/vendor")
    )
