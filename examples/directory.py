"""An environment in which the answer takes two look-ups, and the facts are drawn anew each time a row is played.

    python examples/directory.py directory   # writes the rows, and chats for a supervised start, to that folder

The chats show how to call the tool and how to answer, but not when to stop: each follows a random number of links.
"""

import json
import random
import sys
from pathlib import Path

NAMES = ["Ada", "Ben", "Carl", "Dora", "Eve", "Finn", "Gus", "Hana", "Ivan", "Jade", "Kai", "Lena", "Max", "Nina"]
CITIES = ["Oslo", "Lima", "Cairo", "Paris", "Tokyo", "Delhi", "Rome", "Dublin", "Vienna", "Sydney", "Boston", "Madrid"]


class Directory:
    def reset(self, seed):
        rng = random.Random(seed)
        people, cities = rng.sample(NAMES, 8), rng.sample(CITIES, 8)
        self.facts = {name: (cities[i], people[(i + 1) % 8]) for i, name in enumerate(people)}
        self.person, self.answer = people[0], cities[1]
        return f"Where does {self.person}'s manager live?"

    def look_up(self, name: str) -> str:
        """Gives a person's city and manager.

        Args:
            name: The person.
        """
        if name not in self.facts:
            raise ValueError(f"There is no {name}.")
        return "City: {}. Manager: {}.".format(*self.facts[name])


def right_city(completions, environments):
    """1 if the episode ends in the right city, and nothing else."""
    pairs = zip(completions, environments, strict=True)
    return [float(messages[-1]["content"].strip(" .") == directory.answer) for messages, directory in pairs]


def demonstration(seed):
    from transformers.utils import get_json_schema

    directory, rng = Directory(), random.Random(f"links {seed}")
    messages, name = [{"role": "user", "content": directory.reset(seed)}], directory.person
    for _ in range(rng.choices([1, 2, 3], [6, 2.5, 1.5])[0]):
        call = {"type": "function", "function": {"name": "look_up", "arguments": {"name": name}}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "content": directory.look_up(name)})
        city, name = directory.facts[name]
    messages.append({"role": "assistant", "content": city})
    return {"messages": messages, "tools": [get_json_schema(directory.look_up)]}


def write(folder, chats=96, held_out=64):
    """A training row is blank but for its number, and gets a new seed each time. A held-out row has its own."""
    files = {
        "chats": [demonstration(seed) for seed in range(chats)],
        "train": [{"id": number} for number in range(1000)],
        "held-out": [{"seed": 1_000_000 + number} for number in range(held_out)],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
