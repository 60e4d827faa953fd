"""the fault run: three nodes, 20 agents, 50,000 calls and messages (several minutes; FAULTS_SEED picks another run)"""

import os
from collections import Counter

from benchmarks.rig import table
from tests.cluster.faults.checker import violations
from tests.cluster.faults.run import FaultRun, Plan


def run():
    plan = Plan(int(os.environ.get("FAULTS_CALLS", 50_000)), int(os.environ.get("FAULTS_SEED", 1)), rounds=3)
    evidence = FaultRun(plan).run()
    endings = Counter((call["status"], (call["error"] or {}).get("code", "")) for call in evidence.ledger.values())
    table(["Fault", "Times"], sorted(Counter(evidence.faults).items()))
    table(["Status in the ledger", "Error", "Calls"], [[*ending, count] for ending, count in endings.most_common()])
    table(["Limit", "Most seen", "Allowed"], [[name, *figures] for name, figures in evidence.limits.items()])
    found = violations(evidence)
    assert not found, {name: (len(cases), cases[:5]) for name, cases in found.items()}
    print(f"Seed {plan.seed}: none lost, no side effect repeated, no limit exceeded, every trace whole.")
