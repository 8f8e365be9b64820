"""What to do about a device that cannot be used, by the error that its probe gave."""

import re

from tilefarm.codegen import targets

_NVIDIA_DRIVER = "NVIDIA's driver, release 580 or later"
_CONTAINER = "In a container, start it with `--gpus all`."
_AMD_ACCESS = (
    "the amdgpu kernel driver is loaded, and that you may open /dev/kfd and /dev/dri/renderD*: "
    "join the groups render and video, or give a container `--device /dev/kfd --device /dev/dri`."
)
# The first pattern that matches applies. The names in capitals and camel case are the drivers' own.
_REMEDIES = {
    r"no cuda device: No module": "Install the bindings: pip install 'cuda-bindings>=13,<14'",
    r"no hip device: No module": "Install the bindings (x86-64): pip install 'hip-python>=10,<11'",
    r"CUDA_ERROR_NO_DEVICE": "It sees no card. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES. "
    + _CONTAINER,
    r"CUDA_ERROR_(SYSTEM_DRIVER_MISMATCH|COMPAT_NOT_SUPPORTED_ON_DEVICE)": "libcuda and the kernel "
    "module are of different releases. Reboot after a driver's update, and take any cuda-compat "
    "folder off LD_LIBRARY_PATH.",
    r"CUDA_ERROR_STUB_LIBRARY": "Take the CUDA toolkit's `stubs` folder off LD_LIBRARY_PATH.",
    r"CUDA_ERROR_SYSTEM_NOT_READY": "On a machine with NVSwitch, start nvidia-fabricmanager.",
    r"CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER": f"Update to {_NVIDIA_DRIVER}.",
    r"CUDA_ERROR_": "Run `nvidia-smi`: the driver is installed, but does not work.",
    r"no cuda device": f"For an NVIDIA card, install {_NVIDIA_DRIVER}. The CUDA toolkit is not "
    f"needed. {_CONTAINER}",
    r"hipErrorInsufficientDriver": "Update the amdgpu kernel driver to match ROCm.",
    r"hipError": f"Check `rocminfo` and HIP_VISIBLE_DEVICES, that {_AMD_ACCESS}",
    r"no hip device": "For an AMD card, install ROCm's HIP runtime (the package hip-runtime-amd), "
    "and put the folder of libamdhip64.so on LD_LIBRARY_PATH.",
    r"not supported$": f"The targets are {', '.join(targets.NAMES)}.",
}


def remedy(problem: str) -> str:
    """`problem` is one of a farm's `problems`."""
    return next((text for pattern, text in _REMEDIES.items() if re.search(pattern, problem)), "")
