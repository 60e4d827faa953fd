"""The install from a folder of wheels, as docs/deployment.md gives it: `python -m tests.cluster.offline_install`.

Filling the folder needs the package registry, which is why this is a script and not among the tests.
"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.cluster.nodes import variables
from tests.harness.programs import Postgres, Redis
from tests.harness.server import Server
from tests.harness.upstream import Upstream


class Installed(Server):
    def command(self):
        return [*self.prefix, "serve", *self.arguments]


def main():
    with TemporaryDirectory() as scratch:
        wheels, programs = Path(scratch, "wheels"), Path(scratch, "venv", "bin")
        subprocess.run([sys.executable, "-m", "venv", programs.parent], check=True)
        fill = ["wheel", "--quiet", "--wheel-dir", wheels, ".[cluster]"]
        subprocess.run([programs / "pip", *fill], cwd=Path(__file__).parents[2], check=True)
        install = ["install", "--quiet", "--no-index", "--find-links", wheels, "agent-reach[cluster]"]
        subprocess.run([programs / "pip", "--isolated", "--no-cache-dir", *install], cwd=scratch, check=True)
        with Postgres() as postgres, Redis() as redis, Upstream() as upstream:
            for stores in ({}, variables(postgres.new_database(), redis.url)):
                with Installed(prefix=[programs / "agent-reach"], **stores) as server:
                    tenant = server.tenant()
                    tenant.tool("order", upstream.url, "POST")
                    assert tenant.record(tenant.execute("order").audit_id)["status"] == "succeeded"
        print(f"Installed from {len(list(wheels.iterdir()))} wheels; a call succeeded on each kind of store.")


if __name__ == "__main__":
    main()
