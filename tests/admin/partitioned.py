"""`python -m tests.admin.partitioned DIR` has doctor examine hosts that cannot all meet."""

import os
import sys

from tests.admin.doctoring import await_finding, examine, failures
from tests.faults.network import Network, run_enclosed
from tests.faults.services import PORT, Services


def main(directory):
    network = Network()
    with Services(directory, network=network, lease_seconds=40) as services:
        assert not failures(examine(services))
        cut = network.cut([("storage-1", "storage-2")])
        hop = f"from storage-1 to storage-2 at {network.host('storage-2')}:{PORT}"
        # The second time, the probes queue behind the first ones.
        for _ in range(2):
            lines = await_finding(services, "failed writes", hop)
        assert "ok storage: 3 storage services reached" in lines
        network.mend(cut)

        services.kill("storage-3")
        services.start("storage-3", flags=["--advertise=127.0.0.1"])
        await_finding(services, "failed addresses", f"storage-3 at 127.0.0.1:{PORT}")


if __name__ == "__main__":
    if os.getpid() != 1:
        sys.exit(run_enclosed([sys.executable, "-m", __spec__.name, *sys.argv[1:]]))
    main(sys.argv[1])
