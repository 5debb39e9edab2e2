"""Looks into jobs of inspected.c with `ucr inspect`, `ucr top` and `ucr run --report`.

    inspection.py CASE RANKS PREFIX PROGRAM LAUNCHER...

It runs under on-library, and asks only the processes that it has started.
"""

import contextlib
import fcntl
import json
import os
import re
import select
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import termios
import time
from collections import Counter
from pathlib import Path

CASE, RANKS, PREFIX, PROGRAM, *LAUNCHER = sys.argv[1:]
RANKS, UCR = int(RANKS), f"{PREFIX}/bin/ucr"
IS_MPICH, HAS_TWO_HOSTS = "mpich" in PROGRAM, "SECOND_HOST" in os.environ
NOBODY = 65534
WHO = r"\(process \d+ on \S+\)"
WRONG_TAG = "rank 0 waits for tag 12 from rank 1, which sent tag 11"
# For each hang, the culprits and how the finding begins.
HANGS = {
    "wrong-tag": ([0, 1], WRONG_TAG),
    "wrong-tag-reversed": (
        [3, 2],
        r"rank 3 waits for tag 12 from rank 2 \(rank 1 of communicator \d+\), which sent tag 11",
    ),
    "both-send": ([0, 1], "ranks 0 and 1 wait for each other: rank 0 sends tag 5 to rank 1"),
    "skips": ([2], r"ranks? .* in the all-reduce of MPI_COMM_WORLD for rank 2, which has not"),
    "stopped": ([2], rf"rank 2 {WHO} is stopped\. That holds up ranks 0, 1 and 3"),
    "computes": ([2], rf"rank 2 {WHO} has been outside the library for .* ranks 0, 1 and 3"),
}


def until(attempt):
    deadline = time.monotonic() + 120 + 4 * RANKS
    while not (result := attempt()):
        assert time.monotonic() < deadline, "it never came to that"
        time.sleep(0.2)
    return result


def output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def launch(name, folder, report=None, each=False):
    """The command for a job. Under `srun`, `each` rank would have its own `ucr run`."""
    run = [UCR, "run", *(["--report", report] if report else [])]
    launcher = [*LAUNCHER, "-n", str(RANKS)]
    return [*(launcher + run if each else run + launcher), PROGRAM, name, folder]


def pids_in(folder):
    return [it.stem.split("-")[1] for it in Path(folder).glob("*.rank")]


def kill(pids):
    """Ends them all before any hears of another's end."""
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), number)


@contextlib.contextmanager
def job(name, report=None):
    """Gives its launcher, its ranks' process ids and its folder."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # What a killed launcher leaves goes with the folder.
        environment = os.environ | {"TMPDIR": folder}
        launcher = subprocess.Popen(launch(name, folder, report), env=environment)
        try:
            until(lambda: launcher.poll() is not None or len(pids_in(folder)) == RANKS)
            assert launcher.poll() is None
            yield launcher, pids_in(folder), Path(folder)
        finally:
            # Open MPI's launcher, if it is asked to end a job, sometimes hangs itself.
            if launcher.poll() is None:
                kill([launcher.pid, *pids_in(folder)])
                launcher.wait()


def inspect(pids, *options):
    if not HAS_TWO_HOSTS:
        # Elsewhere a short patience would blame a rank that only waits for a processor.
        patience = ["--patience", "2s"] if CASE == "computes" else []
        return output(UCR, "inspect", *patience, *options, *pids)
    # Each host is a namespace of this test's, so all that it has are the job's.
    far = [Path(__file__).with_name("two-hosts"), "192.0.2.2"]
    both = [output(*shell, UCR, "inspect", "--json") for shell in ([], far)]
    assert all(len(json.loads(it)["processes"]) == RANKS // 2 for it in both)
    return output(UCR, "inspect", *options, "--from", "-", input="".join(both))


def finding(pids, name):
    """Waits for the right finding alone. No earlier one may blame only other ranks."""
    (culprits, text), shown = HANGS[name], set()

    def attempt():
        findings = json.loads(inspect(pids, "--json"))["findings"]
        named = [[it["rank"] for it in finding["culprits"]] for finding in findings]
        if (seen := str(named)) not in shown:
            shown.add(seen)
            print(findings)
        # It is true of any rank that gets no processor for a while that it does not answer.
        blamed = [it for place, it in enumerate(named) if findings[place]["kind"] != "silent"]
        assert all(set(it) & set(culprits) for it in blamed)
        return named == [culprits] and re.match(text, findings[0]["text"])

    until(attempt)


def hang():
    with job(CASE) as (_, pids, _):
        if IS_MPICH and CASE.startswith(("wrong-tag", "skips")):
            try:
                Path(f"/proc/{pids[0]}/syscall").read_text()
            except PermissionError:
                print("seeing MPICH in MPI_Finalize takes the right to trace it")
                sys.exit(77)
        finding(pids, CASE)

        def in_words():
            start, text = time.monotonic(), inspect(pids)
            is_found = re.match("Finding: " + HANGS[CASE][1], " ".join(text.split()))
            return is_found and (text, time.monotonic() - start)

        text, seconds = until(in_words)
        print(text)
        assert "tag 0x" not in text, "the program has no such tag"
        assert "classified" not in inspect(pids, "--json") and len(text.splitlines()) < 100
        if RANKS >= 64:
            print(f"NOTE {RANKS} ranks answered in {seconds:.2f} s")
            assert seconds < 1 or "UCR_TEST_FULL" not in os.environ


def healthy():
    with job("healthy") as (launcher, pids, folder):

        def has_been_asked_at_work():
            answer = json.loads(output(UCR, "inspect", "--json", *pids))
            assert answer["findings"] == [] and len(answer["processes"]) == RANKS, answer
            sizes = answer["processes"][0]["snapshot"]["traffic"]["sizes"]
            return any(it["from"] == 1 << 20 and it["messages"] > 1 for it in sizes)

        until(has_been_asked_at_work)
        assert output(UCR, "inspect", str(launcher.pid)).startswith(f"No finding.\n\n{RANKS} ranks")
        watch(pids)
        (folder / "enough").touch()
        assert launcher.wait() == 0


def watch(pids):
    ours, theirs = os.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    top = subprocess.Popen([UCR, "top", "--interval", "100ms", *pids], stdin=theirs, stdout=theirs)
    seen = bytearray()

    def shows(*words):
        while select.select([ours], [], [], 0)[0]:
            seen.extend(os.read(ours, 1 << 16))
        return all(word.encode() in seen for word in words)

    try:
        until(lambda: shows("RANK", "iB/s", *pids))
        os.write(ours, b"\r")
        until(lambda: shows("HOST", "(process"))
        os.write(ours, b"q")
        until(lambda: shows() and top.poll() is not None)
        assert top.returncode == 0 and termios.tcgetattr(theirs)[3] & termios.ECHO
    finally:
        top.kill()


def answer_to(user, name):
    """How many bytes, up to one, a process of that user gets from the job's socket."""
    if (child := os.fork()) == 0:
        status = 2
        try:
            os.setuid(user)
            with socket.socket(socket.AF_UNIX) as caller:
                caller.connect("\0" + name)
                status = len(caller.recv(1))
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def another_user():
    if os.geteuid() != 0:
        print("acting as another user takes root")
        sys.exit(77)
    with job("wrong-tag") as (_, pids, folder):
        name = re.search(rf"ucr-inspect-0-{pids[0]}-\w+", Path("/proc/net/unix").read_text())[0]
        assert (answer_to(0, name), answer_to(NOBODY, name)) == (1, 0)
        folder.chmod(0o755)
        command = [shutil.copy(UCR, folder), "inspect", pids[0]]
        refused = subprocess.run(command, user=NOBODY, env={}, capture_output=True, text=True)
        assert refused.returncode == 1 and not refused.stdout
        assert "belongs to another user" in refused.stderr


def pairs(report):
    """The messages and the bytes from each rank to each."""
    ranks, sums = [it["rank"] for it in report["processes"]], Counter()
    for process in report["processes"]:
        for to, messages, size in process["to"]:
            sums[process["rank"], ranks[to], "messages"] += messages
            sums[process["rank"], ranks[to], "bytes"] += size
    return sums


def report_of(name, each):
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder, "a job's.html")
        subprocess.run(launch(name, folder, page, each), check=True)
        assert not Path(f"{page}.parts").exists()
        return json.loads(Path(f"{page}.json").read_text()), page.read_text()


def totals():
    # The burst exceeds this, and the collectives' set-up would be traffic too.
    os.environ.update(UCR_UNEXPECTED_MEMORY="0", OMPI_MCA_coll_ucc_enable="0")
    each, expected = CASE == "report-from-ranks", Counter()
    for rank in range(RANKS):
        lengths = [0, 8, 3000, 70000, (1 << 20) + rank]
        sent = [(to, it) for to in range(rank + 1, RANKS) for it in lengths]
        for to, length in sent + [((rank + 1) % RANKS, it) for it in [1000] * 400 + [1]]:
            expected[rank, to, "messages"] += 1
            expected[rank, to, "bytes"] += length
    if IS_MPICH:
        # It has messages of its own at the start and the end.
        expected += pairs(report_of("nothing", each)[0])
    report, page = report_of("traffic", each)
    assert pairs(report) == expected, (pairs(report), expected)
    for unit in ("messages", "bytes"):
        total = sum(count for key, count in expected.items() if key[2] == unit)
        assert report["sent"][unit] == report["memory"]["host"][unit] == total
        assert sum(it["sent"][unit] for it in report["paths"]) == total
    assert sum(it["messages"] for it in report["sizes"]) == report["sent"]["messages"]
    assert {"from": 1 << 20, "messages": RANKS * (RANKS - 1) // 2} in report["sizes"]
    assert report["version"] == 1 and report["is_complete"] and report["exit_status"] == 0
    assert len({it["host"] for it in report["processes"]}) == 1 + HAS_TWO_HOSTS
    assert f'title="{report["sent"]["bytes"]} bytes"' in page
    (fallback,) = [it for it in report["fallbacks"] if it["from"] == "eager"]
    assert "UCR_UNEXPECTED_MEMORY" in fallback["remedy"] and fallback["remedy"] in page


def killed():
    with tempfile.TemporaryDirectory() as folder:
        page, data = Path(folder, "job.html"), Path(folder, "job.html.json")
        with job("wrong-tag", page) as (launcher, pids, _):
            until(lambda: output(UCR, "report", page) == "" and WRONG_TAG in page.read_text())
            page.unlink()
            parent = re.search(r"PPid:\s*(\d+)", Path(f"/proc/{pids[0]}/status").read_text())[1]
            kill([parent, *pids])
            assert launcher.wait() == -signal.SIGKILL
        report = json.loads(data.read_text())
        assert report["signal"] == signal.SIGKILL and pairs(report)[1, 0, "bytes"] >= 18
        assert "This report is incomplete" in page.read_text()


others = {"healthy": healthy, "another-user": another_user, "report-when-killed": killed}
others |= {"report": totals, "report-from-ranks": totals}
sys.stdout.reconfigure(line_buffering=True)
(hang if CASE in HANGS else others[CASE])()
