"""Tunes a teacher to rewrite dates, and has it teach a smaller student: by its text, and by on-policy distillation.

    python benchmarks/distillation.py

It prints each model's share of exact greedy answers on held-out dates. The prompt does not say which form is wanted.
The student never sees a right answer, and each way of teaching it gets the same seconds of steps. The time that
the teacher takes to write the text for SFT is not counted against that.
"""

import argparse
import datetime
import random
import tempfile
import time

import sapwood

BATCH, NEW_TOKENS = 8, 14
FORMS = ("{0:%B} {0.day}, {0.year}", "{0.day} {0:%b} {0.year}", "{0:%a}, {0:%B} {0.day} of {0.year}")


def make_rows(count):
    rng = random.Random(0)
    days = [datetime.date(1950, 1, 1) + datetime.timedelta(day) for day in rng.sample(range(30000), count)]
    return [{"question": f"File under {rng.choice(FORMS).format(day)}", "answer": f"{day:%Y/%d/%m}"} for day in days]


def prompts(rows):
    return [{"question": row["question"]} for row in rows]


def answers(model, rows):
    settings = {"model": str(model), "data": prompts(rows), "rollout.max_new_tokens": NEW_TOKENS}
    return [line["text"] for line in sapwood.generate(settings)]


def train(settings, seconds=None):
    """Returns the run, and its steps' count and time. With `seconds`, it stops once they have taken that long."""
    steps = []

    def is_over(line):
        steps.append(line["seconds"])
        return seconds is not None and sum(steps) >= seconds

    common = {"train.batch_size": BATCH, "train.checkpoint_every": None, "log.samples": 0}
    run = sapwood.train(common | settings, callbacks=[is_over])
    return run.output, f"{len(steps)} steps, {sum(steps):.0f} s"


def trial(options, folder):
    rows = make_rows(options.held_out + BATCH * options.teacher_steps + options.prompts)
    held_out, labelled, unlabelled = (
        rows[: options.held_out],
        rows[options.held_out : -options.prompts],
        rows[-options.prompts :],
    )

    def report(name, model, cost=""):
        right = sum(text == row["answer"] for text, row in zip(answers(model, held_out), held_out, strict=True))
        print(f"{name:42}{right:4} of {len(held_out)}   {cost}", flush=True)
        return right

    tuning = {"method": "sft", "model": options.teacher, "adapter": "lora", "data": labelled}
    tuned, cost = train(tuning | {"output": f"{folder}/tuned"})
    sapwood.export(tuned, teacher := f"{folder}/teacher")
    best, start = report("The teacher", teacher, cost), report("The student before", options.student)

    started = time.perf_counter()
    texts = [row | {"answer": text} for row, text in zip(unlabelled, answers(teacher, unlabelled), strict=True)]
    print(f"The teacher wrote {len(texts)} answers in {time.perf_counter() - started:.0f} s.", flush=True)
    student = {"model": options.student, "train.steps": 10_000, "train.schedule": "constant"}
    student["train.learning_rate"] = options.rate
    ways = {"SFT on the teacher's text": {"method": "sft", "data": texts}}
    for divergence in options.divergences:
        ways[f"on-policy distillation, {divergence}"] = {
            "method": {"name": "distill", "teacher": teacher, "divergence": divergence},
            "data": prompts(unlabelled),
            "rollout.max_new_tokens": NEW_TOKENS,
        }
    for index, (name, way) in enumerate(ways.items()):
        right = report(f"After {name}", *train(student | way | {"output": f"{folder}/{index}"}, options.seconds))
        if best > start:
            print(f"That closes {(right - start) / (best - start):.0%} of the gap to the teacher.", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--teacher-steps", type=int, default=60)
    parser.add_argument("--prompts", type=int, default=512, help="that the student learns from")
    parser.add_argument("--held-out", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=180, help="of steps, for each way of teaching")
    parser.add_argument("--rate", type=float, default=1e-4, help="the student's learning rate, in both ways")
    parser.add_argument("--divergences", nargs="+", default=["reverse_kl", "forward_kl"], help="a run for each")
    with tempfile.TemporaryDirectory() as scratch:
        trial(parser.parse_args(), scratch)
