"""The 21 prompts on which speculation and the server are timed. They were written for fewbits."""

_FUNCTION = """def mean(values):
    total = 0
    for v in values:
        total += v
    if len(values) == 0:
        raise ValueError("no values")
    return total / len(values)
"""
_CLASS = """class Stack:
    def __init__(self):
        self.items = []

    def push(self, item):
        self.items.append(item)

    def pop(self):
        return self.items.pop()
"""
_LETTER = (
    "Dear Ms Ortega, I am writting to let you know that the heating in our flat has not worked "
    "since Monday. We have tryed resetting the boiler twice, and the radiators are still cold. "
    "Could you please send someone to look at it before the weekend?"
)
_NOTICE = (
    "The library opens at nine on weekdays and at ten on Saturdays. Members may borrow up to "
    "twelve books for three weeks, and may renew each of them twice unless another reader has "
    "asked for it. Children under eight must come with an adult."
)
_RECORDS = (
    '[{"name": "bolt", "count": 40, "shelf": "A2"}, {"name": "washer", "count": 15, "shelf": '
    '"B1"}, {"name": "hinge", "count": 6, "shelf": "C4"}]'
)

PROMPTS = {
    "chat": [
        "Why is the sky red at sunset?",
        "Plan two days in Lisbon for someone who hates museums.",
        "What is the difference between a stock and a bond?",
        "Tell me a bedtime story about a lighthouse.",
        "Explain how vaccines work to a ten-year-old.",
        "What should I check before buying a used car?",
        "Make the case for and against a four-day week.",
    ],
    "code": [
        "Write a Python function that merges two sorted lists.",
        "Write a binary search in C.",
        "Write a SQL query for the five customers who spent most last year.",
        "Write a JavaScript function that debounces another.",
        "Write a Python class for a queue with a fixed size.",
        "Write a bash script that counts the lines of every .txt file in a folder.",
        "Write pytest tests for a function that parses dates.",
    ],
    "editing": [
        f"Rename v to value in this code, and give the whole code.\n\n{_FUNCTION}",
        f"Add type annotations to this code, and give the whole code.\n\n{_FUNCTION}",
        f"Add a peek method to this class, and give the whole class.\n\n{_CLASS}",
        f"Correct the spelling of this letter, and change nothing else.\n\n{_LETTER}",
        f"Quote this notice word for word.\n\n{_NOTICE}",
        f"Rewrite this notice with fifteen books instead of twelve.\n\n{_NOTICE}",
        f"Change the count of washers to 20, and give the whole JSON.\n\n{_RECORDS}",
    ],
}
