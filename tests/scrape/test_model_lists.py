"""A list of models is built once, however many pods give it and however often."""

import asyncio
import json
from contextlib import AsyncExitStack
from itertools import count
from random import Random

from aiohttp import web
from aiohttp.test_utils import TestServer

from epp.config.resolved import ScrapeSettings
from epp.core.datastore import Datastore
from epp.core.types import Endpoint
from epp.scrape.models import ModelLister


async def test_a_list_is_kept_until_something_that_we_read_changes():
    entries, times = [{"id": "base", "max_model_len": 8}, {"id": "sql", "parent": "base"}], count()

    async def as_vllm_does(_):
        now = next(times)
        data = [e | {"created": now, "permission": [{"id": f"p{now}"}]} if e else e for e in entries]
        return web.Response(text=json.dumps({"data": data}))

    (app := web.Application()).router.add_get("/v1/models", as_vllm_does)
    lister = ModelLister(Datastore(), ScrapeSettings(), Random(0))
    async with AsyncExitStack() as exits:
        server = await exits.enter_async_context(TestServer(app, host="127.0.0.1"))
        a, b = (Endpoint(name, "127.0.0.1", server.port) for name in "ab")
        await lister.poll(a)
        first = a.models
        await asyncio.gather(lister.poll(a), lister.poll(b))
        assert first is a.models is b.models
        assert first["sql"] == {"id": "sql", "parent": "base", "created": 0}

        entries[0]["max_model_len"] = 16
        await lister.poll(a)
        assert (a.models["base"]["max_model_len"], b.models["base"]["max_model_len"]) == (16, 8)

        entries[1:] = [None, {"id": "chat"}]
        await lister.poll(a)
        assert list(a.models) == ["base", "chat"]
