"""The `gcloud` on the tests' PATH: has `gcloud_server.py` run the command, on these streams."""

import json
import os
import socket
import sys
import zlib

folder, *argv = sys.argv[1:]
# gcloud sends this as a header, by which the stand-in API tells calls and commands apart.
reason = f"{os.getpid()} {zlib.crc32(repr(argv).encode())}"
env = dict(os.environ, CLOUDSDK_CORE_REQUEST_REASON=reason)
call = json.dumps({"argv": argv, "env": env, "cwd": os.getcwd()})
os.chdir(folder)  # The whole path may be too long for a socket.
with socket.socket(socket.AF_UNIX) as server:
    server.connect("socket")
    socket.send_fds(server, [b"."], [0, 1, 2])
    server.sendall(f"{call}\n".encode())
    sys.exit(ord(server.recv(1)))
