"""With this folder on the path, every worker process finds fake GPUs behind the real bindings."""

import sys

if "tilefarm.workers.child" in " ".join(sys.orig_argv):
    import fake_driver

    fake_driver.install()
