"""`python -m benchmarks.lm_eval_scores` has lm-eval score a model through our server and transformers.

The three small tasks below cover its three kinds of request: a continuation's likelihood, a whole text's, and
generation. It needs the `clients` extra.
"""

import argparse
import json
import sys
from typing import Any

import datasets
import lm_eval
from lm_eval.tasks import TaskManager

from benchmarks.server import serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# These are nats, for a whole continuation or text. Transformers and `reference` compute in float32, and
# `cpu` keeps its KV in bfloat16.
TOLERANCES = {"reference": 0.001, "cpu": 0.1}

# The first ending is the right one.
SENTENCES = [
    ("The capital of Italy is", ["Rome", "Milan", "Madrid"]),
    ("A week has", ["seven days", "nine days", "twelve hours"]),
    ("Bees make", ["honey", "milk", "paper"]),
    ("When water freezes, it turns into", ["ice", "steam", "sand"]),
    ("The opposite of narrow is", ["wide", "thin", "short"]),
    ("17 plus 26 equals", ["43", "33", "41"]),
    ("A spider has", ["eight legs", "six legs", "four wings"]),
    ("In French, a coffee house is a", ["café", "château", "forêt"]),
    ("In Python, a function is defined with the keyword", ["def", "func", "lambda"]),
    ("The planet nearest to the Sun is", ["Mercury", "Venus", "Mars"]),
    ("Tom is taller than Ann, so Ann is", ["shorter than Tom", "taller than Tom", "as tall as Tom"]),
    ("The month before March is", ["February", "April", "January"]),
]


def tasks() -> list[dict[str, Any]]:
    def task(name: str, kind: str, metric: str, **fields: Any) -> dict[str, Any]:
        rows = [{"start": start, "endings": endings} for start, endings in SENTENCES]
        return {
            "task": name,
            "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rows)},
            "test_split": "test",
            "output_type": kind,
            "doc_to_text": "{{start}}",
            "metric_list": [{"metric": metric}],
        } | fields

    whole, until = "{{start}} {{endings[0]}}.", {"until": [".", ",", "\n"], "max_gen_toks": 6}
    return [
        task("choose", "multiple_choice", "acc", doc_to_choice="endings", doc_to_target=0),
        task("read", "loglikelihood_rolling", "bits_per_byte", doc_to_text="", doc_to_target=whole),
        task(
            "write", "generate_until", "exact_match", doc_to_target=" {{endings[0]}}", generation_kwargs=until
        ),
    ]


def evaluate(backend: str, **options: Any) -> tuple[dict[str, float], list[Any]]:
    """Return each task's score, and every likelihood, verdict of greediness and text that went into it."""
    manager = TaskManager(include_defaults=False)
    run = lm_eval.simple_evaluate(
        backend, options, tasks(), task_manager=manager, bootstrap_iters=0, device="cpu"
    )
    scores, answers = dict[str, float](), list[Any]()
    for task in tasks():
        name, metric = task["task"], task["metric_list"][0]["metric"]
        scores[metric] = float(run["results"][name][f"{metric},none"])
        for answer in (answer for sample in run["samples"][name] for answer in sample["filtered_resps"]):
            answers += answer if isinstance(answer, list | tuple) else [answer]
    return scores, answers


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `specphase serve`.")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--backend", choices=TOLERANCES, default="cpu")
    arguments, options = parser.parse_known_args()
    options += ["--backend", arguments.backend]
    with serving("--model", arguments.model, *options, api_key=None) as server:
        url = f"{server.url}/completions"
        scores, answers = evaluate("local-completions", model=arguments.model, base_url=url, batch_size=4)
    their_scores, their_answers = evaluate("hf", pretrained=arguments.model, dtype="float32", batch_size=4)
    pairs = list(zip(answers, their_answers, strict=True))
    gap = max(abs(ours - theirs) for ours, theirs in pairs if isinstance(theirs, float))
    unequal = [[ours, theirs] for ours, theirs in pairs if not isinstance(theirs, float) and ours != theirs]
    passed = gap <= TOLERANCES[arguments.backend] and not unequal
    report = {"server": scores, "transformers": their_scores, "answers": len(pairs), "largest_gap": gap}
    print(json.dumps(report | {"unequal": unequal, "passed": passed}))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
