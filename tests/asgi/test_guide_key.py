"""The key of the FastAPI guide's first program, wherever uvicorn listens."""

import asyncio
import socket

import httpx
import pytest
import uvicorn

from tests.asgi.conftest import ServerInTest
from tests.support.docs import ROOT, python_blocks
from tests.support.waiting import eventually


@pytest.mark.parametrize("family", ["unix", "tcp"])
async def test_clients_behind_a_proxy_have_their_own_keys(family, redis_url, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("REDIS_URL", redis_url)
    guide = {"__name__": "guide"}
    exec(python_blocks(ROOT / "docs/guides/fastapi.md")[0], guide)
    path = str(tmp_path_factory.mktemp("uds") / "s") if family == "unix" else None
    with socket.create_server(
        path or ("127.0.0.1", 0), family=socket.AF_UNIX if path else socket.AF_INET
    ) as listener:
        server = ServerInTest(uvicorn.Config(guide["app"], log_config=None))
        serving = asyncio.create_task(server.serve([listener]))
        url = "http://localhost/" if path else f"http://127.0.0.1:{listener.getsockname()[1]}/"
        try:
            await eventually(lambda: server.started)
            async with httpx.AsyncClient(
                transport=httpx.AsyncHTTPTransport(uds=path), trust_env=False
            ) as client:

                async def spent(forwarded):
                    response = await client.get(url, headers={"x-forwarded-for": forwarded})
                    assert response.status_code == 404
                    return 10_000 - int(response.headers["RateLimit"].split(";")[1].removeprefix("r="))

                ann, bob = (f"192.0.2.{number + 10 * bool(path)}" for number in (1, 2))
                assert [await spent(each) for each in (ann, bob, f"{bob}, {ann}")] == [1, 1, 2]
                assert (await client.get(url)).status_code == 404
        finally:
            server.should_exit = True
            await serving
