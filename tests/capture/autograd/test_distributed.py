"""Two gloo ranks over loopback."""

import socket

from tests.helpers import ROOT, run_python


def test_two_ranks_follow_eager():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    torchrun = "from torch.distributed.run import main; main()"
    output = run_python(
        torchrun, *options, ROOT / "tests/capture/autograd/ranks.py", GLOO_SOCKET_IFNAME="lo", timeout=300
    )
    assert "rank 0 agrees" in output and "rank 1 agrees" in output
