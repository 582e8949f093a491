"""`--call generate`, from the target to the report."""

import inline
import pytest

from torchmedic.engine.measure.contenders import Launch, TimedBlock
from torchmedic.report.assemble import view_of
from torchmedic.report.view import Table
from torchmedic.worker.load.requests import make_requests
from torchmedic.worker.load.targets import load_target
from torchmedic.workloads.workload import Workload

generators = pytest.importorskip("generators")


def test_bench_reports_the_first_token_and_the_tokens_a_second():
    run = inline.bench("generators:own_loop", vary={"fastpath": ["off"]}, call="generate")
    for result in inline.benched(run):
        assert result.value("tokens") == 4
        assert 0 < result.value("first_token") < max(result.samples["latency"])
    tables = [block for block in view_of(run).blocks if isinstance(block, Table)]
    assert any("first token" in table.columns and table.rows for table in tables)


def test_an_hf_target_measures_forward_and_points_to_generate(tmp_path):
    generators.t5()[0].save_pretrained(tmp_path)
    workload = Workload(f"hf:{tmp_path}")
    target = load_target(workload)
    assert "--call generate" in target.remark
    assert "decoder_input_ids" in make_requests(workload, target).get(0).kwargs

    workload = Workload(f"hf:{tmp_path}", call="generate")
    target = load_target(workload)
    assert "--call generate" not in target.remark
    # The decoder's start token, and the new ones.
    assert make_requests(workload, target).get(0).to(target.model).shape == (1, 1 + 32)


def test_noise_in_place_of_real_data_gets_only_a_few_tokens():
    workload = Workload("generators:llama", params={"max_new_tokens": 20}, call="generate")
    requests = make_requests(workload, load_target(workload))
    assert requests.probe("random", "small").kwargs["max_new_tokens"] == 4
    assert requests.probe("data", "small").kwargs["max_new_tokens"] == 20


def test_a_block_is_compared_at_the_baselines_number_of_tokens():
    baseline, rival = Launch(), Launch()
    baseline.add(TimedBlock(1.0, 1), {"latency": [1.0], "first_token": [0.2], "tokens": [9]})
    rival.add(TimedBlock(0.4, 1), {"latency": [0.4], "first_token": [0.2], "tokens": [3]})
    rival.match_tokens(baseline)
    assert rival.blocks[0].seconds == rival.total.seconds == pytest.approx(1.0)
