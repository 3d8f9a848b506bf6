"""Runs the installed gcloud's own code, loaded once and forked for each command.

Loading takes seconds, and a command far less. gcloud's start script runs this file on gcloud's
Python, in a network namespace that has only loopback. Through the socket on standard input it
hands the tests a listening socket of that namespace, and it ends when that input closes.
"""

import contextlib
import fcntl
import gc
import importlib
import json
import os
import runpy
import select
import socket
import struct
import sys
import time
import traceback

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_KEPT = "CLOUDSDK_", "NO_GCE_CHECK", "no_proxy"  # No caller's environment replaces these.


def load(cli, argv, imported):
    """Loads the command that `argv` names, and the modules that earlier commands needed."""
    element = cli.top_element
    for word in argv:
        if not (element := element.LoadSubElement(word)):
            break
    for name in set(imported.read().split()) - set(sys.modules):
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    gc.freeze()


def run(main, cli, call, fds):
    """Becomes the process that a client asked for, and returns its exit status."""
    for target, fd in enumerate(fds):
        os.dup2(fd, target)
        os.close(fd)
    own = {key: value for key, value in os.environ.items() if key.startswith(_KEPT)}
    os.environ.clear()
    os.environ.update(call["env"] | own)
    os.chdir(call["cwd"])
    sys.argv[1:] = call["argv"]
    try:
        main(cli)
    except SystemExit as exit:
        return exit.code or 0
    return 0


def serve():
    tests, api = socket.socket(fileno=os.dup(0)), socket.socket()
    fcntl.ioctl(api, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    api.bind(("127.0.0.1", 80))
    api.listen()
    clients = socket.socket(socket.AF_UNIX)
    clients.bind("socket")
    clients.listen()

    # gcloud waits for seconds before it polls an operation or tries again.
    sleep = time.sleep
    time.sleep = lambda seconds: sleep(min(seconds, 0.005))
    gc.disable()
    start = runpy.run_path(sys.argv[-1])
    start["_fix_google_module"]()
    gcloud_main = start["_import_gcloud_main"]()
    cli = gcloud_main.CreateCLI([])
    socket.send_fds(tests, [b"."], [api.fileno()])
    api.close()

    with open("imported", "w+") as imported:
        while tests not in select.select([tests, clients], [], [])[0]:
            client, _ = clients.accept()
            fds = socket.recv_fds(client, 1, 3)[1]
            with client.makefile() as file:
                call = json.loads(file.readline())
            load(cli, call["argv"], imported)
            if os.fork() == 0:
                status, loaded, path = 70, set(sys.modules), os.path.abspath("imported")
                try:
                    status = run(gcloud_main.main, cli, call, fds)
                    sys.stdout.flush()
                    with open(path, "a") as file:
                        file.write("".join(f"{name}\n" for name in set(sys.modules) - loaded))
                    client.send(bytes([status]))
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(0)
            client.close()
            for fd in fds:
                os.close(fd)
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass


if __name__ == "__main__":
    serve()
