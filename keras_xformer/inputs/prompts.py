"""Putting a sentence encoder's prompt before a text."""

# E5's model card has its users write these themselves, so a text may have one already.
E5_PROMPTS = {"query": "query: ", "passage": "passage: "}
# That of E5's instruction-tuned models, whose task only the user knows.
INSTRUCTION = "Instruct: {task}\nQuery: "


def prompted(prompt: str, text: str) -> str:
    """The text that the model reads."""
    if prompt == INSTRUCTION:
        if text.startswith("Instruct: "):
            return text
        raise ValueError(
            "This model needs an instruction before each query. Set `query_prompt` to "
            f"{INSTRUCTION!r}, with a sentence that describes your search in place of {{task}}."
        )
    marks = tuple(E5_PROMPTS.values())
    return text if prompt in marks and text.startswith(marks) else prompt + text
