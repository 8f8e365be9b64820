"""Small MLIR programs for the tests. A dimension of `?` is dynamic."""

import textwrap


def in_turn(cases, *lists):
    """Each case with the next entry of each list. That meets every entry, at a share of the cost of
    every combination."""
    return [(case, *(each[i % len(each)] for each in lists)) for i, case in enumerate(cases)]


def tensor(shape, dtype):
    return f"tensor<{''.join(f'{n}x' for n in shape)}{dtype}>"


class Builder:
    """Writes a function in which each letter names a dimension: `x = b.arg("mk", "f32")`."""

    def __init__(self, **sizes):
        self.sizes, self.parameters, self.lines, self.types = sizes, [], [], {}
        self.dynamic = {}

    def _new(self, dims, dtype, text):
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        self.types[name] = (dims, dtype)
        return name

    def type(self, value):
        dims, dtype = self.types[value]
        return dtype if dims is None else tensor([self.sizes[d] for d in dims], dtype)

    def arg(self, dims, dtype):
        name = f"%arg{len(self.parameters)}"
        self.types[name] = (dims, dtype)
        self.parameters.append(name)
        for axis, dim in enumerate(dims or ""):
            if self.sizes[dim] == "?" and dim not in self.dynamic:
                position = self.constant(axis, "index")
                text = f"tensor.dim {name}, {position} : {self.type(name)}"
                self.dynamic[dim] = self._new(None, "index", text)
        return name

    def constant(self, value, dtype):
        return self._new(None, dtype, f"arith.constant {value} : {dtype}")

    def empty(self, dims, dtype, fill=None):
        kind = tensor([self.sizes[d] for d in dims], dtype)
        sizes = ", ".join(self.dynamic[d] for d in dims if self.sizes[d] == "?")
        empty = self._new(dims, dtype, f"tensor.empty({sizes}) : {kind}")
        if fill is None:
            return empty
        value = self.constant(fill, dtype)
        text = f"linalg.fill ins({value} : {dtype}) outs({empty} : {kind}) -> {kind}"
        return self._new(dims, dtype, text)

    def generic(self, inputs, out, body):
        """The body sees the inputs as %a, %b, ... and the output as %o, and defines %r."""
        operands = [*inputs, out]
        kept, dtype = self.types[out]
        loops = list(dict.fromkeys(kept + "".join(self.types[v][0] for v in inputs)))
        maps = [
            f"affine_map<({', '.join(loops)}) -> ({', '.join(self.types[v][0])})>" for v in operands
        ]
        kinds = ['"parallel"' if d in kept else '"reduction"' for d in loops]
        names = [*"abcdef"[: len(inputs)], "o"]
        block = ", ".join(f"%{n}: {self.types[v][1]}" for n, v in zip(names, operands, strict=True))
        ins = f"ins({', '.join(inputs)} : {', '.join(map(self.type, inputs))})" if inputs else ""
        return self._new(
            kept,
            dtype,
            f"linalg.generic {{indexing_maps = [{', '.join(maps)}], "
            f"iterator_types = [{', '.join(kinds)}]}} {ins} outs({out} : {self.type(out)}) {{\n"
            f"^bb0({block}):\n{textwrap.dedent(body)}\n"
            f"linalg.yield %r : {dtype}\n}} -> {self.type(out)}",
        )

    def contract(self, a, b, out):
        source, total = self.types[a][1], self.types[out][1]
        letter, widen = ("i", "extsi") if total[0] == "i" else ("f", "extf")
        body, x, y = "", "%a", "%b"
        if source != total:
            body = "".join(f"%w{v} = arith.{widen} %{v} : {source} to {total}\n" for v in "ab")
            x, y = "%wa", "%wb"
        body += (
            f"%p = arith.mul{letter} {x}, {y} : {total}\n%r = arith.add{letter} %o, %p : {total}"
        )
        return self.generic([a, b], out, body)

    def text(self, *results):
        parameters = ", ".join(f"{p}: {self.type(p)}" for p in self.parameters)
        kinds = ", ".join(map(self.type, results))
        lines = [*self.lines, f"return {', '.join(results)} : {kinds}"]
        return f"func.func @main({parameters}) -> ({kinds}) {{\n" + "\n".join(lines) + "\n}\n"


def matmul(m, n, k, dtype="f32", total="f32", a="mk", b="kn", batch=None):
    """With a bias, in the inputs' type if they are floats."""
    p = Builder(m=m, n=n, k=k, z=batch)
    lead = "z" if batch else ""
    x, w = p.arg(lead + a, dtype), p.arg(lead + b, dtype)
    dims = lead + "m" * ("m" in a) + "n" * ("n" in b)
    sums = p.contract(x, w, p.empty(dims, total, "0" if total[0] == "i" else "0.0"))
    if total[0] == "i":
        return p.text(sums)
    body = f"%r = arith.addf %a, %b : {dtype}"
    if dtype != total:
        body = f"%h = arith.truncf %a : {total} to {dtype}\n%r = arith.addf %h, %b : {dtype}"
    return p.text(p.generic([sums, p.arg(dims[-1], dtype)], p.empty(dims, dtype), body))


def accumulate(m, n, k):
    """c += a b, in place."""
    p = Builder(m=m, n=n, k=k)
    return p.text(p.contract(p.arg("mk", "f32"), p.arg("kn", "f32"), p.arg("mn", "f32")))


def chain(m, n, layers=4):
    """The layer of `linear` several times over. The layers share one dispatch and one buffer, so
    their offsets arrive as constants."""
    p = Builder(m=m, n=n, k=n)
    x, w, bias = p.arg("mk", "f16"), p.arg("kn", "f16"), p.arg("n", "f16")
    for _ in range(layers):
        sums = p.contract(x, w, p.empty("mn", "f32", "0.0"))
        body = "%h = arith.truncf %a : f32 to f16\n%r = arith.addf %h, %b : f16"
        x = p.generic([sums, bias], p.empty("mn", "f16"), body)
        p.types[x] = ("mk", "f16")
    return p.text(x)


def elementwise(shape, body, inputs=("f32",), dtype="f32", maps=None):
    dims = "ijkl"[: len(shape)]
    p = Builder(**dict(zip(dims, shape, strict=True)))
    args = [p.arg(m, t) for m, t in zip(maps or [dims] * len(inputs), inputs, strict=True)]
    return p.text(p.generic(args, p.empty(dims, dtype), body))


def transpose(m, n, dtype="f32"):
    body = f"%r = arith.add{'i' if dtype[0] == 'i' else 'f'} %a, %b : {dtype}"
    return elementwise((m, n), body, (dtype, dtype), dtype, maps=("ji", "j"))


def two_outputs(m, n):
    p = Builder(m=m, n=n)
    x, y = p.arg("mn", "f32"), p.arg("m", "f32")
    first = p.generic([x, y], p.empty("mn", "f32"), "%r = arith.mulf %a, %b : f32")
    second = p.generic([first, x], p.empty("mn", "i1"), "%r = arith.cmpf ogt, %a, %b : f32")
    return p.text(first, second)


def gather(m, n, rows=37):
    p = Builder(m=m, n=n, v=rows)
    table, ids = p.arg("vn", "f16"), p.arg("m", "i64")
    body = f"""
        %i = arith.index_cast %a : i64 to index
        %j = linalg.index 1 : index
        %r = tensor.extract {table}[%i, %j] : {p.type(table)}"""
    return p.text(p.generic([ids], p.empty("mn", "f16"), body))


def index_arithmetic(n):
    p = Builder(n=n)
    x, divisor = p.arg("n", "i32"), p.arg(None, "i64")
    body = f"""
        %at = linalg.index 0 : index
        %i = arith.index_cast %at : index to i64
        %q = arith.divsi %i, {divisor} : i64
        %m = arith.remsi %i, {divisor} : i64
        %w = arith.extsi %a : i32 to i64
        %p = arith.muli %q, %w : i64
        %r = arith.addi %p, %m : i64"""
    return p.text(p.generic([x], p.empty("n", "i64"), body))


def reduction(m, n, op="addf", dtype="f32", start="0.0", keep="m"):
    p = Builder(m=m, n=n)
    x = p.arg("mn", dtype)
    return p.text(p.generic([x], p.empty(keep, dtype, start), f"%r = arith.{op} %a, %o : {dtype}"))


def softmax(m, n, axis=1, dtype="f32"):
    p = Builder(m=m, n=n)
    x, out = p.arg("mn", dtype), p.empty("mn", dtype)
    kind = p.type(x)
    text = f"linalg.softmax dimension({axis}) ins({x} : {kind}) outs({out} : {kind}) -> {kind}"
    return p.text(p._new("mn", dtype, text))


def layer_norm(m, n):
    p = Builder(m=m, n=n)
    x, gain, bias = p.arg("mn", "f32"), p.arg("n", "f32"), p.arg("n", "f32")
    count, epsilon = p.constant(f"{n}.0", "f32"), p.constant("1.0e-5", "f32")
    total = p.generic([x], p.empty("m", "f32", "0.0"), "%r = arith.addf %a, %o : f32")
    centre = f"%mean = arith.divf %b, {count} : f32\n%d = arith.subf %a, %mean : f32\n"
    squares = centre + "%s = arith.mulf %d, %d : f32\n%r = arith.addf %s, %o : f32"
    spread = p.generic([x, total], p.empty("m", "f32", "0.0"), squares)
    body = centre.replace("%d", "%x") + textwrap.dedent(f"""
        %variance = arith.divf %c, {count} : f32
        %safe = arith.addf %variance, {epsilon} : f32
        %scale = math.rsqrt %safe : f32
        %unit = arith.mulf %x, %scale : f32
        %scaled = arith.mulf %unit, %d : f32
        %r = arith.addf %scaled, %e : f32""")
    return p.text(p.generic([x, total, spread, gain, bias], p.empty("mn", "f32"), body))


def with_a_sort(n):
    """A matmul, which can be tuned, and a sort, which cannot."""
    p = Builder(m=n, n=n, k=n)
    sums = p.contract(p.arg("mk", "f32"), p.arg("kn", "f32"), p.empty("mn", "f32", "0.0"))
    kind, out = p.type(sums), p.empty("mn", "f32")
    text = f"""iree_linalg_ext.sort dimension(1) ins({sums} : {kind}) outs({out} : {kind}) {{
        ^bb0(%a: f32, %b: f32):
        %less = arith.cmpf olt, %a, %b : f32
        iree_linalg_ext.yield %less : i1
    }} -> {kind}"""
    return p.text(p._new("mn", "f32", text))


def attention(m=64, k=64, d=32, dtype="f32", mask=None, region="%r = math.atan %s : f32", **more):
    """With its usual `region`, we cannot express it, but IREE tiles it. `more` gives the dimensions
    of `q`, `k_`, `v` and `out`, and a `config` for the op."""
    p = Builder(b=2, g=3, m=m, k=k, d=d, n=d)
    dims = [more.get(*pair) for pair in (("q", "bmd"), ("k_", "bkd"), ("v", "bkn"))]
    inputs = [*(p.arg(each, dtype) for each in dims), p.constant("0.125", dtype)]
    inputs += [p.arg("bmk", mask)] if mask else []
    out = p.empty(more.get("out", "bmn"), dtype)
    results = [p.types[value][0] or "" for value in [*inputs, out]]
    loops = ", ".join(dict.fromkeys("".join(results)))
    maps = ", ".join(f"affine_map<({loops}) -> ({', '.join(r)})>" for r in results)
    text = f"""iree_linalg_ext.attention <indexing_maps = [{maps}]{more.get("config", "")}>
        ins({", ".join(inputs)} : {", ".join(map(p.type, inputs))}) outs({out} : {p.type(out)}) {{
        ^bb0(%s: f32):
        {region}
        iree_linalg_ext.yield {"%r" if region else "%s"} : f32
    }} -> {p.type(out)}"""
    return p.text(p._new(*p.types[out], text))


def convolution(channels, size, stride=1):
    side = (size - 1) * stride + 3
    p = Builder(n=1, c=channels, f=channels + 3, h=side, o=size, k=3)
    x, w, out = p.arg("nchh", "f32"), p.arg("fckk", "f32"), p.empty("nfoo", "f32", "0.0")
    text = f"""linalg.conv_2d_nchw_fchw {{strides = dense<{stride}> : tensor<2xi64>}}
        ins({x}, {w} : {p.type(x)}, {p.type(w)}) outs({out} : {p.type(out)}) -> {p.type(out)}"""
    return p.text(p._new("nfoo", "f32", text))
