"""The tests' gRPC or XML-RPC server, in a process of its own."""

import sys
import threading

from tests.adapters.systems import GrpcShop, XmlRpcServer

if __name__ == "__main__":
    port = int(sys.argv[1])
    with GrpcShop(port=port) if sys.argv[2] == "grpc" else XmlRpcServer(port):
        threading.Event().wait()
