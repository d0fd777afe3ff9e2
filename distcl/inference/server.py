"""Serves a run's model over HTTP.

Ray Serve keeps the replicas, batches their work and replaces those that die. HTTP itself is answered in this
process, which can therefore send a dead replica's requests to another, and move them all to a newer model.
"""

import asyncio
import logging
import socket
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import ray
import uvicorn
from pydantic import TypeAdapter, ValidationError
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from distcl.errors import DistclError, suggest
from distcl.inference.prediction import Question
from distcl.inference.replica import Answer, Edition
from distcl.settings.config import Config
from distcl.store.run_folder import RunFolder

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
"""Between looks for another run at the path."""
ATTEMPTS = 4
"""Of a request whose replicas die."""
UPLOAD_SECONDS, STOP_SECONDS = 60, 10
MOST_WAITING = 256
"""Requests, each with its body in memory. Further ones get the status 503."""


class Server:
    def __init__(
        self, folder: RunFolder, read_config: Callable[[], Config], replicas: DeploymentHandle, most_bytes: float
    ) -> None:
        self.folder, self.read_config, self.replicas, self.most_bytes = folder, read_config, replicas, most_bytes
        self.edition: Edition
        self.tried: object = None

    async def switch(self) -> None:
        """To the run that is at the path now, once the replicas have loaded it."""
        self.tried = await asyncio.to_thread(self._mark)
        edition = await asyncio.to_thread(self._read)
        await self.replicas.broadcast("load", edition).results_async()
        self.edition = edition

    async def predict(self, request: Request) -> JSONResponse:
        question = _question(request)
        answer = await self._ask(self.edition, await self._body(request), question)
        return JSONResponse(answer, 400 if "error" in answer else 200)

    async def health(self, request: Request) -> JSONResponse:
        return JSONResponse({"model": self.edition.name})

    def application(self) -> Starlette:
        @asynccontextmanager
        async def following(_: Starlette) -> AsyncIterator[None]:
            task = asyncio.create_task(self._follow_the_path())
            yield
            task.cancel()

        routes = [Route("/predict", self.predict, methods=["POST"]), Route("/health", self.health)]
        return Starlette(routes=routes, exception_handlers={HTTPException: _refusal}, lifespan=following)

    async def _follow_the_path(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if await asyncio.to_thread(self._mark) in (self.tried, None):
                continue
            try:
                await self.switch()
                log.info("now serving the model %s", self.edition.name)
            except Exception as error:  # whatever is wrong with the new run, the old one still works
                log.warning("still serving the model %s, as the new run cannot be: %s", self.edition.name, error)

    def _mark(self) -> object:
        """It changes with the run at the path and with each file that a copy brings. None while there is no run."""
        with suppress(OSError):
            parts = self.folder.files.get_file_info(
                [f"{self.folder.root}/checkpoints/{name}" for name in self.folder.list("checkpoints")]
            )
            return self.folder.read("summary.json"), [(part.path, part.size) for part in parts]
        return None

    def _read(self) -> Edition:
        config = self.read_config()
        state, origin = self.folder.final()
        return Edition(f"{origin.model_hash[:12]}-{uuid.uuid4().hex[:4]}", ray.put((state, config)))

    async def _ask(self, edition: Edition, picture: bytes, question: Question) -> Answer:
        for _ in range(ATTEMPTS):
            with suppress(ray.exceptions.RayActorError):
                return await self.replicas.label.remote(edition, picture, question)
        raise HTTPException(503, f"{ATTEMPTS} replicas in a row died on this request")

    async def _body(self, request: Request) -> bytes:
        too_large = HTTPException(413, f"the body is over the limit of {self.most_bytes:,.0f} bytes")
        if int(request.headers.get("content-length", 0)) > self.most_bytes:
            raise too_large
        if request.headers.get("content-type", "").startswith("multipart/"):
            raise HTTPException(415, "send the image's bytes as the body, not a form: curl --data-binary @FILE")
        body = bytearray()
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > self.most_bytes:
                        raise too_large
        except TimeoutError:
            raise HTTPException(408, f"the body did not arrive within {UPLOAD_SECONDS} s") from None
        except ClientDisconnect:
            raise HTTPException(400, "the body was cut off") from None
        return bytes(body)


def run_server(server: Server, listener: socket.socket) -> None:
    """Until it is interrupted."""

    async def main() -> None:
        try:
            await server.switch()
        except ray.exceptions.RayTaskError as error:
            raise DistclError(f"a replica cannot use the model: {error.cause}") from None
        host, port, *_ = listener.getsockname()
        log.info(
            "serving the model %s at http://%s:%d", server.edition.name, f"[{host}]" if ":" in host else host, port
        )
        config = uvicorn.Config(
            server.application(),
            log_config=None,
            access_log=False,
            limit_concurrency=MOST_WAITING,
            timeout_graceful_shutdown=STOP_SECONDS,
        )
        await uvicorn.Server(config).serve([listener])

    asyncio.run(main())


def _question(request: Request) -> Question:
    options = dict(request.query_params)
    if unknown := [key for key in options if key not in Question._fields]:
        raise HTTPException(400, f"?{unknown[0]} is unknown; {suggest(unknown[0], Question._fields)}")
    if options.get("reject") == "":  # a bare `?reject`
        options["reject"] = "true"
    try:
        return _QUESTION.validate_python(options)
    except ValidationError as error:
        first = error.errors()[0]
        raise HTTPException(400, f"?{first['loc'][0]}: {first['msg']}") from None


_QUESTION = TypeAdapter(Question)


def _refusal(request: Request, error: Exception) -> JSONResponse:
    assert isinstance(error, HTTPException)
    return JSONResponse({"error": error.detail}, error.status_code, error.headers)
