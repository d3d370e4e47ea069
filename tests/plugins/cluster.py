"""A private SLURM with two nodes on loopback. The second has a name that resolves nowhere."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from support import wait_until

_CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=20
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/controller.pid
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
KillWait=20
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2 RealMemory=2048
NodeName=zz2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2 RealMemory=2048
NodeName=zz3 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[3]} CPUs=8 RealMemory=2048 Gres=gpu:4 State=DOWN
PartitionName=main Nodes={host},zz2 Default=YES GraceTime=20
PartitionName=urgent Nodes={host},zz2 PriorityTier=2 PreemptMode=OFF
PartitionName=gpu Nodes=zz3
"""
_PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")


def why_not():
    if missing := [name for name in _PROGRAMS if not shutil.which(name)]:
        return f"there is no {missing[0]}. On Debian: apt-get install munge slurm-client slurmctld slurmd"
    return None if os.geteuid() == 0 else "slurmd starts jobs only as root"


def ask(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=60).stdout.strip()


@contextmanager
def running():
    """Yields the path for SLURM_CONF. munged wants a folder that everyone may enter, which pytest's is not."""
    with ExitStack() as undo:
        folder = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        folder.chmod(0o755)
        host, config = socket.gethostname().partition(".")[0], folder / "slurm.conf"
        with ExitStack() as held:
            ports = [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(4)]
        config.write_text(_CONFIG.format(host=host, folder=folder, ports=ports, user=getpass.getuser()))
        for name in ("state", host, "zz2"):
            (folder / name).mkdir()
        (folder / "key").touch(0o600)
        (folder / "key").write_bytes(os.urandom(128))
        environment, log = os.environ | {"SLURM_CONF": str(config)}, undo.enter_context((folder / "log").open("w"))

        def start(*command):
            process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, cwd=folder)
            undo.callback(process.wait, 30)
            undo.callback(process.terminate)

        def said(*command):
            return subprocess.run(command, env=environment, capture_output=True, text=True).stdout.strip()

        files = {"key-file": "key", "socket": "munge.socket", "pid-file": "munge.pid", "seed-file": "seed"}
        start("munged", "--foreground", *(f"--{option}={folder / name}" for option, name in files.items()))
        wait_until((folder / "munge.socket").exists, 30)
        start("slurmctld", "-D", "-c")
        for node in (host, "zz2"):
            start("slurmd", "-D", "-N", node)
        wait_until(lambda: said("sinfo", "-h", "-p", "main", "-t", "idle", "-o", "%D") == "2", 60)
        try:
            yield config
        finally:
            said("scancel", "--me")
            wait_until(lambda: not said("squeue", "-h"), 60)
