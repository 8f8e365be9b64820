"""Steered kernels as a tuning spec, which IREE applies by op and operand types, not by name."""

import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from tilefarm.codegen.domain import Config
from tilefarm.codegen.iree import tools
from tilefarm.codegen.iree.steering import Steering, family_of
from tilefarm.codegen.kernel import CompileError
from tilefarm.codegen.program import Program, Site

_MATCHER = """\
  transform.named_sequence @match_{i}(%op: !transform.any_op {{transform.readonly}})
      -> (!transform.any_op, !transform.any_param) {{
    transform.match.operation_name %op ["{op}"] : !transform.any_op
{operands}
    %info = transform.param.constant {info} -> !transform.any_param
    transform.yield %op, %info : !transform.any_op, !transform.any_param
  }}
"""
_OPERAND = """\
    %v{i} = transform.get_operand %op[{i}] : (!transform.any_op) -> !transform.any_value
    transform.iree.match.cast_compatible_type %v{i} = {type} : !transform.any_value"""
_SPEC = """\
module attributes {{transform.with_named_sequence,
                   iree_codegen.tuning_spec_with_default_entrypoint}} {{
{matchers}\
  transform.named_sequence @attach(%op: !transform.any_op {{transform.readonly}},
                                   %info: !transform.any_param {{transform.readonly}}) {{
    transform.annotate %op "compilation_info" = %info : !transform.any_op, !transform.any_param
    transform.yield
  }}
  transform.named_sequence @__kernel_config(%root: !transform.any_op {{transform.consumed}})
      -> !transform.any_op attributes {{iree_codegen.tuning_spec_entrypoint}} {{
    %done = transform.foreach_match in %root {pairs} : (!transform.any_op) -> !transform.any_op
    transform.yield %done : !transform.any_op
  }}
}}
"""


def _text(entries: Iterable[tuple[Steering, Config]]) -> str:
    """A tuning spec with a matcher for each entry. The first that matches an op wins."""
    matchers = [
        _MATCHER.format(
            i=i,
            op=family.choice.op,
            operands="\n".join(
                _OPERAND.format(i=n, type=kind)
                for n, kind in enumerate(family.choice.operands)
                if kind.startswith("tensor<")
            ),
            info=family.compilation_info(config),
        )
        for i, (family, config) in enumerate(entries)
    ]
    pairs = ", ".join(f"@match_{i} -> @attach" for i in range(len(matchers)))
    return _SPEC.format(matchers="".join(matchers), pairs=pairs)


def _applies(text: str, site: Site, config: Config, flags: Iterable[str]) -> bool:
    """Whether IREE, given the spec `text`, really configures this dispatch as `config` says."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "spec").write_text(text)
        library = f"--iree-codegen-transform-dialect-library={folder}/spec@__kernel_config"
        phases = ["--compile-from=executable-sources", "--compile-to=executable-configurations"]
        try:
            output = tools.iree_compile(
                site.source.encode(), [*flags, library, *phases, "--mlir-print-local-scope"]
            )
        except CompileError:  # IREE refuses the spec. `write` names the dispatch as left out.
            return False
    return family_of(site, config).lowering_config(config) in output.data.decode()


def write(program: Program, configs: Mapping[str, Config]) -> tuple[str, list[str]]:
    """The spec for these dispatches' configs, and those that it is seen not to apply to.

    IREE reshapes some ops after it has applied a spec, and two dispatches may have the same op.
    """
    entries: list[tuple[Steering, Config]] = []
    left_out = []
    for site in (site for site in program.sites if site.name in configs):
        longer = [*entries, (family_of(site, configs[site.name]), configs[site.name])]
        if _applies(_text(longer), site, configs[site.name], program.flags):
            entries = longer
        else:
            left_out.append(site.name)
    return _text(entries) if entries else "", left_out
