import subprocess
import sys

# In a process of its own, since it changes the collector's settings.
OLD_CYCLES = """
import asyncio, gc, weakref
from epp.app import memory

class Node:
    pass

async def main():
    memory._FULL_COLLECTION_INTERVAL_S = 0.01
    memory.manage_memory()
    for _ in range(2):
        node = Node()
        node.cycle, alive = node, weakref.ref(node)
        gc.collect()
        del node
        async with asyncio.timeout(10):
            while alive():
                await asyncio.sleep(0.01)

asyncio.run(main())
"""


def test_old_reference_cycles_are_freed_in_an_idle_process():
    done = subprocess.run([sys.executable, "-c", OLD_CYCLES], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


HOLES = """
import asyncio, psutil
from epp.app import memory

async def main():
    memory._TRIM_INTERVAL_S = 0.01
    memory.manage_memory()
    resident = lambda: psutil.Process().memory_info().rss
    blocks = [b"x" * 100_000 for _ in range(1000)]
    kept, full = blocks[9::10], resident()
    del blocks
    async with asyncio.timeout(30):
        while resident() > full - 50e6:
            await asyncio.sleep(0.01)

asyncio.run(main())
"""


def test_holes_in_the_heap_go_back_to_the_system():
    done = subprocess.run([sys.executable, "-c", HOLES], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
