"""With this folder on the path, a Python process finds fake GPUs behind the real bindings."""

import fake_driver

fake_driver.install()
