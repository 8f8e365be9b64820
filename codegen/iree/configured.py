"""Reads how IREE has configured a dispatch, and the buffers of one that we cannot express."""

from tilefarm.codegen import expr
from tilefarm.codegen.dispatch import Dispatch
from tilefarm.codegen.expr import const
from tilefarm.codegen.iree.importer import counts
from tilefarm.codegen.iree.scalars import Op, descendants, symbol
from tilefarm.codegen.iree.tensors import Tensors
from tilefarm.codegen.program import Choice

READ_ONLY = 1  # among a binding's descriptor flags


def choice(executable: Op) -> Choice | None:
    """How IREE has configured an executable. That is None unless it tiles it by one op."""
    function = next(descendants(executable, "func.func"))
    marked = (op for op in descendants(function) if "root_op" in op.attributes)
    roots = [op for op in marked if "lowering_config" in op.attributes]
    if len(roots) != 1 or "translation_info" not in function.attributes:
        return None
    config, info = roots[0].attributes["lowering_config"], function.attributes["translation_info"]
    operands = tuple(str(operand.type) for operand in roots[0].operands)
    return Choice(roots[0].name, operands, str(config), str(info), standalone(executable))


def standalone(executable: Op) -> str:
    """The text of an executable, as a file that IREE compiles alone or substitutes."""
    text: str = executable.get_asm(use_local_scope=True)
    return text.replace("hal.executable private", "hal.executable public", 1)


def opaque(function: Op, layout: str) -> Dispatch:
    """A dispatch with buffers and no body. Any encoding is by now a plain shape."""
    tensors, written = Tensors(), set()
    for subspan in descendants(function, "hal.interface.binding.subspan"):
        position, _ = tensors.buffer(subspan)
        attributes = subspan.attributes
        flags = attributes["descriptor_flags"].value if "descriptor_flags" in attributes else 0
        if not flags & READ_ONLY:
            written.add(position)
    loops, buffers = (expr.loop(0, const(1)),), tuple(tensors.buffers)
    return Dispatch(symbol(function), *counts(layout), buffers, loops, (), tuple(sorted(written)))
