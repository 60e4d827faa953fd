"""Tools that are gRPC methods."""

from agent_reach.model.errors import missing_extra

try:
    import google.protobuf  # noqa: F401
    import grpc  # noqa: F401
    import grpc_reflection  # noqa: F401
except ImportError:
    raise missing_extra("gRPC", "grpc") from None
