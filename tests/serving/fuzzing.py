"""Requests that are a few edits away from good ones."""

import copy

KEYS = """
$ref additionalProperties allOf anyOf arguments builtin_tools const content default enum eos_token_id format id input
items logit_bias echo ignore_eos logprobs min_tokens n
cache_salt max_tokens min_new_tokens min_p model_identity multipleOf name namespace no_repeat_ngram_size oneOf
pattern phase previous_response_id properties reasoning_effort repetition_penalty required role seed stop strict
temperature tool_choice tools top_k top_p truncation type typical_p
""".split()  # noqa: SIM905
VALUES = [
    None, True, False, 0, 1, -1, 2, 0.5, 1e-300, 1e300, 2**63, 10**30, "", "a", "#", "#/properties", "\0", "\ud800",
    "<|end|>", "\ufdd0", "auto", "required", "none", "object", "array", "custom", "namespace", "item_reference", "tool",
    [], [[]], [None], [1], ["a"], [{}], {}, {"1": 100}, {"$ref": "#"}, {"type": "function"}, {"type": []},
]  # fmt: skip


def _nests(value):
    if isinstance(value, dict | list):
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from _nests(item)


def mutated(body, draw):
    body = copy.deepcopy(body)
    for _ in range(draw.randint(1, 2)):
        nests = list(_nests(body))
        nest, value = draw.choice(nests), copy.deepcopy(draw.choice(VALUES if draw.random() < 0.85 else nests))
        keys, chance = list(nest if isinstance(nest, dict) else range(len(nest))), draw.random()
        if keys and chance < 0.15:
            del nest[draw.choice(keys)]
        elif keys and chance < 0.65:
            nest[draw.choice(keys)] = value
        elif isinstance(nest, dict):
            nest[draw.choice(KEYS)] = value
        else:
            nest.append(value)
    return body
