"""Records an engine that we did not write, through Envoy and the picker, for `epp calibrate` to fit."""

import asyncio
import signal
from time import perf_counter

import uvloop

from epp.core.errors import SetupError
from epp.tools.bench.client import Client, Target
from epp.tools.bench.plan import PlannedRequest
from epp.tools.sim.workloads import PromptWriter
from epp.tools.testbed.isolation import require_loopback_only
from epp.tools.testbed.process import LOOPBACK, answers
from epp.tools.testbed.stack import Stack

PORT = 8000
_CLIENTS = 6
_PAUSE = 4
"""A client's mean pause, in multiples of the time that a request takes alone."""


def record_engine(command, trace, requests, prompt_words, output_tokens):
    """`command` starts the engine on `PORT`."""
    require_loopback_only()
    with Stack() as stack:
        stack.run("the engine", command, lambda: True).wait_until(lambda: answers(PORT, "/health"), 600, 0.5)
        picker = stack.picker([f"{LOOPBACK}:{PORT}"], f"--record-trace={trace}", "--drain-delay=0s")
        uvloop.run(_send(stack.envoy(picker).url, requests, prompt_words, output_tokens))
        finish_trace(picker)


def finish_trace(picker):
    picker.process.signal(signal.SIGTERM)
    picker.process.wait()


async def _send(url, requests, prompt_words, output_tokens):
    """A closed loop with pauses, which keeps an engine of any speed busy but not swamped."""
    writer = PromptWriter("capacity")
    planned = (
        PlannedRequest(
            0, 0, writer.write(writer.length(prompt_words, 0.7)), 1 + writer.length(output_tokens, 0.6)
        )
        for _ in range(requests)
    )
    async with Client(Target("engine", url), 60) as client:
        model = await client.first_model()
    async with Client(Target("engine", url, model), 300) as client:

        async def send(request):
            if error := (await client.send(request, 0)).error:
                raise SetupError(f"a request failed: {error}")

        async def keep_sending():
            for request in planned:
                await asyncio.sleep(writer.rng.expovariate(1) * _PAUSE * alone_s)
                await send(request)

        await send(next(planned))
        began = perf_counter()
        for _ in range(8):
            await send(next(planned))
        alone_s = (perf_counter() - began) / 8
        await asyncio.gather(*(keep_sending() for _ in range(_CLIENTS)))
