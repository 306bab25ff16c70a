"""An agent that knows nothing of Sapwood: it drafts an answer, and has a second chat with no history restate it."""

import re

from openai import AsyncOpenAI


async def run(row, base_url):
    async with AsyncOpenAI(base_url=base_url, api_key="unused") as client:

        async def ask(question):
            reply = await client.chat.completions.create(model="any", messages=[{"role": "user", "content": question}])
            return reply.choices[0].message.content or ""

        draft = await ask(row["question"])
        final = await ask(f"{draft}\n\nWhat is the result above? Answer with only the number.")
    return float(re.findall(r"-?\d+", final) == [row["answer"]])
