"""Records transformers' assisted generation as a trace, through hooks alone, and checks it.

python examples/trace_transformers.py "Name three rivers." --trace assisted.jsonl
"""

import json
import time
from pathlib import Path
from typing import Any, TextIO

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer, Cache

from phases.check.trace import check_trace

# transformers drafts before the target has seen the prompt, and verifies that draft in the prompt's forward.
TRANSITIONS = {
    "DRAFT_EXTEND": ["DRAFT", "EXTEND", "VERIFY"],
    "DRAFT": ["DRAFT", "EXTEND", "VERIFY"],
    "EXTEND": ["DRAFT_EXTEND", "DECODE"],
    "VERIFY": ["DRAFT_EXTEND", "DECODE"],
    "DECODE": [],
}


class Recorder:
    """Writes a line for each forward. As `generate`'s streamer, it also learns what was committed."""

    def __init__(self, file: TextIO) -> None:
        self.file = file
        self.committed = 0
        self.drafted = 0  # Each forward of the drafter yields one draft token.
        self.began = 0.0
        self.unpicked: dict[str, Any] | None = None  # A target forward, until its tokens are streamed.

    def write(self, record: dict[str, Any]) -> None:
        print(json.dumps(record), file=self.file)

    def before_forward(self, *_: object) -> None:
        self.began = time.perf_counter()

    def after_drafter(self, _model: object, _args: object, inputs: dict[str, Any], output: Any) -> None:
        step = self._measure(inputs, output) | {"model": "draft", "phase": "DRAFT_EXTEND"}
        if self.drafted:
            # The drafter's cache must cover every token before the one that it is given.
            due = self.committed + self.drafted - 1
            step |= {"phase": "DRAFT", "drafter_lens": step["starts"], "starts": [due]}
        self.drafted += 1
        self.write(step)

    def after_target(self, _model: object, _args: object, inputs: dict[str, Any], output: Any) -> None:
        step = self._measure(inputs, output) | {"model": "target"}
        step["phase"] = "EXTEND" if step["starts"] == [0] else "VERIFY" if self.drafted else "DECODE"
        if step["phase"] != "EXTEND":
            step["buffers"] = {"tokens": step["rows"], "logits": list(output.logits[0].shape)}
        # One length as counted here, and one as transformers works it out.
        step |= {"draft_lens": [self.drafted], "runtime_draft_len": output.logits.shape[1] - 1}
        self.unpicked, self.drafted = step, 0

    def put(self, tokens: torch.Tensor) -> None:
        """Gets the prompt, and then the tokens of each target forward."""
        count = tokens.numel()
        self.committed += count
        if self.unpicked:
            self.write(self.unpicked | {"picked": [count], "accepted": [list(range(count - 1))]})
            self.unpicked = None

    def end(self) -> None:
        self.file.flush()

    def _measure(self, inputs: dict[str, Any], output: Any) -> dict[str, Any]:
        rows = inputs["input_ids"].shape[1]
        cache = next(value for value in output.values() if isinstance(value, Cache))
        return {
            "requests": [0],
            "starts": [int(cache.get_seq_length()) - rows],
            "rows": [rows],
            "time": self.began,
            "seconds": time.perf_counter() - self.began,
        }


def generate_traced(target: Any, drafter: Any, prompt: torch.Tensor, file: TextIO, **options: Any) -> Any:
    """`target.generate` for one prompt of shape [1, tokens], with `drafter` as its assistant."""
    recorder = Recorder(file)
    recorder.write(
        {
            "specphase_trace": 1,
            "engine": "transformers",
            "transitions": TRANSITIONS,
            "sizes": {"vocab_size": target.config.vocab_size},
            "max_context": target.config.max_position_embeddings,
        }
    )
    with (
        target.register_forward_pre_hook(recorder.before_forward),
        drafter.register_forward_pre_hook(recorder.before_forward),
        target.register_forward_hook(recorder.after_target, with_kwargs=True),
        drafter.register_forward_hook(recorder.after_drafter, with_kwargs=True),
    ):
        mask = torch.ones_like(prompt)
        return target.generate(
            prompt, attention_mask=mask, assistant_model=drafter, streamer=recorder, **options
        )


def main(
    prompt: str,
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    draft: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    max_tokens: int = 32,
    trace: Path = Path("assisted.jsonl"),
) -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(model)
    target, drafter = (AutoModelForCausalLM.from_pretrained(name) for name in (model, draft))
    chat = [{"role": "user", "content": prompt}]
    tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    with trace.open("w", encoding="utf-8") as file:
        output = generate_traced(target, drafter, tokens, file, max_new_tokens=max_tokens, do_sample=False)
    print(tokenizer.decode(output[0, tokens.shape[1] :], skip_special_tokens=True), end="\n\n")
    report = check_trace(trace)
    print(report)
    raise typer.Exit(0 if report.ok else 1)


if __name__ == "__main__":
    typer.run(main)
