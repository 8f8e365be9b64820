"""Sweeps on a real Ray, each in a network namespace that has only loopback."""

import ipaddress
import re
import shutil

import programs
import pytest

import tilefarm

CLUSTER = """
import subprocess, sys
from ray.cluster_utils import Cluster
node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}
cluster = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
try:
    cluster.add_node(**node)
    status = subprocess.run(["tilefarm", "run", "s.yaml", "--address", cluster.address]).returncode
finally:
    cluster.shutdown()
sys.exit(status)
"""
# Starts a sweep, and sends it a signal once it has stored four trials.
STOPPER = """
import signal, subprocess, sys, time, tilefarm
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts out ignoring it.
sweep = subprocess.Popen(["tilefarm", "run", "s.yaml", "--trials", "500"])
def stored():
    try:
        return len(tilefarm.open("runs/s").trials())
    except tilefarm.InputError:
        return 0
while stored() < 4 and sweep.poll() is None:
    time.sleep(0.2)
sweep.send_signal(int(sys.argv[1]))
print(sweep.wait(), stored())
"""


@pytest.fixture(autouse=True)
def sweep(tmp_path):
    (tmp_path / "m.mlir").write_text(programs.matmul(32, 64, 48))
    (tmp_path / "s.yaml").write_text(
        "input: m.mlir\nbudget: {trials: 4}\nspace: {block_k: [16, 32]}\n"
    )


def test_the_embedded_ray_talks_to_loopback_alone(offline, tmp_path):
    if not shutil.which("strace"):
        pytest.skip("strace is not installed")
    calls = "execve,bind,connect,sendto,sendmsg,sendmmsg"
    done = offline(
        f"strace -f --seccomp-bpf -qq -s 200 -e trace={calls} -o trace tilefarm run s.yaml"
    )
    assert done.returncode == 0, done.stderr
    assert "speed-up" in done.stdout
    trace = (tmp_path / "trace").read_text(errors="replace")
    found = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace)
    addresses = {ipaddress.ip_address(text.removeprefix("::ffff:")) for text in found}
    assert addresses
    assert all(address.is_loopback for address in addresses), addresses
    started = [line for line in trace.splitlines() if "execve(" in line]
    assert any("raylet" in line for line in started)
    # The API server is what would ask the cloud's metadata addresses.
    assert not any(
        re.search(r'^\d+ +execve\([^ ]+ \["[^"]+", ("-u", )?"[^"]*dashboard\.py', s)
        for s in started
    )
    assert [path.name for path in (tmp_path / "home").iterdir()] == ["ray_bootstrap_config.yaml"]


def test_a_sweep_joins_a_cluster_with_fake_gpus(offline, fake_gpus, tmp_path):
    (tmp_path / "cluster.py").write_text(CLUSTER)
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "off"}
    settings |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "0" * 64}
    done = offline("python cluster.py", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", **settings)
    assert done.returncode == 0, done.stderr
    trials = tilefarm.open(tmp_path / "runs" / "s").trials()
    assert trials.groupby("card").status.agg(list).to_dict() == {
        "Fake AMD": ["ok"] * 4,
        "Fake NVIDIA": ["ok"] * 4,
    }


@pytest.mark.parametrize(("signal", "status"), [(2, 130), (9, -9)])
def test_the_same_command_goes_on_after_a_signal(offline, tmp_path, signal, status):
    (tmp_path / "stopper.py").write_text(STOPPER)
    stopped = offline(f"python stopper.py {signal} 2>log")
    ended, count = map(int, stopped.stdout.split())
    assert ended == status
    assert "Traceback" not in (tmp_path / "log").read_text()
    before = tilefarm.open(tmp_path / "runs" / "s").trials()
    done = offline(f"tilefarm run s.yaml --trials {count + 2}")
    assert done.returncode == 0, done.stderr
    after = tilefarm.open(tmp_path / "runs" / "s").trials()
    assert len(after) == count + 2
    assert after[:count].equals(before)
    assert set(after.status) == {"ok"}
