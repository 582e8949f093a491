"""A Dask client, and the hosts that it reaches."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import metadata
from typing import Any

from torchmedic.core.errors import TorchmedicError
from torchmedic.engine.cluster.host import Host, identify

CONNECT_SECONDS = 10
_LOOPBACK = "127.0.0.1"


@contextmanager
def connect(address: str) -> Iterator[Any]:
    try:
        import dask
        from distributed import Client, LocalCluster
    except ImportError:
        raise TorchmedicError(
            "--cluster needs Dask, which is not installed",
            "install torchmedic with its extra [cluster], or: pip install 'dask[distributed]'",
        ) from None
    with ExitStack() as stack:
        # The profiler samples a hundred times a second, on the cores that are being timed.
        stack.enter_context(dask.config.set({"distributed.worker.profile.enabled": False}))
        scheduler: Any = address
        if address == "local":
            # One worker, as a host times one thing at a time. It is a thread of this process:
            # a nanny would change our environment and import the user's script again.
            scheduler = stack.enter_context(
                LocalCluster(
                    n_workers=1,
                    threads_per_worker=1,
                    processes=False,
                    memory_limit=0,
                    protocol="tcp://",
                    host=_LOOPBACK,
                    dashboard_address=f"{_LOOPBACK}:0",
                    worker_dashboard_address=f"{_LOOPBACK}:0",
                    scheduler_kwargs={"dashboard": False},
                    silence_logs=logging.CRITICAL,
                )
            )
        try:
            client = Client(scheduler, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise TorchmedicError(
                f"--cluster {address!r} cannot be reached: {error}",
                "give local, or the address that dask scheduler prints, such as tcp://HOST:8786",
            ) from None
        yield stack.enter_context(client)


class Hosts:
    """Which host each Dask worker is on. Workers come and go, and each is asked once."""

    def __init__(self, client: Any) -> None:
        self.client = client
        self._known: dict[str, Host] = {}

    def now(self) -> dict[str, Host]:
        """By worker address."""
        if self.client.status == "closed":
            raise OSError("the connection is closed")
        addresses = sorted(self.client.nthreads())
        if new := [address for address in addresses if address not in self._known]:
            self._meet(new)
        return {address: self._known[address] for address in addresses if address in self._known}

    def _meet(self, addresses: list[str]) -> None:
        ours = metadata.version("torchmedic")
        asked = {"workers": addresses, "on_error": "return"}
        for address, theirs in self.client.run(metadata.version, "torchmedic", **asked).items():
            # An OSError is from a worker that has just left.
            if theirs != ours and not isinstance(theirs, OSError):
                has = f"torchmedic {theirs}" if isinstance(theirs, str) else "no torchmedic"
                raise TorchmedicError(
                    f"the Dask worker at {address} has {has}, and this is {ours}",
                    "install the same version on every host, the scheduler's too",
                )
        found = self.client.run(identify, **asked)
        self._known |= {address: host for address, host in found.items() if isinstance(host, Host)}
