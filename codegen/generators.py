"""The generators behind one interface: which families a dispatch has, and building a config."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from tilefarm.codegen import attention, native, triton
from tilefarm.codegen.domain import Config, Setting
from tilefarm.codegen.iree import calls, steering
from tilefarm.codegen.kernel import Kernel
from tilefarm.codegen.program import Program, Site
from tilefarm.codegen.space import Family


def families(
    site: Site,
    program: Program,
    with_iree: bool,
    space: Mapping[str, Sequence[Setting]] | None = None,
) -> list[Family]:
    """`iree` takes seconds over each config. So where `native` serves too, it competes only for
    reductions, only `with_iree`, and not if the user's `space` is about the others alone. `triton`
    competes wherever it is installed, with the same regard for the user's `space`."""
    dispatch = site.dispatch
    if dispatch is None:
        return []
    fused, target = attention.of(dispatch), program.target
    found: list[Family] = []
    if dispatch.stores and not fused:
        found += native.templates(dispatch, target)
    steered = [f for f in steering.families(site) if f.lists]
    if triton.enabled():
        found += [f for f in triton.templates(dispatch, target) if _asked(f, f.parameters(), space)]
    if not found:
        return [*steered]
    if with_iree and (dispatch.reductions or fused):
        found += [f for f in steered if not space or set(space) & {"template", *f.own}]
    return found


def _asked(
    family: Family, own: Iterable[str], space: Mapping[str, Sequence[Setting]] | None
) -> bool:
    """Whether the user's `space` has nothing against a family: it is empty, or names the family, or
    names no template but one of the parameters `own`."""
    if space and "template" in space:
        return family.name in space["template"]
    return not space or not set(space).isdisjoint(own)


def name_of(config: Config) -> str:
    """The baseline, whose config is empty, is IREE's too."""
    template = str(config.get("template", steering.NAME))
    if template.startswith(triton.NAME):
        return triton.NAME
    return "iree" if template.startswith(steering.NAME) else "native"


def builder(site: Site, program: Program, config: Config) -> Callable[[], Kernel]:
    """A call that can be sent to a process that may die."""
    if name_of(config) == "iree":
        return partial(calls.build, site, program.target, program.flags, config)
    assert site.dispatch
    if name_of(config) == triton.NAME:
        return partial(triton.build, site.dispatch, program.target, config, triton.version())
    return partial(native.build, site.dispatch, program.target, config)
