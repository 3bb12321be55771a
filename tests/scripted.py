"""An engine with made-up replies, in place of the decoder. As a program, it runs the script on that."""

import sys
import time
from pathlib import Path

import self_consistency as sc


class Scripted:
    in_lockstep, refused, identity, batch_size = True, (), {}, 1
    requests, prompts = [], []

    def __init__(self, settings, runtime, prompts, date):
        self.settings, Scripted.prompts = settings, prompts

    def describe(self, samples):
        return {"device": "script"}

    def doubt_about(self, run):
        return None

    def generate(self, queue, tick, until=None):
        while queue:
            while len(self.requests) >= 6 and Path("hold").exists():
                time.sleep(0.01)
            self.requests.append(request := queue.popleft())
            seed = request.random(0).integers(2**31)
            time.sleep(0.0002)
            yield request, sc.Completion(f"考え {seed}\n#### {(18, 18, 3, 7)[seed % 4]}", 10, -1.0)


if __name__ == "__main__":
    sc.Decoder, sc.ADDONS = Scripted, sc.Addons()
    sys.exit(sc.main())
