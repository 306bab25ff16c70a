"""Any task of reasoning-gym, which makes a new problem from each seed and scores an answer to it."""

import reasoning_gym


class ReasoningGym:
    def reset(self, task, seed, options=None):
        self.problems = reasoning_gym.create_dataset(task, size=1, seed=seed, **(options or {}))
        self.problem = self.problems[0]
        return self.problem["question"] + "\nGive the answer alone on your last line."

    def step(self, text):
        answer = text.strip().rpartition("\n")[2]
        return None, self.problems.score_answer(answer, self.problem), True
