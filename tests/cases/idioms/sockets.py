#!/usr/bin/python3
# Prints: 3 of 3 answered
import os
import socket
import tempfile


def echoes(family, address):
    with socket.socket(family) as server, socket.socket(family) as client:
        server.bind(address)
        server.listen()
        client.connect(server.getsockname())
        client.sendall(b"ping")
        with server.accept()[0] as connection:
            return connection.recv(4) == b"ping"


with tempfile.TemporaryDirectory(prefix="a-rather-long-name-") as directory:
    places = [
        (socket.AF_UNIX, os.path.join(directory, "listener-0123456789.sock")),
        (socket.AF_UNIX, "\0" + directory),
        (socket.AF_INET, ("127.0.0.1", 0)),
    ]
    print(sum(echoes(*place) for place in places), "of 3 answered")
