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
    memory.tune_garbage_collector()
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
