"""Random sequences of what users do to a model, done to an optimized one and to stock."""

import copy
import io
import random
import tempfile

import peft
import pytest
import torch
from transformers import DynamicCache, GenerationConfig

from gptoss_compile import from_pretrained, optimize, report, restore
from gptoss_compile.passes.stock import CACHE_ARGUMENT
from helpers import DEVICE, EXPERT_WEIGHTS, Collector, assert_same, assert_same_cache, padded, pair, seeded, tokens
from patches import PATCHES


class World:
    """Each action gets its own copy of one random generator, so that it does the same to both models."""

    def __init__(self, model):
        self.model, self.undo, self.adapters, self.cache = model, [], 0, None
        self.config = model.config

    def prompts(self, draw):
        inputs = padded(*(draw.choice([2, 7, 19]) for _ in range(draw.choice([1, 2]))))
        return {name: x.repeat(2, 1) for name, x in inputs.items()} if draw.random() < 0.3 else inputs

    def part(self, draw, paths=("", "", "mlp", "self_attn.o_proj")):
        return draw.choice(self.model.model.layers).get_submodule(draw.choice(paths))

    def forward(self, draw):
        inputs = self.prompts(draw)
        if draw.random() < 0.3:
            inputs["inputs_embeds"] = self.model.model.embed_tokens(inputs.pop("input_ids"))
        outputs = self.model(**inputs, output_hidden_states=draw.random() < 0.3, use_cache=draw.random() < 0.5)
        return outputs.logits, outputs.hidden_states or ()

    def generate(self, draw):
        inputs = self.prompts(draw)
        choices = [{}, {"do_sample": True}, {"num_beams": 2}, {"streamer": Collector()}, {"repetition_penalty": 1.3}]
        choices += [{"prompt_lookup_num_tokens": 3}] * (len(inputs["input_ids"]) == 1)
        choices += [{"inputs_embeds": self.model.model.embed_tokens(inputs["input_ids"])}]
        settings = draw.choice(choices) | {"return_dict_in_generate": True}
        settings["output_hidden_states"] = draw.random() < 0.3 and "prompt_lookup_num_tokens" not in settings
        result = seeded(self.model, **inputs, **settings, max_new_tokens=draw.choice([1, 5, 14]))
        return result.sequences, result.hidden_states or ()

    def own_loop(self, draw):
        self.cache = self.cache or DynamicCache()
        settings, results = {CACHE_ARGUMENT: self.cache, "output_hidden_states": draw.random() < 0.3}, []
        for ids in (tokens(1, draw.choice([1, 9])), tokens(1, 1), tokens(1, 1)):
            mask = ids.new_ones(1, self.cache.get_seq_length() + ids.shape[1]) if draw.random() < 0.5 else None
            outputs = self.model(ids, mask, **settings)
            results.append((outputs.logits, outputs.hidden_states or ()))
        return results

    def crop(self, draw):
        if self.cache and self.cache.get_seq_length() > 2:
            self.cache.crop(-2)
            self.cache = draw.choice([copy.deepcopy, lambda cache: cache])(self.cache)

    def train(self, draw):
        weight, ids = self.model.model.layers[0].self_attn.sinks.requires_grad_(), tokens(2, 9)
        draw.choice([self.model.gradient_checkpointing_enable, self.model.gradient_checkpointing_disable])()
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(self.model.train()(ids, labels=ids, use_cache=False).loss, weight)
        self.model.eval().gradient_checkpointing_disable()
        return gradient

    def edit(self, draw):
        name = draw.choice(sorted(n for n, _ in self.model.named_parameters() if not n.endswith("_proj")))
        weight = self.model.get_parameter(name)
        if draw.random() < 0.5:
            weight.copy_(weight.flip(0))
        else:
            weight.data = weight.data.flip(0)

    def edit_experts(self, draw):
        experts = draw.choice(self.model.model.layers).mlp.experts
        weight = getattr(experts, "get_base_layer", lambda: experts)().down_proj
        weight[draw.randrange(6)] = weight[draw.randrange(6)] if draw.random() < 0.5 else 0

    def hook(self, draw):
        def steer(module, args, output, strength=draw.random()):  # noqa: B008
            (output[0] if isinstance(output, tuple) else output)[:, -1] += strength

        paths = "", "mlp", "self_attn", "self_attn.k_proj", "input_layernorm"
        self.undo.append(self.part(draw, paths).register_forward_hook(steer).remove)

    def patch(self, draw):
        """Patches are for the whole process, so this one lasts for one check."""
        with PATCHES[draw.choice(sorted(PATCHES))]():
            return draw.choice([self.forward, self.generate])(draw)

    def scale(self, draw):
        """By a tensor, which is then changed in place."""
        attention = draw.choice(self.model.model.layers).self_attn
        scalings = getattr(attention.v_proj, "scaling", {})
        for name, scaling in scalings.items():
            scalings[name] = scaling.mul_(1.5) if torch.is_tensor(scaling) else torch.tensor(scaling)
            self.undo.append(lambda name=name: scalings.update({name: float(scalings[name])}))

    def configure(self, draw):
        self.config.sliding_window, self.cache = draw.choice([3, 8, 20]), None

    def shallow_copy(self, draw):
        short = copy.copy(self.model.model)
        short._modules = short._modules | {"layers": short.layers[:2]}
        return short(**self.prompts(draw))[0]

    def batch(self, draw):
        """Stock's answers are those of `generate`. A hook that steers the last token would tell the two apart."""
        self.unhook()
        start, settings = tokens(1, 40)[0].tolist(), {"max_new_tokens": 5, "eos_token_id": 1}
        prompts = [start[: draw.choice([3, 20, 40])] + tokens(1, 2)[0].tolist() for _ in range(3)]
        if hasattr(self.model.model, "_gptoss_compile"):
            return [
                x.generated_tokens for x in self.model.generate_batch(prompts, GenerationConfig(**settings)).values()
            ]
        return [
            self.model.generate(torch.tensor([x], device=DEVICE), **settings)[0, len(x) :].tolist() for x in prompts
        ]

    def wrap(self, draw):
        module = self.part(draw)
        forward = module.forward
        module.forward = lambda hidden, *args, **kwargs: forward(hidden * 0.9, *args, **kwargs)
        self.undo.append(lambda: setattr(module, "forward", forward))

    def unhook(self, draw=None):
        while self.undo:
            self.undo.pop()()

    def adapt(self, draw):
        self.unhook()
        self.adapters += 1
        experts = {"target_parameters": EXPERT_WEIGHTS} if self.adapters == 1 and draw.random() < 0.5 else {}
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, **experts)
        self.model.add_adapter(config, f"adapter{self.adapters}")

    def save_and_reload(self, draw):
        self.unhook()
        way, ours = draw.randrange(4), hasattr(self.model.model, "_gptoss_compile")
        if way == 0:
            self.model = copy.deepcopy(self.model)
        elif way == 1 and ours:
            optimize(restore(self.model))
        elif way == 2:
            torch.save(self.model.state_dict(), file := io.BytesIO())
            self.model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        elif ours and not self.adapters:
            with tempfile.TemporaryDirectory() as folder:
                self.model.save_pretrained(folder)
                self.model.config.save_pretrained(folder)
                self.model = from_pretrained(folder, device_map=self.model.device)
        self.config = self.model.config


CHECKS = [World.forward, World.generate, World.own_loop]
CHANGES = [World.edit, World.edit_experts, World.hook, World.wrap, World.unhook, World.adapt, World.crop]
OTHERS = [
    World.save_and_reload,
    World.train,
    World.patch,
    World.scale,
    World.configure,
    World.shallow_copy,
    World.batch,
]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.quick_cases(2)
def test_random_actions(seed, route, no_grad):
    chance, worlds = random.Random(seed), [World(model) for model in pair(num_hidden_layers=3)]
    actions = CHECKS * 5 + CHANGES * 2 + OTHERS * 2
    chance.shuffle(actions)
    for action in (*actions, *CHECKS):
        key, results = chance.randrange(1 << 30), []
        for world in worlds:
            torch.manual_seed(key)
            results.append(action(world, random.Random(key)))
        assert_same(*results)
        assert action not in CHECKS or not report(worlds[0].model).misses
    assert_same_cache(worlds[0].cache, worlds[1].cache)
