import pkgutil
import sys
from importlib import import_module

import pytest

from benchmarks import workloads

known = [module.name for module in pkgutil.iter_modules(workloads.__path__)]
if unknown := set(sys.argv[1:]) - set(known):
    sys.exit(f"No such workload: {', '.join(unknown)}. There are: {', '.join(known)}.")
for name in sys.argv[1:] or [name for name in known if name not in ("faults", "soak")]:  # Those check, and are long.
    workload = import_module(f"{workloads.__name__}.{name}")
    print(f"\n## {name}: {workload.__doc__}\n", flush=True)
    try:
        workload.run()
    except pytest.skip.Exception as missing:
        print(f"Not run: it {missing}")
