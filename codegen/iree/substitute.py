"""The files and the flag with which one of our kernels replaces one of IREE's executables.

A GPU kernel is an external object, which IREE copies byte for byte: it would rebuild bitcode, and
drop register limits. IREE takes no external object on a CPU, so there a wrapper calls the kernel.
A kernel of IREE's own code generator is its configured source.
"""

import re
import textwrap
from dataclasses import dataclass

from tilefarm.codegen.iree.entry import ENTRY_PATTERN, Entry, quoted, reference
from tilefarm.codegen.kernel import Kernel
from tilefarm.codegen.program import Site
from tilefarm.codegen.targets import Target

_EXECUTABLE = """\
hal.executable public {executable} {{
  hal.executable.variant public {variant} target({target})
      objects([#hal.executable.object<{{path = {path}{data}}}>]) {{
    hal.executable.export public {name} ordinal(0) layout({layout})
        count({parameters}) -> (index, index, index) {{
{count}
    }}{rest}
  }}
}}
"""
_WRAPPER = """
    builtin.module {{
      func.func private @{symbol}({types}) attributes {{hal.import.static, llvm.bareptr = true}}
      func.func {name}() attributes {{translation_info =
          #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>}} {{
        %zero = arith.constant 0 : index
{arguments}
        %group = hal.interface.workgroup.id[0] : index
        func.call @{symbol}({values}) : ({types}) -> ()
        return
      }}
{entry}
    }}"""


@dataclass(frozen=True)
class Substitution:
    """What iree-compile needs to put one kernel in the place of its own."""

    entry: Entry
    files: dict[str, bytes]
    object: str  # the file that holds a GPU kernel
    flag: str  # Its file is found through --iree-hal-executable-object-search-path.


def substitution(site: Site, kernel: Kernel, target: Target) -> Substitution:
    """The replacement for a site's executable, in the form that this kind of kernel needs."""
    shell, entry = site.shell, Entry(site.name, site.shell.workloads, kernel.geometry)
    # The kernel's hash is in the names, so that a file of another export is never taken for it.
    stem = re.sub(r"\W", "_", shell.executable, flags=re.A)[:100] + "_" + kernel.digest[:8]
    if kernel.configured:
        text = re.sub(ENTRY_PATTERN, lambda _: str(entry), kernel.configured, count=1)
        flag = f"--iree-hal-substitute-executable-configuration={shell.executable}={stem}.mlir"
        return Substitution(entry, {f"{stem}.mlir": text.encode()}, "", flag)
    path = stem + {"cpu": ".o", "cuda": ".ptx", "hip": ".hsaco"}[target.kind]
    if target.is_gpu:
        size = ", ".join(f"{n} : index" for n in kernel.geometry.workgroup_size)
        rest = f" <workgroup_size = [{size}], subgroup_size = {kernel.geometry.subgroup_size}"
        shared = kernel.dynamic_shared_bytes
        rest += f", workgroup_local_memory = {shared}>" if shared else ">"
        count, phase = entry.count("hal.return"), "source"
        data, files = "", {path: kernel.binary}
    else:
        workload = ", ".join(f"%arg{i + 1}" for i in range(shell.workloads))
        count = f"%x, %y, %z = iree_tensor_ext.dispatch.workgroup_count_from_slice({workload})\n"
        count += "hal.return %x, %y, %z : index, index, index"
        rest, phase = _wrapper(site, kernel, entry), "configuration"
        # Inline, because IREE puts an object file's path into a shell command, unquoted.
        data = f', data = dense<"0x{kernel.binary.hex()}"> : vector<{len(kernel.binary)}xi8>'
        files = {}
    text = _EXECUTABLE.format(
        executable=reference(shell.executable),
        variant=reference(shell.variant),
        target=shell.target.removeprefix("#hal.executable.target"),
        path=quoted(path),
        data=data,
        name=reference(site.name),
        layout=shell.layout,
        parameters=entry.parameters,
        count=textwrap.indent(count, " " * 6),
        rest=rest,
    )
    flag = f"--iree-hal-substitute-executable-{phase}={shell.executable}={stem}.mlir"
    return Substitution(entry, {f"{stem}.mlir": text.encode(), **files}, path, flag)


def _wrapper(site: Site, kernel: Kernel, entry: Entry) -> str:
    """A module whose function passes the dispatch's arguments on to a CPU kernel."""
    assert site.dispatch
    layout = f"layout({site.shell.layout})"
    arguments = {
        f"%binding{i}": f"hal.interface.binding.subspan {layout} binding({i}) offset(%zero)"
        for i in range(site.dispatch.bindings)
    } | {
        f"%constant{i}": f"hal.interface.constant.load {layout} ordinal({i})"
        for i in range(site.dispatch.constants)
    }
    types = ["memref<i8>"] * site.dispatch.bindings + ["i32"] * site.dispatch.constants
    lines = (f"{n} = {op} : {t}" for (n, op), t in zip(arguments.items(), types, strict=True))
    return _WRAPPER.format(
        symbol=kernel.symbol,
        name=reference(site.name),
        types=", ".join([*types, "index"]),
        values=", ".join([*arguments, "%group"]),
        arguments=textwrap.indent("\n".join(lines), " " * 8),
        entry=textwrap.indent(str(entry), " " * 6),
    )
