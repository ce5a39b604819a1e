"""A host's own loop: requests join and leave between any two steps."""

import sys

from executor import Engine, Result, SamplingParams


def run(engine: Engine) -> dict[str, Result]:
    names = {engine.submit("Once upon a time", SamplingParams(max_tokens=500, ignore_eos=True)): "story"}
    results: dict[str, Result] = {}
    while engine.busy:
        for event in engine.step():
            if len(names) == 1:  # The story has begun; a question joins its batch.
                names[engine.submit("Paris is the capital of", SamplingParams(max_tokens=4))] = "question"
            if event.result is not None:
                results[names[event.request_id]] = event.result
                for request in names:
                    engine.abort(request)
    return results


if __name__ == "__main__":
    with Engine.from_pretrained(sys.argv[1], draft="lookup") as opened:
        for name, result in run(opened).items():
            print(f"{name} ({result.finish_reason}):{result.text}")
