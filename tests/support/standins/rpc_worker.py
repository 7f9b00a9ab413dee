"""Echoes to one connection at a time, in place of ggml-rpc-server, which conda-forge's build lacks. Usage: PORT"""

import socket
import sys
from contextlib import suppress

from tests.support.simgpu import take

if __name__ == "__main__":
    take(16)
    with socket.create_server(("127.0.0.1", int(sys.argv[1])), backlog=1) as listener:
        while True:
            with listener.accept()[0] as client, suppress(ConnectionError):
                print("Accepted client connection", flush=True)
                while data := client.recv(1):
                    client.send(data)
            print("Client connection closed", flush=True)
