"""Stand-ins for CUDA's libraries, with which TensorFlow makes GPU devices where there is no card.

Devices, allocation and placement are then TensorFlow's own. No kernel runs, so results are
garbage, and a step may hang or abort.
"""

import importlib.util
import re
import subprocess
from pathlib import Path

# Each library, the pattern of its functions' names, and the source of those that must do anything.
_LIBRARIES = {
    "libcuda.so.1": (r"cu[A-Z]", "driver.c"),
    "libcudart.so.12": (r"_*cuda[A-Z]", "runtime.c"),
    "libcublas.so.12": (r"cublas(?!Lt)", None),
    "libcublasLt.so.12": (r"cublasLt", None),
    "libcudnn.so.9": (r"cudnn[A-Z]", None),
    "libcufft.so.11": (r"cufft", None),
    "libcurand.so.10": (r"curand", None),
    "libcusolver.so.11": (r"cusolver", None),
    "libcusparse.so.12": (r"cusparse", None),
    "libnvidia-ml.so.1": (r"nvml[A-Z]", None),
    "libnvJitLink.so.12": (r"nvJitLink", None),
    "libnvrtc.so.12": (r"nvrtc", None),
}


def build(folder):
    """Compiles them into a folder for LD_LIBRARY_PATH. Any other function just succeeds."""
    home = Path(importlib.util.find_spec("tensorflow").origin).parent
    binaries = [home / f"libtensorflow_{part}.so.2" for part in ("framework", "cc")]
    # Each C string that is such a name. `strings` takes six times as long.
    search = ["env", "LC_ALL=C", "grep", "-ahxzE", r"_*(cu|nvml)\w+", *binaries]
    names = set(subprocess.check_output(search, text=True, timeout=300).split("\0"))
    for library, (pattern, source) in _LIBRARIES.items():
        idle = folder / "idle.c"
        chosen = sorted(name for name in names if re.match(pattern, name))
        idle.write_text(
            "".join(f"__attribute__((weak)) int {n}() {{ return 0; }}\n" for n in chosen)
        )
        sources = [idle, *([Path(__file__).with_name(source)] if source else [])]
        command = ["gcc", "-w", "-shared", "-fPIC", f"-Wl,-soname,{library}", *sources]
        subprocess.run([*command, "-o", folder / library], check=True, timeout=300)


def usage(log):
    """From the file PRETEND_LOG: by process, the GiB that it took of each GPU that it opened."""
    taken = {}
    for line in log.read_text().splitlines() if log.exists() else ():
        pid, gpu, size = map(int, line.split())
        own = taken.setdefault(pid, {})
        own[gpu] = own.get(gpu, 0) + size / 2**30
    return taken
