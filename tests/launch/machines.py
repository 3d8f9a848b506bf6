"""Stand-in machines: each is a folder, in which the remote commands really run."""

import contextlib
import fcntl
import os
import shutil
import signal
import sys

# The machines' PATH, and the launcher's, hold these and the scripts below. So neither the real
# ssh nor pip, sudo or apt-get can be found.
_TOOLS = "base64 bash cat cp flock gzip mkdir mv rm setsid sleep tail tar touch true wc"
_FOUND = {tool: shutil.which(tool) for tool in _TOOLS.split()}
HAS_TOOLS = all(_FOUND.values())

_CONNECT = """
    host=${host#*@}; host=${host%:*}; home=$STAND_IN_CLOUD/machines/$host
    [[ -d $home && ! -e $STAND_IN_CLOUD/no-ssh ]] || { echo Connection timed out >&2; exit 255; }
    echo "Warning: Permanently added '$host' to the list of known hosts." >&2"""

# Installing JAX would take too long, so "installing" lays the uploaded code out as the build
# would, and `recjax` runs the test's program.
_SCRIPTS = {
    "ssh": f"""
        while [[ $1 != -- ]]; do host=$1; shift; done; shift
        {_CONNECT}
        cd "$home" || exit 255
        read -r WORKER address < identity
        export WORKER HOME=$home SSH_CONNECTION="127.0.0.1 50000 $address 22"
        [[ -e $STAND_IN_CLOUD/flaky-ssh && $* != *" log "* ]] && bash -c "$*" > /dev/null
        exec bash -c "$*" """,
    "scp": f"""
        host=${{!#}}
        {_CONNECT}
        for file; do [[ $file != */recjax-* ]] || cp "$file" "$home" || exit; done""",
    "ssh-keygen": "echo 3072 SHA256:key",
    "ssh-add": "echo 3072 SHA256:key",
    "g++": "",
    "python3": """
        if [[ $3 == install ]]; then
          mkdir -p "$6/bin" && cp "$STAND_IN_CLOUD/bin/stand-in-uv" "$6/bin/uv"
        fi""",
    "stand-in-uv": """
        if [[ $1 == pip ]]; then
          echo "$*" >> "$STAND_IN_CLOUD/installs"
          source "$STAND_IN_CLOUD/install.sh"
          cp -r source/configs source/recjax/configs
          mkdir -p venv/bin && cp "$STAND_IN_CLOUD/bin/stand-in-recjax" venv/bin/recjax
        fi""",
    "stand-in-recjax": """
        printf '%s\\0' "$@" > "$STAND_IN_CLOUD/$1-arguments-$WORKER"
        printf x >> "$STAND_IN_CLOUD/$1-starts-$WORKER"
        ATTEMPT=$(< "$STAND_IN_CLOUD/$1-starts-$WORKER")
        ATTEMPT=${#ATTEMPT}
        source "$STAND_IN_CLOUD/$1.sh" """,
}

REAL_RECJAX = f"""
    export PYTHONPATH=${{0%/venv/bin/recjax}}/source:$PYTHONPATH
    exec {sys.executable} -m recjax "${{@//gs:\\/\\//$STAND_IN_CLOUD/}}" """
"""The uploaded code on this Python, with a folder for the bucket."""


class Machines:
    """The machines under `root`, and what `recjax` does on them."""

    def __init__(self, root):
        self.root, self.bin, self._num_booted = root, root / "bin", 0
        self.bin.mkdir(parents=True)
        for tool, path in _FOUND.items():
            (self.bin / tool).symlink_to(path)
        for name, text in _SCRIPTS.items():
            self.add_tool(name, text)
        self.program(install="", doctor="", train="echo hello from $WORKER")

    def add_tool(self, name, script):
        (self.bin / name).write_text(f"#!{_FOUND['bash']}\n{script}\n")
        (self.bin / name).chmod(0o755)

    def program(self, **scripts):
        """Sets the bash for `install`, `doctor` or `train`. It knows $WORKER and $ATTEMPT."""
        for command, script in scripts.items():
            (self.root / f"{command}.sh").write_text(script + "\n")

    def boot(self, worker):
        """Starts a machine, and returns its internal and its external address."""
        self._num_booted += 1
        internal, external = f"127.0.1.{self._num_booted}", f"127.0.2.{self._num_booted}"
        (home := self.root / "machines" / external).mkdir(parents=True)
        (home / "identity").write_text(f"{worker} {internal}\n")
        (home.parent / internal).symlink_to(external)
        return internal, external

    def homes(self):
        return sorted(self.root.glob("machines/127.0.2.*"))

    def power_off(self):
        """Kills, without warning, the runs on all machines, and wipes their disks."""
        for home in self.homes():
            state = home.rename(self.root / f"wiped-{home.name}") / ".recjax" / "run"
            with contextlib.suppress(FileNotFoundError), (state / "alive.lock").open() as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(int((state / "group").read_text()), signal.SIGKILL)

    def num_starts(self, worker=0, command="train"):
        file = self.root / f"{command}-starts-{worker}"
        return len(file.read_text()) if file.exists() else 0

    def arguments(self, worker, command="train"):
        text = (self.root / f"{command}-arguments-{worker}").read_bytes().decode()
        return text.split("\0")[1:-1]
