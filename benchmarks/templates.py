"""Checks the renderer against every stock chat template that TRL installs.

    python benchmarks/templates.py [--verbose] [NAME_PATTERN ...]

The oracle shares no code with the renderer. Every part of every test chat is a word of its own, so decoding
shows what was trained. Prompts and turns are compared with plain `apply_chat_template`, end tokens with a table
written from the templates' text, and masks with TRL's generation markers where a template has them.
"""

import argparse
import fnmatch
import importlib.util
import json
import re
import sys
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from sapwood.data.records import Record, RowError
from sapwood.data.templates import Renderer

# For each family: its EOS, the token that ends an answer, and those that may end a turn of tool calls.
ENDS = {
    "cohere*": ("<|END_OF_TURN_TOKEN|>",) * 2,
    "deepseek*": ("<｜end▁of▁sentence｜>",) * 2,
    "*gemma4*": ("<eos>", "<turn|>", "<|tool_response>", "<turn|>"),
    "diffusion_gemma*": ("<eos>", "<turn|>", "<|tool_response>"),
    "gemma*": ("<eos>", "<end_of_turn>"),
    "glm*": ("<|endoftext|>", "<|user|>", "<|observation|>"),
    "gptoss*": ("<|return|>", "<|return|>", "<|call|>"),
    "idefics*": ("</s>", "<end_of_utterance>"),
    "smolvlm*": ("<end_of_utterance>",) * 2,
    "inkling*": ("<|endoftext|>", "<|content_model_end_sampling|>"),
    "laguna*": ("<|endoftext|>", "</assistant>"),
    "llama*": ("<|end_of_text|>", "<|eot_id|>"),
    "llava*": ("</s>",) * 2,
    "mistral*": ("</s>",) * 2,
    "muse*": ("<|end_of_text|>", "<|eot|>"),
    "olmo3_instruct*_training": ("<|endoftext|>", "<|im_end|>"),
    "olmo*": ("<|endoftext|>",) * 2,
    "phi3*": ("<|endoftext|>", "<|end|>"),
    "phi4_mini*": ("<|endoftext|>", "<|end|>"),
    "*": ("<|endoftext|>", "<|im_end|>"),
}
# The model's config declares only EOS, unless nothing in the template could show that a token is a stop.
DECLARES_ALL = ("glm*", "laguna*")
CONTROL = re.compile(r"<\|[^<>\s]+>|<[^<>\s]+\|>|<｜[^<>\s]+｜>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</?assistant>")
MARKUP = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
THINKING = {"<think>": "</think>", "<|channel>": "<channel|>", "[THINK]": "[/THINK]"}
WORD = re.compile(r"zq[a-z]+")
THOUGHT = re.compile(r"(thought)?Thinkzq[a-z]+?over\.")
GRADES = ("exact", "seam", "fallback", "refused", "WRONG")


def says(role, word, **fields):
    return {"role": role, "content": f"Some zq{word} text." if word else "", **fields}


def answers(word, thought=None, calls=()):
    fields = {"reasoning_content": f"Think zq{thought} over."} if thought else {}
    if calls:
        functions = [{"name": "weather", "arguments": {"city": f"zq{city}"}} for city in calls]
        fields["tool_calls"] = [{"type": "function", "function": function} for function in functions]
    return says("assistant", word, **fields)


CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "zqtool", "parameters": CITY}}]
SYSTEM, ASK, AGAIN, LAST = says("system", "sys"), says("user", "ask"), says("user", "again"), says("user", "end")
ROUND = [answers("", calls=["oslo"]), says("tool", "cold"), answers("one")]
WARM = says("tool", "warm")
THOUGHTFUL_ROUND = [answers("", "plan", ["oslo"]), says("tool", "cold"), answers("one", "sum")]
INLINE = {"role": "assistant", "content": "<think>\nThink zqhmm over.\n</think>\n\nSome zqone text."}


def chat(*messages, tools=None):
    return "supervised", Record([], (list(messages),), tools=tools)


def pair(prompt, chosen, rejected, tools=None):
    return "pairs", Record(prompt, (chosen, rejected), tools=tools)


CASES = {
    "chat": chat(ASK, answers("one"), AGAIN, answers("two"), LAST, answers("three")),
    "system message": chat(SYSTEM, ASK, answers("one"), AGAIN, answers("two")),
    "pair": pair([ASK, answers("one"), AGAIN], [answers("good")], [answers("bad")]),
    "pair, several turns": pair([ASK], [answers("one"), AGAIN, answers("good")], [answers("bad")]),
    "reasoning": chat(ASK, answers("one", "hmm"), AGAIN, answers("two", "aha")),
    "reasoning in the content": chat(ASK, INLINE, AGAIN, answers("two")),
    "tools": chat(SYSTEM, ASK, *ROUND, AGAIN, answers("two"), tools=TOOLS),
    "tools, pair": pair([ASK], ROUND, [answers("", calls=["rome"])], TOOLS),
    "tools, two rounds": chat(ASK, *ROUND[:2], answers("", calls=["rome"]), WARM, ROUND[2], tools=TOOLS),
    "tools, reasoning": chat(ASK, *THOUGHTFUL_ROUND, tools=TOOLS),
    "tools, two calls at once": chat(ASK, answers("", calls=["oslo", "rome"]), ROUND[1], WARM, ROUND[2], tools=TOOLS),
    "tools, text beside a call": chat(ASK, answers("wait", calls=["oslo"]), *ROUND[1:], tools=TOOLS),
}


class Wrong(Exception):
    pass


def require(condition, fault):
    if not condition:
        raise Wrong(fault)


def words(value):
    return WORD.findall(str(value))


def build_tokenizer(source, eos, ends, sentencepiece):
    """A small tokenizer that has the template's control tokens, either byte-level or like SentencePiece."""
    core = Tokenizer(models.BPE(byte_fallback=sentencepiece))
    if sentencepiece:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse()])
        alphabet = [*map(chr, range(9, 127)), *source]
    else:
        split = pre_tokenizers.Split(Regex(r"\s*\n+| ?\w+| ?[^\s\w]+|\s+"), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        core.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
        core.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=330, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator(["Some text.\n\nThink it over: user assistant model, Some text.\n\n"] * 4, trainer)
    roles = [f"<|{role}|>" for role in ("system", "user", "assistant")] if "'<|' +" in source else []
    controls = sorted({*CONTROL.findall(source), *roles, *ends})
    # DeepSeek's turn markers, like everyone's markup tags, are added to the vocabulary without being special.
    ordinary = [token for token in controls if "｜" in token and token != eos]
    core.add_special_tokens(["<s>", eos, *(token for token in controls if token not in ordinary)])
    core.add_tokens([AddedToken(token, normalized=False) for token in (*ordinary, *MARKUP)])
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", core.token_to_id("<s>"))])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token=eos, chat_template=source)


@dataclass
class Oracle:
    """Judges one rendered row."""

    renderer: Renderer
    stock: PreTrainedTokenizerFast
    answer_end: str
    call_ends: tuple[str, ...]
    record: Record
    warnings: tuple[str, ...]

    def judge(self, kind, tree):
        """The row's grade: that of its least exact turn."""
        grades = ["fallback"] if self.warnings else []
        groups = [tree.branches] if kind == "supervised" else [[branch] for branch in tree.branches]
        for completion, branches in zip(self.record.completions, groups, strict=True):
            messages = [*self.record.prompt, *completion]
            turns = [i for i in range(len(self.record.prompt), len(messages)) if messages[i]["role"] == "assistant"]
            spans = [span for branch in branches for span in self.spans(branch)]
            require(len(spans) == len(turns), f"{len(spans)} trained spans for {len(turns)} turns")
            for index in turns:
                own = sorted(words(messages[index]))
                found = [span for span in spans if sorted(words(self.decode(span[1]))) == own]
                require(len(found) == 1, f"message {index + 1} is not trained once, whole and alone")
                self.check_turn(messages[:index], messages[index], *found[0])
                is_later = kind != "supervised" and index != turns[0]
                if not (is_later and self.warned("one sequence")):
                    grades.append(self.compare(messages[:index], messages[index], *found[0], is_later))
        return max(grades, key=GRADES.index)

    def spans(self, branch):
        """Each trained stretch of a branch, with all that precedes it."""
        require(branch.trained[-1], "a branch goes on after its last trained token")
        ids, start = branch.ids.tolist(), 0
        for trained, flags in groupby(branch.trained):
            end = start + len(list(flags))
            if trained:
                yield ids[:start], ids[start:end]
            start = end

    def check_turn(self, context, message, prompt, completion):
        """What must hold of any turn, whatever the template."""
        text, said = self.decode(prompt), self.decode(completion)
        needed = [m.get("tool_calls") or m["content"].rpartition("</think>")[2] for m in context]
        require(set(words([needed, self.record.tools])) <= set(words(text)), "the prompt lacks part of the chat")
        require(text.count("<s>") <= 1, "two BOS tokens")
        ends = self.call_ends if "tool_calls" in message else (self.answer_end,)
        end = self.stock.convert_ids_to_tokens(completion[-1])
        require(end in ends, f"a turn ends in {end}")
        stops = [i in self.renderer.stop_ids for i in completion]
        require(stops[-1] and sum(stops) == 1, "the sampler would not stop where the turn ends")
        turn = text[text.rfind(words(context[-1])[-1]) :] + said
        for opening, closing in THINKING.items():
            require(turn.count(opening) <= turn.count(closing) <= 1, f"reasoning tags do not pair up: {turn!r}")
        require(words(said)[0] in words(message.get("reasoning_content", said)), "reasoning does not come first")

    def compare(self, context, message, prompt, completion, is_later):
        """Compares a turn with what plain transformers makes of the same chat."""
        served = [ids for ids, _ in self.plain(context, prompt=True)]
        if prompt not in served:
            # In one sequence, an earlier turn keeps the ids that the model would have sampled.
            require(is_later and self.decode(prompt) in map(self.decode, served), "the prompt is not the served one")
            return "seam"
        wholes = self.plain([*context, message], prompt=False)
        for whole, spelling in wholes:
            # GLM's end token is the next turn's first, so the finished chat does not have it.
            if whole[: len(prompt + completion)] == prompt + completion or whole == prompt + completion[:-1]:
                self.check_markers(spelling, len(prompt), len(prompt + completion))
                return "exact"
        body = THOUGHT.sub("", self.bare(self.decode(completion[:-1])))
        texts = [THOUGHT.sub("", self.bare(self.decode(whole))) for whole, _ in wholes]
        require(any(body in text for text in texts), f"{self.decode(completion)!r} is not the template's")
        return "seam"

    def plain(self, messages, prompt):
        """The ids that plain transformers gives, for each way in which a server might hand the chat over."""
        spellings = [messages]
        for respell in (self.with_field, self.inlined, self.thoughtless):
            if (spelling := [respell(message) for message in messages]) not in spellings:
                spellings.append(spelling)
        options = {}
        if switch := re.search(r"rendered with (\w+)=(\S+),", " ".join(self.warnings)):
            options[switch[1]] = json.loads(switch[2])
        results = []
        for spelling in spellings:
            with suppress(Exception):
                results.append((self.apply(self.renderer.tokenizer, spelling, prompt, options)["input_ids"], spelling))
        if not self.record.tools and not self.warnings:
            self.check_unchanged(messages, prompt, results[0][0])
        return results

    def apply(self, tokenizer, messages, prompt, options):
        return tokenizer.apply_chat_template(
            messages, tools=self.record.tools, add_generation_prompt=prompt, return_dict=True, **options
        )

    def check_unchanged(self, messages, prompt, saved):
        """Where no fallback was announced, the saved template must agree with the stock one."""
        parts = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages]
        for spelling in (messages, parts):
            with suppress(Exception):
                if self.apply(self.stock, spelling, prompt, {})["input_ids"] == saved:
                    return
        raise Wrong("the saved template differs from the stock one")

    def check_markers(self, messages, start, end):
        """TRL's training templates mark the assistant's text, sometimes with its header or a newline."""
        if not re.search(r"\{%-? *generation", self.stock.chat_template) or self.warnings:
            return
        marked = self.apply(self.renderer.tokenizer, messages, False, {"return_assistant_tokens_mask": True})
        ours = marked["input_ids"][start:end]
        theirs = [i for i, flag in zip(ours, marked["assistant_masks"][start:end], strict=True) if flag]
        require(words(self.decode(ours)) == words(self.decode(theirs)), "TRL's markers disagree")

    def with_field(self, message):
        thought, closed, answer = message["content"].removeprefix("<think>").rpartition("</think>")
        return {**message, "content": answer.strip(), "reasoning_content": thought.strip()} if closed else message

    def inlined(self, message):
        if "reasoning_content" not in message:
            return message
        rest = {key: value for key, value in message.items() if key != "reasoning_content"}
        return {**rest, "content": f"<think>\n{message['reasoning_content']}\n</think>\n\n{message['content']}"}

    def thoughtless(self, message):
        return {key: value for key, value in self.with_field(message).items() if key != "reasoning_content"}

    def warned(self, phrase):
        return any(phrase in warning for warning in self.warnings)

    def decode(self, ids):
        return self.stock.backend_tokenizer.decode(ids, skip_special_tokens=False)

    def bare(self, text):
        tags = "|".join(re.escape(tag) for tags in THINKING.items() for tag in tags)
        return re.sub(rf"{tags}|\s", "", text)


def load_template(path, sentencepiece):
    """A tokenizer for the template, its renderer, and the tokens that may end its turns."""
    eos, answer_end, *call_ends = next(ends for family, ends in ENDS.items() if fnmatch.fnmatch(path.stem, family))
    tokenizer = build_tokenizer(path.read_text(encoding="utf-8"), eos, [answer_end, *call_ends], sentencepiece)
    declares_all = any(fnmatch.fnmatch(path.stem, family) for family in DECLARES_ALL)
    declared = [eos, answer_end, *call_ends] if declares_all else [eos]
    return tokenizer, Renderer(tokenizer, stop_ids=tokenizer.convert_tokens_to_ids(declared)), (answer_end, *call_ends)


def check_template(path, sentencepiece):
    """Yields each case's name, with its grade and the reason for it."""
    tokenizer, renderer, (answer_end, *call_ends) = load_template(path, sentencepiece)
    for name, (kind, record) in CASES.items():
        (result,) = renderer.render([record], kind, max_length=10**6, truncation="drop")
        if isinstance(result, RowError):
            yield name, ("refused", re.sub(r" in message \d+|\. (Change|Move|Remove) .*", "", str(result)))
            continue
        oracle = Oracle(renderer, tokenizer, answer_end, tuple(call_ends or [answer_end]), record, result.warnings)
        try:
            require(result.tree, result.reason)
            yield name, (oracle.judge(kind, result.tree), " ".join(result.warnings))
        except Wrong as fault:
            yield name, ("WRONG", str(fault))


def report(results, verbose):
    print(f"{len(results)} templates\n\n| Case | {' | '.join(GRADES)} |\n|---|{'--:|' * len(GRADES)}")
    for case in CASES:
        counts = Counter(cases[case][0] for cases in results.values())
        print(f"| {case} | {' | '.join(str(counts[grade]) for grade in GRADES)} |")
    worst = Counter(max((grade for grade, _ in cases.values()), key=GRADES.index) for cases in results.values())
    print(f"| worst of all cases | {' | '.join(str(worst[grade]) for grade in GRADES)} |")
    groups = defaultdict(list)
    for template, cases in results.items():
        for case, (grade, why) in cases.items():
            if grade in ("refused", "WRONG") or (verbose and grade != "exact"):
                groups[grade, case, why].append(template)
    for (grade, case, why), templates in sorted(groups.items()):
        print(f"\n{grade}, {case}: {why}\n    {len(templates)}: {', '.join(templates)}")
    return worst["WRONG"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=["*"], help="templates to check, such as 'qwen3*'")
    parser.add_argument("--verbose", action="store_true", help="list every case that is not exact")
    arguments = parser.parse_args()
    if (trl := importlib.util.find_spec("trl")) is None:
        sys.exit("This check reads TRL's templates. Install them with: pip install '.[benchmark]'")
    results = {}
    for path in sorted(Path(trl.origin).with_name("chat_templates").glob("*.jinja")):
        if any(fnmatch.fnmatch(path.stem, pattern) for pattern in arguments.patterns):
            cases = dict(check_template(path, sentencepiece=False))
            # This tokenizer merges across every seam that it can, so only its failures are of interest.
            harder = check_template(path, sentencepiece=True)
            results[path.stem] = cases | {case: result for case, result in harder if result[0] in GRADES[-2:]}
    sys.exit(1 if report(results, arguments.verbose) else 0)


if __name__ == "__main__":
    main()
