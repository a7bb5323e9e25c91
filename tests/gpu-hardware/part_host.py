"""What the host has. Later parts go by what this one puts on the bench."""

import os
import platform
import pwd
import re
import shutil
import subprocess
import sys

import fence
import nvml
import processes
from findings import Lacked, asking

from bench import TORCH_PATIENCE, Ended, Refused, as_user

TORCH_CHECK = "import torch; print('torch', torch.__version__, torch.cuda.is_available())"


def output_of(command, patience=10, **options):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    try:
        done = subprocess.run(command, timeout=patience, check=False, cwd="/", **streams, **options)
    except subprocess.TimeoutExpired:
        return 1, f"no answer in {patience} s"
    except OSError as error:
        return 1, str(error)
    print(done.stdout, flush=True)
    return done.returncode, done.stdout.strip()


def lack(bench, thing, text):
    bench.lacks[thing] = text
    return Lacked(text)


def look_around(bench):
    for title, look in (
        ("the system", system),
        ("the MPS programs", mps_programs),
        ("the cards", cards),
        ("CUDA", cuda),
        ("two other users", users),
    ):
        with asking(bench, title) as question:
            look(bench, question)
        bench.save()


def system(bench, question):
    mounts = [line for line in processes.read("/proc/mounts").splitlines() if " cgroup2 " in line]
    controllers = [processes.read(f"{line.split()[1]}/cgroup.controllers").strip() for line in mounts]
    status, version = output_of([bench.stage / "jobfence", "--version"])
    question.judge(
        status == 0,
        f"{version}; Linux {platform.release()}; {len(os.sched_getaffinity(0))} CPUs; "
        f"cgroup v2 mounts {mounts}, with controllers {controllers}",
        memory_mib=processes.sizes_mib("/proc/meminfo").get("MemTotal"),
        devices=processes.read("/proc/devices"),
        nodes={name: oct(os.stat(f"/dev/{name}").st_mode) for name in os.listdir("/dev") if "nvidia" in name},
    )


def mps_programs(bench, question):
    found = [shutil.which(f"nvidia-cuda-mps-{name}") for name in ("control", "server")]
    if not found[0]:
        raise lack(bench, "mps_control", "nvidia-cuda-mps-control")
    bench.mps_control = found[0]
    question.measure(f"the control program is {found[0]}, and the server {found[1]}")


def cards(bench, question):
    try:
        library = nvml.Nvml()
        library.call("nvmlInit_v2")
    except (OSError, nvml.NvmlError) as error:
        raise lack(bench, "card", f"NVML: {error}") from None
    described = [card.describe() for card in library.cards()]
    driver = library.text("nvmlSystemGetDriverVersion")
    bench.has_mig = any(card["mig_mode"] for card in described)
    bench.card = next((card for card in described if not card["mig_mode"]), None)
    if not bench.card:
        raise lack(bench, "card", f"a card that is not in MIG mode; driver {driver} has {described}")
    question.measure(
        f"driver {driver}; {len(described)} cards, of which this is used: {bench.card}", cards=described
    )


def cuda(bench, question):
    try:
        with bench.bare() as worker:
            # The driver's libraries may have to come from a slow disk.
            code = worker.ask("open", TORCH_PATIENCE)["compiler_error"]
    except (Ended, Refused, Lacked) as error:
        bench.lacks["has_kernel"] = f"CUDA: {error}"
        raise lack(bench, "has_cuda", f"CUDA: {error}") from None
    bench.has_cuda, bench.has_kernel = True, not code
    status, _ = output_of([sys.executable, "-c", "import ctypes; ctypes.CDLL('libcuda.so.1')"], env={})
    question.measure(
        f"it makes a context; libcuda.so.1 {'needs' if status else 'loads without'} LD_LIBRARY_PATH"
    )
    if code:
        raise lack(
            bench, "has_kernel", f"a driver that compiles PTX (CUDA error {code}), so no kernel of ours runs"
        )


def users(bench, question):
    bench.need("has_cuda")
    names = [account.pw_name for account in pwd.getpwall() if account.pw_uid]
    names = sorted(names, key=lambda name: name not in ("nobody", "daemon"))[:2]
    if not names:
        raise lack(bench, "users", "an account other than root's")
    troubles = {}
    # This Python may live where only root can read it.
    for bench.python in (sys.executable, "/usr/bin/python3"):
        try:
            with bench.bare(names[0]) as worker:
                troubles[bench.python] = worker.ask("count_devices")
        except (Ended, Refused, OSError, TimeoutError) as error:
            troubles[bench.python] = str(error)
            continue
        if troubles[bench.python]["count"]:
            bench.users = bench.trainers = (*names, "root")[:2]
            return question.measure(f"jobs run as {' and '.join(bench.users)}, with {bench.python}")
    bench.python = sys.executable
    raise lack(bench, "users", f"a Python with which {names[0]} can open the card: {troubles}")


def find_torch(bench):
    """It also reads PyTorch's files into the cache before anything is timed."""
    device, bench.torch_device = bench.torch_device, None
    bench.lacks["torch_device"] = "a PyTorch that loads in time"
    bench.save()
    environment = os.environ | {"CUDA_MPS_PIPE_DIRECTORY": str(bench.stage / "no-mps")}
    with asking(bench, "PyTorch") as question:
        for trainers in dict.fromkeys([bench.users, ("root", "root")]):
            command = [bench.torch_python, "-c", TORCH_CHECK]
            status, text = output_of(command, TORCH_PATIENCE, env=environment, **as_user(trainers[0]))
            found = re.search(r"^torch (\S+) (\w+)$", text, re.MULTILINE)
            if found and not status and (device == "cpu" or found[2] == "True"):
                bench.torch_device, bench.trainers = device, trainers
                question.measure(f"{found[1]} on {device}, as {trainers[0]}")
                break
            bench.lacks["trainers"] = f"a PyTorch that {trainers[0]} can load: {text[-300:]}"
        else:
            del bench.lacks["trainers"]
            last = text.rpartition("\n")[2]
            raise lack(bench, "torch_device", f"PyTorch on {device}, so a plain model stands in: {last}")
    bench.save()


def ask_doctor(bench):
    with asking(bench, "jobfence doctor") as question:
        status, text = output_of(
            [bench.stage / "jobfence", "doctor", "--config", fence.write_config(bench)], 60
        )
        question.measure(f"exit {status}: {' '.join(text.splitlines()[-2:])}", output=text)
