"""What each rank does under torchrun: ranks.py FOLDER SCENARIO... The folder has a checkpoint in `source`."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from examples import examples, run
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import DistributedConfig

import helpers
from gptoss_compile import from_pretrained, optimize, report, restore
from gptoss_compile.weights.experts import packed_weights
from helpers import OPS, assert_same, counting_ops, small_stock

FOLDER = Path(sys.argv[1])
SOURCE = FOLDER / "source"


def load(**arguments):
    return from_pretrained(SOURCE, dtype=torch.float32, **arguments)


def sharded(**arguments):
    settings = DistributedConfig(tp_size=dist.get_world_size(), enable_expert_parallel=True)
    return load(distributed_config=settings, **arguments)


def assert_trains_as_one_process(model, runner, tokens, own_tokens):
    stock = small_stock(SOURCE, torch.float32).train()
    stock(tokens, labels=tokens, use_cache=False).loss.backward()
    for _ in range(2):
        model.train().zero_grad()
        with counting_ops() as counts:
            runner(own_tokens, labels=own_tokens, use_cache=False).loss.backward()
    assert counts["_mxfp4_moe_backward"] == counts["_sink_attention_backward"] == 2, (counts, str(report(model)))
    assert counts["norm"] and not counts["_dequantize"]
    assert len(packed_weights(model)) == 4
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            gradient = parameter.grad.full_tensor() if isinstance(parameter.grad, DTensor) else parameter.grad
            assert_same(gradient, stock.get_parameter(name).grad)


def expert_parallel():
    model, stock, tokens = sharded(), small_stock(SOURCE, torch.float32), helpers.tokens(2, 19)
    share = stock.config.num_local_experts // dist.get_world_size()
    for weight in packed_weights(model):
        assert len(weight) == share and weight.blocks.untyped_storage().nbytes() == weight.blocks.nbytes
    helpers.assert_same_logits(model, stock, OPS, input_ids=tokens)
    assert torch.equal(*(m.generate(tokens, max_new_tokens=6, do_sample=False) for m in (model, stock)))
    assert_trains_as_one_process(model, model, tokens, tokens)
    model.save_pretrained(FOLDER / "saved")
    saved, source = (load_file(FOLDER / name / "model.safetensors") for name in ("saved", "source"))
    assert saved.keys() == source.keys() and all(torch.equal(saved[name], source[name]) for name in source)


def each_bias_counts_once():
    model = sharded()
    experts = restore(model).model.layers[0].mlp.experts
    with torch.no_grad():
        experts.down_proj.zero_(), experts.down_proj_bias.fill_(1)
        results = []
        optimize(model).model.layers[0].mlp.register_forward_hook(lambda *call: results.append(call[2][0]))
        model(helpers.tokens(1, 5))
    assert len(packed_weights(model)) == 4
    assert_same(results[0], torch.ones(1, 5, 96))


def ddp():
    model, tokens = load(), helpers.tokens(dist.get_world_size(), 19)
    runner = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.01)
    assert_trains_as_one_process(model, runner, tokens, tokens[dist.get_rank(), None])


def fsdp():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    with pytest.raises(RuntimeError, match="ignored_params"):
        fully_shard(load(), mesh=mesh)
    with pytest.raises(ValueError, match="only expert parallelism"):
        load(distributed_config=DistributedConfig(fsdp_size=dist.get_world_size()))
    model, tokens = load(), helpers.tokens(dist.get_world_size(), 19)
    run(examples("docs/scaling.md")[-1], model=model)
    assert_trains_as_one_process(model, model, tokens, tokens[dist.get_rank(), None])


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for scenario in sys.argv[2:]:
        torch.manual_seed(0)
        globals()[scenario]()
    dist.destroy_process_group()
