import errno
import json
import os
import subprocess
import sys
import threading

from epp.telemetry.writer import Descriptor, LineWriter
from epp.tools.testbed.wait import until


def test_a_stuck_writer_drops_what_does_not_fit_and_then_goes_on():
    written, unstuck = [], threading.Event()
    writer = LineWriter(lambda entry: unstuck.wait() and written.append(entry), max_bytes=10_000)
    taken = [i for i in range(100) if writer.put(i, 1000)]
    assert taken == list(range(9))
    assert writer.dropped == 91
    unstuck.set()
    until(lambda: writer.put("later", 1000), "room in the backlog")
    assert writer.close()
    assert written == [*taken, "later"]


def test_closing_does_not_wait_for_a_pipe_that_nobody_reads():
    reading, writing = os.pipe()
    writer = LineWriter(Descriptor(writing).write)
    writer.put(bytes(1 << 20), 1 << 20)
    assert not writer.close(0.01)
    os.close(reading)
    assert writer.close()
    assert writer.dropped == 1
    os.close(writing)


def test_a_line_that_a_full_disk_cuts_spoils_no_other(monkeypatch):
    disk, room, real_write = bytearray(), iter([4, 2, 0, 0, 99]), os.write

    def write(descriptor, data):
        if descriptor != -1:
            return real_write(descriptor, data)
        if not (fits := data[: next(room)]):
            raise OSError(errno.ENOSPC, "No space left on device")
        disk.extend(fits)
        return len(fits)

    monkeypatch.setattr(os, "write", write)
    writer = LineWriter(Descriptor(-1).write)
    for line in (b"one\n", b"two\n", b"three\n", b"four\n"):
        writer.put(line, len(line))
    writer.close()
    assert (disk, writer.dropped) == (b"one\ntw\nfour\n", 2)


FLOOD = """
import logging, sys, time
from epp.telemetry import logs
logs.configure(True, 2)
log = logging.getLogger("epp")
for _ in range(100):
    log.info("x" * 100_000)
print(logs.dropped_lines(), flush=True)
while True:
    before = logs.dropped_lines()
    log.info("last")
    if logs.dropped_lines() == before:
        break
    time.sleep(0.01)
"""


def test_logging_never_waits_for_its_reader_and_says_what_it_dropped():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", FLOOD], **pipes) as process:
        dropped = int(process.stdout.readline())
        *kept, last = map(json.loads, process.stderr)
    assert dropped > 50 and len(kept) + dropped == 100
    assert last["msg"] == "last" and last["lines_dropped"] >= dropped
