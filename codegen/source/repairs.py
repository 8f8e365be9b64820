"""Rules that turn an excerpt of a compiler's LLVM IR into a module that compiles as it means.

Each rule takes the text and the target, and gives the new text and what it did, if anything. They
keep every line where it was, so that LLVM's messages name the user's own lines.
"""

import re
from collections.abc import Callable

from tilefarm.codegen.targets import Target

Repaired = tuple[str, list[str]]

# For each back end, the narrowest scope that it has and that includes the one named.
_SCOPES = {
    "cuda": {
        "singlethread": "block",
        "wavefront": "block",
        "workgroup": "block",
        "agent": "device",
    },
    "hip": {"block": "workgroup", "cluster": "agent", "device": "agent"},
}
_SYMBOL = r"@[-\w$.]+"
_UPDATE = re.compile(
    r"(?m)^(?P<result>[ \t]*(?:%\S+ = )?)atomicrmw (?:volatile )?(?P<op>\w+) "
    r"(?P<pointer>ptr(?: addrspace\((?P<space>\d)\))? .+), (?P<type>\w+) (?P<value>\S+) "
    r'(?:syncscope\("(?P<scope>[\w-]+)"\) )?(?P<order>monotonic|acquire|release|acq_rel|seq_cst).*'
)
_ATOMS = {"xchg": "exch.b", "add": "add.u", "sub": "add.u", "and": "and.b", "or": "or.b"}
_ATOMS |= {"xor": "xor.b", "max": "max.s", "min": "min.s", "umax": "max.u", "umin": "min.u"}
_ATOMS |= {"fadd": "add.f", "uinc_wrap": "inc.u", "udec_wrap": "dec.u"}
_REGISTERS = {"i32": ("r", 32), "i64": ("l", 64), "float": ("f", 32), "double": ("d", 64)}
_SPACES = {None: "", "1": ".global", "3": ".shared"}
_PTX_SCOPES = {None: "sys", "device": "gpu", "cluster": "cluster", "block": "cta"}


def code(text: str) -> str:
    """The text without its comments."""
    return re.sub(r'("[^"\n]*")|;.*', lambda found: found[1] or "", text)


def _debug_records(text: str, target: Target) -> Repaired:
    """Drop the debug records that only AMD's fork of LLVM can read."""
    pattern = r"(?m)^[ \t]*(?:#dbg_|(?:tail )?call void @llvm\.dbg\.).*\bDIOp[A-Z].*"
    text, count = re.subn(pattern, "", text)
    return text, [f"dropped {count} debug record(s) with DIOp expressions"] if count else []


def _attribute_groups(text: str, target: Target) -> Repaired:
    """Define the groups of attributes that the excerpt uses and has lost."""
    plain = re.sub(r'"[^"\n]*"', "", code(text))
    defined = re.findall(r"attributes (#\d+)", plain)
    missing = [group for group in dict.fromkeys(re.findall(r"#\d+", plain)) if group not in defined]
    text += "".join(f"\nattributes {group} = {{ nounwind }}" for group in missing)
    return text, [f"defined the missing attributes {', '.join(missing)}"] if missing else []


def _shared_memory(text: str, target: Target) -> Repaired:
    """Declare missing shared variables.

    A shared variable with no definition can only be the memory that the launch gives.
    """
    plain = code(text)
    used = dict.fromkeys(re.findall(rf"ptr addrspace\(3\) ({_SYMBOL})(?![-\w$.(])", plain))
    missing = [name for name in used if name not in re.findall(rf"({_SYMBOL}) *=", plain)]
    for name in missing:
        text += f"\n{name} = external addrspace(3) global [0 x i8], align 16"
    return text, [f"declared {name} as dynamic shared memory" for name in missing]


def _scopes(text: str, target: Target) -> Repaired:
    """Widen the scopes of atomics that the back end does not know, which would end its process."""
    done = []
    for old, new in _SCOPES.get(target.kind, {}).items():
        if f'syncscope("{old}")' in code(text):
            text = text.replace(f'syncscope("{old}")', f'syncscope("{new}")')
            done.append(f"widened the scope {old} to {new}")
    return text, done


_RULES: tuple[Callable[[str, Target], Repaired], ...] = (
    _debug_records,
    _attribute_groups,
    _shared_memory,
    _scopes,
)


def repair(text: str, target: Target) -> Repaired:
    """Apply every rule, and list what was done."""
    done = []
    for rule in _RULES:
        text, said = rule(text, target)
        done += said
    return text, done


def spell_atomics(text: str) -> Repaired:
    """NVPTX drops the ordering and the scope of `atomicrmw`. So write the PTX that has them."""

    def spell(found: re.Match[str]) -> str:
        op, order, scope = found["op"], found["order"], _PTX_SCOPES.get(found["scope"], "sys")
        if order == "monotonic" and scope in ("cta", "cluster", "gpu"):
            return found[0]  # A bare `atom` is relaxed, and its scope is the device.
        if op not in _ATOMS or found["type"] not in _REGISTERS or found["space"] not in _SPACES:
            within = f' syncscope("{found["scope"]}")' if found["scope"] else ""
            fence = f"fence{within} {'seq_cst' if order == 'seq_cst' else 'acq_rel'}"
            return found[0] if order == "monotonic" else f"{fence} {code(found[0])} {fence}"
        (register, bits), kind = _REGISTERS[found["type"]], found["type"]
        semantics = {"monotonic": "relaxed", "seq_cst": "acq_rel"}.get(order, order)
        atom = f"atom.{semantics}.{scope}{_SPACES[found['space']]}.{_ATOMS[op]}{bits} $0, [$1]"
        asm = f"{atom}, $2;"
        if op == "sub":
            asm = f"{{ .reg .s{bits} minus; neg.s{bits} minus, $2; {atom}, minus; }}"
        if order == "seq_cst":
            asm = f"fence.sc.{scope}; {asm}"
        constraints = f"={register},l,{register},~{{memory}}"
        operands = f"{found['pointer']}, {kind} {found['value']}"
        return f'{found["result"]}call {kind} asm sideeffect "{asm}", "{constraints}"({operands})'

    spelt = _UPDATE.sub(spell, text)
    return spelt, ["spelt out the ordering and scope of atomicrmw"] if spelt != text else []
