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
        # The planner chooses which way round the chains run.
        names = {services.service(name).disk: name for name in services.of("storage")}
        sender, receiver = (names[each.disk] for each in services.chains()[0].replicas[:2])
        cut = network.cut([(sender, receiver)])
        hop = f"from {sender} to {receiver} at {network.host(receiver)}:{PORT}"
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
