import subprocess
import sys

HOLES = """
import asyncio, psutil
from epp.app import memory

async def main():
    memory._TRIM_SECONDS = 0.01
    memory.tend_memory()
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
