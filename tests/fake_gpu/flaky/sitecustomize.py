"""As the folder above, but with machines that have several cards, which can seize up.

CUDA_VISIBLE_DEVICES names the one NVIDIA card that a process sees, as its ordinal 0. While the
file `wedged` is in the temporary folder, the NVIDIA card finishes no work.
"""

import os
import sys

if "tilefarm.workers.child" in " ".join(sys.orig_argv):
    import ctypes
    import tempfile
    import time
    from pathlib import Path

    sys.path.append(str(Path(__file__).parent.parent))
    import fake_driver

    class Flaky(fake_driver.FakeGpu):
        def uuid(self, out, device):
            ctypes.memmove(out, int(os.environ.get("CUDA_VISIBLE_DEVICES", 0)).to_bytes(16), 16)

        def synchronize(self, stream):
            while self.subgroup_size == 32 and Path(tempfile.gettempdir(), "wedged").exists():
                time.sleep(0.2)
            super().synchronize(stream)

    fake_driver.FakeGpu = Flaky
    fake_driver.install()
