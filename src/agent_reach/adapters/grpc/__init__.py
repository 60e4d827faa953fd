"""Tools that are gRPC methods."""

import os

from agent_reach.model.errors import missing_extra

# The server forks only to start another program. gRPC's fork handlers would pause its threads each time.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

try:
    import google.protobuf  # noqa: F401
    import grpc  # noqa: F401
    import grpc_reflection  # noqa: F401
except ImportError:
    raise missing_extra("gRPC", "grpc") from None
