"""Two hosts, as network namespaces joined by a veth pair. `make test-hosts` runs this."""

import contextlib
import os
import subprocess
import sys

import pytest
from harness import ROOT
from test_examples import losses_agree

pytestmark = [pytest.mark.hosts, pytest.mark.timeout(400)]


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True, timeout=30)


@pytest.fixture
def hosts():
    """Their only link is to each other, so nothing that they send leaves them."""
    names = [f"shard-test-{os.getpid()}-{index}" for index in range(2)]
    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                ip("netns", "add", name)
                stack.callback(ip, "netns", "delete", name)
        except (FileNotFoundError, subprocess.CalledProcessError):
            pytest.skip("needs iproute2, and the privilege to make network namespaces")
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        for index, name in enumerate(names):
            ip("-n", name, "address", "add", f"10.77.0.{index + 1}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names


def test_shm_inside_a_host_and_gloo_between_hosts(hosts, tmp_path):
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    launch = "-m torch.distributed.run --nnodes 2 --nproc_per_node 2 --master_addr 10.77.0.1 --master_port 29500"
    job = "examples/train_mlp.py --steps 20 --data-parallel 2"
    with contextlib.ExitStack() as stack:
        nodes = []
        for index, host in enumerate(hosts):
            command = ["ip", "netns", "exec", host, sys.executable, *f"{launch} --node_rank {index} {job}".split()]
            out, err = (stack.enter_context(open(tmp_path / f"{kind}{index}", "w")) for kind in ("out", "err"))
            nodes.append(stack.enter_context(subprocess.Popen(command, cwd=ROOT, env=env, stdout=out, stderr=err)))
            stack.callback(nodes[-1].terminate)
        codes = [node.wait(300) for node in nodes]
    errors = (tmp_path / "err0").read_text() + (tmp_path / "err1").read_text()
    report = losses_agree(subprocess.CompletedProcess([], any(codes), (tmp_path / "out0").read_text(), errors))
    assert "shm for 2 tensor replica(s), gloo for 2 data replica(s)" in report
    assert "cannot use shared memory" not in errors
