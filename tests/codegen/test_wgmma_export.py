"""A `wgmma` kernel in an export, and in IREE's real runtime on the fake driver."""

import pickle
from functools import partial

import programs
import support

from tilefarm.codegen import native
from tilefarm.codegen.iree import bundle, tools
from tilefarm.workers import jobs
from tilefarm.workers.child import Child
from tilefarm.workers.iree import build_comparison, runtime

CONFIG = {"template": "wgmma", "workgroup_size": 384, "roles": "cooperative", "copy": "tma"}
CONFIG |= {"register_m": 1, "block_n": 64, "block_k": 64, "stages": 4, "swizzle": 128}
CONFIG |= {"multicast": "left", "workgroups": 2, "group_m": 2}


def test_an_export_reads_back_and_agrees_with_the_untuned_build(fake_gpus, tmp_path, request):
    text = programs.matmul("?", 8, 8, "f16")
    program = support.extract(text, "cuda:sm_90")
    (site,) = program.sites
    kernel = native.build(site.dispatch, program.target, CONFIG)
    bundle.write(tmp_path, *bundle.contents(program, {site.name: kernel}, tmp_path))
    tuned = bundle.build(tmp_path, text.encode(), "test.mlir")
    assert kernel.binary in tuned.vmfb and b".reqnctapercluster 2" in kernel.binary
    # Clusters are whole, and persistent workgroups are no more than asked for.
    for rows in (1, 129, 5000):
        assert tuned.applied[site.name].grid(support.launch_of(site, rows)) == (2, 1, 1)

    child = Child()
    request.addfinalizer(child.close)
    (info,), _ = pickle.loads(child.run(pickle.dumps(partial(jobs.probe, ["cuda"])), 120))
    inputs = [runtime.Generated(a.dtype, tuple(n or 5 for n in a.shape)) for a in program.arguments]
    untuned = tools.iree_compile(text.encode(), program.flags).data
    call = build_comparison.Invocation(program.function, inputs)
    job = partial(build_comparison.compare, untuned, tuned.vmfb, "f16", call, info)
    (comparison,) = pickle.loads(child.run(pickle.dumps(job), 300))
    assert comparison.driver == "cuda"
