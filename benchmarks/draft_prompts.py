"""Print the prompts of a narrow task, as JSON Lines: sums in one form of words."""

import json
import random

if __name__ == "__main__":
    rng = random.Random(0)
    for _ in range(224):
        name = rng.choice(["Anna", "Ben", "Clara", "David", "Elena", "Felix"])
        things = rng.choice(["cards", "apples", "books", "coins", "stamps", "pencils"])
        has, buys = rng.randrange(2, 50), rng.randrange(2, 20)
        prompt = f"{name} has {has} {things} and buys {buys} more. How many {things} does {name} have?"
        print(json.dumps({"prompt": prompt}))
