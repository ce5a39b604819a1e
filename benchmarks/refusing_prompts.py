"""`python -m benchmarks.refusing_prompts` times the refusal of a huge prompt, and others waiting for it."""

import argparse
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

from executor.engine.pretrained import open_pretrained
from executor.models.tokenization import Prompt, Tokenizer, encode
from phases import InvalidInputError

UNITS = ("word ", "7", " ", "<", "\N{PARTY POPPER}", "<|im_end|>")


def is_refused(prompt: Prompt, tokenizer: Tokenizer | None, context: int) -> bool:
    with contextlib.suppress(InvalidInputError):
        return len(encode(prompt, tokenizer, context)) >= context
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--bytes", type=int, default=1_900_000)
    arguments = parser.parse_args()
    target, _, tokenizer = open_pretrained(arguments.model, None)
    print(f"{'repeated text':14} {'form':5} {'result':8} {'seconds':>8} {'longest pause':>14}")
    with ThreadPoolExecutor(1) as pool:
        for unit in UNITS:
            text = unit * (arguments.bytes // len(unit.encode()))
            prompts: dict[str, Prompt] = {"raw": text, "chat": [{"role": "user", "content": text}]}
            for form, prompt in prompts.items():
                start = last = time.perf_counter()
                refused, pause = (
                    pool.submit(is_refused, prompt, tokenizer, target.description.max_context),
                    0.0,
                )
                while last == start or not refused.done():  # This thread stands for another request's stream.
                    time.sleep(0.001)
                    now = time.perf_counter()
                    pause, last = max(pause, now - last), now
                result = "refused" if refused.result() else "fits"
                print(f"{unit!a:14} {form:5} {result:8} {last - start:8.3f} {pause:14.3f}")


if __name__ == "__main__":
    main()
