"""gunicorn's settings, and its hooks, which tie the runner's life to the master's."""

import atexit
import errno
import gc
import importlib.metadata
import logging
import os
import re
import signal
import socket
from typing import Any

from gunicorn.app.base import BaseApplication
from gunicorn.glogging import Logger
from gunicorn.http import message

from gpt2run.client.channel import ask
from gpt2run.engine.admission.places import MOST_IN_ALL
from gpt2run.errors import UserError, exit_on_user_error
from gpt2run.host import machine
from gpt2run.host.logs import configure_logging
from gpt2run.server.arbiter import Arbiter
from gpt2run.server.supervisor import Supervisor
from gpt2run.server.worker import KEEP_ALIVE_S
from gpt2run.settings import Settings
from gpt2run.wire import SOCKET_VARIABLE, Probe, Status

log = logging.getLogger(__name__)

SPARE_CONNECTIONS = 16  # for probes and refusals, when the gate is full
# gunicorn allows 8,190 bytes or no bound at all, and a GET may carry a long prefix. The app
# refuses far shorter lines, in JSON; this only stops one from filling the memory.
LONGEST_REQUEST_LINE = 2**18


class Master:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def config(self, threads_asked: bool = False) -> dict[str, Any]:
        settings = self.settings
        message.MAX_REQUEST_LINE = LONGEST_REQUEST_LINE

        class OurLogger(Logger):  # type: ignore[misc]
            def setup(self, cfg: Any) -> None:
                super().setup(cfg)
                configure_logging(settings.log_format)

        host = settings.host.strip("[]")
        return {
            "bind": f"[{host}]:{settings.port}" if ":" in host else f"{host}:{settings.port}",
            "workers": settings.workers,
            "worker_class": "gthread" if threads_asked else "gevent",
            "logger_class": OurLogger,
            "limit_request_line": LONGEST_REQUEST_LINE,
            # Workers never compute, and a timeout would kill them after Cloud Run pauses them.
            "timeout": 0,
            "keepalive": KEEP_ALIVE_S,
            "graceful_timeout": int(settings.drain_s) + 2,
            "worker_tmp_dir": "/dev/shm" if os.access("/dev/shm", os.W_OK) else None,
            "control_socket_disable": True,
            "on_starting": self.on_starting,
            "when_ready": self.when_ready,
            "post_fork": self.post_fork,
            "post_worker_init": self.post_worker_init,
            "on_exit": self.on_exit,
        }

    def on_starting(self, arbiter: Any) -> None:
        """Runs before the port opens, and returns once the model is warm."""
        for number in (signal.SIGTERM, signal.SIGINT):  # PID 1 ignores what it does not handle
            signal.signal(number, _exit_quietly)
        with exit_on_user_error():
            _require_concurrent_workers(arbiter.cfg)
            _require_free_addresses(arbiter.cfg.address)
            self._runner = Supervisor(
                self.settings.model_copy(update={"workers": arbiter.cfg.workers})
            )
            os.environ[SOCKET_VARIABLE] = self._runner.address
            try:
                app = arbiter.app.wsgi()  # the workers' imports overlap with the runner's
                self._installed = importlib.metadata.entry_points()
                models = getattr(app, "extensions", {}).get("gpt2run.models")
                self._runner.wait_until_warm(models and models.learn_vocabulary)
                self._max_batch = int(ask(Probe(), Status).facts["max_batch"])
                if models:
                    app.extensions["gpt2run.warm_up"]()
            except BaseException:
                self._runner.stop()
                raise
        gc.freeze()  # or the workers' collections would copy every page that they share
        gc.enable()
        # gunicorn's own command makes the arbiter, and has no setting for its class.
        arbiter.__class__, arbiter.runner = Arbiter, self._runner

    def when_ready(self, arbiter: Any) -> None:
        addresses = [str(listener) for listener in arbiter.LISTENERS]
        # No browser opens a Unix socket, and not every one opens the address for all interfaces.
        pages = [
            re.sub(r"//(0\.0\.0\.0|\[::\]):", "//localhost:", f"; the page is at {address}/ui")
            for address in addresses
            if address.startswith("http")
        ]
        log.info("Listening at %s%s", ", ".join(addresses), "".join(pages[:1]))
        on_knative = "K_SERVICE" in os.environ and not machine.on_cloud_run()
        settings = self.settings
        if on_knative and not (settings.trusted_proxies or settings.api_keys):
            log.warning("Without --trusted-proxies or --api-keys, all clients here count as one")

    def post_fork(self, arbiter: Any, worker: Any) -> None:
        self._runner.disown()
        # gevent looks for plug-ins at every stage of its patching, and each look reads the
        # metadata of every installed package. Until the worker is up, one look serves them all.
        self._look_up = importlib.metadata.entry_points
        importlib.metadata.entry_points = self._installed.select
        # Log handlers that are freed in the interpreter's teardown would trip over gevent's.
        atexit.register(getattr(logging, "_handlerList", []).clear)
        # A request that waited for a thread or a greenlet would be in a queue that no one bounds.
        # As many may wait for a model's first use as the gate has places, and as many again as
        # all those may wait for their clients.
        places = self._max_batch + self.settings.max_queue
        needed = 2 * ((MOST_IN_ALL + 1) * places + SPARE_CONNECTIONS)
        worker.cfg.set("threads", max(worker.cfg.threads, needed))
        worker.cfg.set("worker_connections", max(worker.cfg.worker_connections, needed * 3 // 2))
        worker.worker_connections = worker.cfg.worker_connections

    def post_worker_init(self, worker: Any) -> None:
        importlib.metadata.entry_points = self._look_up

    def on_exit(self, arbiter: Any) -> None:
        self._runner.stop()


def serve(settings: Settings) -> None:
    class Application(BaseApplication):  # type: ignore[misc]
        def load_config(self) -> None:
            for name, value in master.config().items():
                self.cfg.set(name, value)

        def load(self) -> Any:
            from gpt2run.web.app import build_app

            return build_app(settings)

    master = Master(settings)
    Application().run()


def _exit_quietly(*_: object) -> None:
    raise SystemExit(0)


def _require_concurrent_workers(cfg: Any) -> None:
    kinds = {each.__name__ for each in cfg.worker_class.__mro__}
    if not kinds & {"GeventWorker", "ThreadWorker"} or "GeventPyWSGIWorker" in kinds:
        raise UserError(
            f"{cfg.worker_class_str} workers are not supported: batching needs a worker that holds "
            "many requests and sees clients leave. Use -k gevent (the default) or -k gthread."
        )


def _require_free_addresses(addresses: list[Any]) -> None:
    """gunicorn would find out only after the model has loaded."""
    if "GUNICORN_PID" in os.environ or "LISTEN_FDS" in os.environ:
        return  # the sockets are inherited
    for host, port in (address for address in addresses if isinstance(address, tuple)):
        try:
            with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as trial:
                trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                trial.bind((host, port))
        except OSError as error:
            fix = "--port" if error.errno in (errno.EADDRINUSE, errno.EACCES) else "--host"
            raise UserError(
                f"cannot listen on {host}:{port}: {error.strerror}. Choose another {fix}."
            ) from None
