"""A small job for the decoder, called directly."""

from collections import deque

import self_consistency as sc

PROMPTS = ["one 1", "one 22 tenses in a season 3456", "one", "one 987 stones"]
REQUESTS = [sc.Request(problem, sample) for problem in range(4) for sample in (None, 0, 1, 2, 3)]


def decoder(folder, batch_size=8, prompts=PROMPTS, **settings):
    settings = sc.Settings(folder, **{"max_tokens": 70, **settings})
    return sc.Decoder(settings, sc.Runtime(batch_size), prompts)


def complete(decoder, requests=REQUESTS):
    return dict(decoder.generate(deque(requests), lambda tokens: None))
