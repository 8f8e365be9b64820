"""A folder that holds the LLVM IR of every image, under the image's hash. Processes share it."""

import functools
import hashlib
import json
import os
import tempfile
from pathlib import Path

WATCHED = ("tilefarm.codegen.kernel", "tilefarm.codegen.iree.tools")
DUMP = "--iree-hal-dump-executable-intermediates-to="


def _path(image):
    usual = Path(tempfile.gettempdir(), f"fake-gpu-images-{os.getuid()}")
    return Path(os.environ.get("FAKE_GPU_IMAGES") or usual, hashlib.sha256(image).hexdigest())


def put(image, **record):
    path = _path(image)
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(json.dumps(record))
    draft.replace(path)


def get(image):
    return json.loads(_path(image).read_text()) if _path(image).exists() else {}


def _put_kernel(kernel):
    if kernel.geometry.subgroup_size or kernel.cubin:
        record = {"llvm": kernel.llvm, "generator": kernel.generator, "resources": kernel.resources}
        for image in filter(None, (kernel.binary, kernel.cubin)):
            record["asm"] = kernel.asm if image is kernel.cubin else ""
            if get(image) != record:
                put(image, **record)


def _watch_kernels(kind, patch):
    """A kernel is shelved when it is made, and when it arrives from another process."""
    make = kind.__init__

    def made(self, *args, **keywords):
        make(self, *args, **keywords)
        _put_kernel(self)

    def arrived(self, state):
        self.__dict__.update(state)
        _put_kernel(self)

    patch(kind, "__init__", made)
    patch(kind, "__setstate__", arrived)


def _watch_compiler(tools, patch):
    """IREE's own kernels in a vmfb are shelved from the compiler's dumps."""
    run = tools.iree_compile

    @functools.wraps(run)
    def dumping(source, flags, *args, **keywords):
        if any(flag.startswith((DUMP, "--compile-to")) for flag in flags):
            return run(source, flags, *args, **keywords)
        with tempfile.TemporaryDirectory() as folder:
            dumps = [DUMP + folder, f"--iree-hal-dump-executable-binaries-to={folder}"]
            output = run(source, [*flags, *dumps], *args, **keywords)
            for image in [*Path(folder).glob("*.ptx"), *Path(folder).glob("*.hsaco")]:
                if (llvm := image.with_suffix(".optimized.ll")).exists():
                    put(image.read_bytes(), llvm=llvm.read_text(), generator="iree", resources={})
        return output

    patch(tools, "iree_compile", dumping)


def watch(module, patch):
    """`module` is one of `WATCHED`, and `patch` is like `setattr`."""
    if hasattr(module, "iree_compile"):
        _watch_compiler(module, patch)
    else:
        _watch_kernels(module.Kernel, patch)
