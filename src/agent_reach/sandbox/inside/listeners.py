"""Opens loopback ports in a sandbox's empty network, hands them to the server, and becomes the tool.

Arguments: the descriptor of a socket to the server, the addresses joined by commas, and the command.
"""

import os
import signal
import socket
import sys

if __name__ == "__main__":
    with socket.socket(fileno=int(sys.argv[1])) as channel:
        addresses = [address.split(":") for address in sys.argv[2].split(",")]
        listeners = [socket.create_server((host, int(port))) for host, port in addresses]
        socket.send_fds(channel, [b"."], [listener.fileno() for listener in listeners])
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(sys.argv[3], sys.argv[3:])
