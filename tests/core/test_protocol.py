import importlib
import pkgutil

import fakes
import pytest

from torchmedic.records import protocol
from torchmedic.records.channel import decode, encode
from torchmedic.records.protocol import Request, load, processes, sparse, verify
from torchmedic.records.run import Variant
from torchmedic.worker import loop  # noqa: F401 - it answers the requests to a fork server.
from torchmedic.worker.routes import find_handler
from torchmedic.workloads.workload import Workload

for found in pkgutil.iter_modules(protocol.__path__):
    importlib.import_module(f"{protocol.__name__}.{found.name}")
REQUESTS = Request.__subclasses__()
# Their tests use real workers, so the fake may go without them.
NEVER_FAKED = {verify.CaptureCase, verify.AttemptCase, verify.Sweep} | {
    kind for kind in REQUESTS if kind.__module__ in (processes.__name__, sparse.__name__)
}


@pytest.mark.parametrize("kind", REQUESTS, ids=lambda kind: kind.__name__)
def test_the_real_worker_and_the_fake_one_answer_every_request(kind):
    assert find_handler(kind).__module__.startswith("torchmedic.worker.")
    assert (kind in fakes.ANSWERS) != (kind in NEVER_FAKED)


def test_a_request_arrives_with_the_records_that_it_holds():
    request = load.Load(Workload("net.py:build", ["1x3"], []), Variant({"fuse": "on"}, {"a": {}}))
    assert decode(encode(request)) == request


def test_what_is_neither_data_nor_a_record_is_refused():
    with pytest.raises(TypeError, match="a set cannot be sent"):
        encode({"result": {1}})
