"""Headless Chromium, driven through its DevTools protocol on a loopback WebSocket."""

import asyncio
import base64
import json
import os
from contextlib import asynccontextmanager
from itertools import count

import aiohttp

from epp.tools.testbed.fetch import tool
from epp.tools.testbed.process import LOOPBACK, Process, answers, free_port

_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {LOOPBACK}",
]


class Browser(Process):
    def __init__(self, directory):
        self.port = free_port()
        flags = [*_FLAGS, f"--remote-debugging-port={self.port}", f"--user-data-dir={directory}/profile"]
        if os.geteuid() == 0:
            flags.append("--no-sandbox")
        super().__init__("Chromium", [tool("chromium"), *flags, "about:blank"], directory / "chromium.log")

    @asynccontextmanager
    async def page(self, url, *, width=1280, height=900, scheme="light"):
        """Leaving the block fails if the page threw, or broke its Content-Security-Policy."""
        await asyncio.to_thread(self.wait_until, lambda: answers(self.port, "/json/version"))
        async with aiohttp.ClientSession(f"http://{LOOPBACK}:{self.port}") as http:
            tab = await (await http.put("/json/new")).json()
            async with http.ws_connect(f"/devtools/page/{tab['id']}", max_msg_size=0) as socket:
                page = Page(socket)
                for domain in ("Runtime", "Log", "Network"):
                    await page.call(f"{domain}.enable")
                size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
                await page.call("Emulation.setDeviceMetricsOverride", **size)
                await page.use_scheme(scheme)
                await page.call("Page.navigate", url=url)
                try:
                    yield page
                    await page.js("0")
                    assert page.problems == []
                finally:
                    await http.get(f"/json/close/{tab['id']}")


class Page:
    def __init__(self, socket):
        self.problems, self.urls = [], set()
        self._socket = socket
        self._ids = count(1)

    async def call(self, method, **params):
        await self._socket.send_json({"id": (asked := next(self._ids)), "method": method, "params": params})
        while (message := await self._socket.receive_json(timeout=120)).get("id") != asked:
            event, about = message.get("method"), message.get("params", {})
            if event == "Network.requestWillBeSent":
                self.urls.add(about["request"]["url"])
            elif event == "Runtime.exceptionThrown" or (
                event == "Log.entryAdded" and about["entry"]["source"] in ("security", "javascript")
            ):
                self.problems.append(about)
        assert "error" not in message, message
        return message["result"]

    async def js(self, expression):
        reply = await self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    async def each(self, selector, expression="e.innerText"):
        """The expression's value for each element `e` that matches."""
        return await self.js(f"[...document.querySelectorAll({json.dumps(selector)})].map(e => {expression})")

    async def wait(self, selector, test=bool, expression="e.innerText"):
        """Returns the texts of the elements that match, once they pass the test."""
        for _ in range(1200):
            if test(texts := await self.each(selector, expression)):
                return texts
            await asyncio.sleep(0.05)
        raise AssertionError(
            f"{selector} stayed at {texts[:10]}; {self.problems} {await self.each('#offline')}"
        )

    async def shows(self, selector, text):
        await self.wait(selector, lambda texts: any(text in found for found in texts))

    async def click(self, selector):
        await self.wait(selector)
        await self.js(f"document.querySelector({json.dumps(selector)}).click()")

    async def type(self, selector, text):
        await self.each(selector, "(e.focus(), e.select())")
        await self.call("Input.insertText", text=text)
        await self.press("Enter", 13, text="\r")

    async def press(self, key, code, **more):
        await self.call("Input.dispatchKeyEvent", type="keyDown", key=key, windowsVirtualKeyCode=code, **more)
        await self.call("Input.dispatchKeyEvent", type="keyUp", key=key, windowsVirtualKeyCode=code)

    async def mouse(self, selector, *events):
        """Sends the first match real events, such as `mouseMoved`, which `click` does not."""
        middle = "(e.scrollIntoView({block: 'center'}), r = e.getBoundingClientRect(), [r.x + 9, r.y + 9])"
        x, y = (await self.wait(selector, expression=middle))[0]
        for event in events:
            buttons = {} if event == "mouseMoved" else {"button": "left", "clickCount": 1}
            await self.call("Input.dispatchMouseEvent", type=event, x=x, y=y, **buttons)

    async def reload(self):
        # `Page.reload` would return before the old document has gone.
        for url in ("about:blank", await self.js("location.href")):
            await self.call("Page.navigate", url=url)
        await self.wait("h1")

    async def use_scheme(self, scheme):
        await self.call(
            "Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}]
        )

    async def screenshot(self):
        return base64.b64decode((await self.call("Page.captureScreenshot"))["data"])
