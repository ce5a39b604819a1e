"""Times an update of all weights against packing them at load, in turns, and watches memory over the updates.

python -m benchmarks.weight_updates [--model NAME] [--quantize int8] [--updates 50]

Both read the same tensors from memory. Each update is followed by a request, as in a training loop.
"""

import argparse
import statistics
import time

import psutil
from transformers import AutoModelForCausalLM

from executor import Engine, SamplingParams
from executor.backends.cpu import CpuBackend
from executor.engine.in_memory import checkpoint_in_memory

TURNS = 10  # So many of the first updates each follow a load.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize", choices=CpuBackend.quantizations)
    parser.add_argument("--updates", type=int, default=50)
    arguments = parser.parse_args()

    model, backend = AutoModelForCausalLM.from_pretrained(arguments.model), CpuBackend()
    checkpoint, loads, updates, megabytes = checkpoint_in_memory(model), [], [], []
    with Engine(checkpoint, backend=backend, quantize=arguments.quantize) as engine:
        for number in range(arguments.updates):
            if number < TURNS:
                start = time.perf_counter()
                with backend.in_use():
                    loaded = backend.load(
                        checkpoint.description, checkpoint.open_weights(), arguments.quantize
                    )
                loads.append(time.perf_counter() - start)
                del loaded
            start = time.perf_counter()
            engine.update_weights(model.state_dict())
            updates.append(time.perf_counter() - start)
            engine.generate([[number + 1] * 20], SamplingParams(max_tokens=2))
            megabytes.append(psutil.Process().memory_info().rss / 1e6)

    ratios = [update / load for update, load in zip(updates, loads, strict=False)]
    print(f"{arguments.model}, quantize={arguments.quantize}, {backend.threads} threads, {backend.isa}")
    print(f"packing at load {statistics.median(loads):.3f} s, update {statistics.median(updates):.3f} s")
    print(f"update / load: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
    print(
        f"resident MB: {megabytes[0]:.0f} after update 1, {megabytes[-1]:.0f} after update {len(updates)} "
        f"({min(megabytes):.0f} to {max(megabytes):.0f})"
    )


if __name__ == "__main__":
    main()
