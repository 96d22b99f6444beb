"""Whether a chat model calls a tool when it should, and answers in words when it has the result.

    python benchmarks/tool_choice.py MODEL

The questions are model-written, and the prompt for templates without tools was tuned on others.
"""

import argparse

import keras_xformer as kx


def tool(name, description, /, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"properties": properties, "required": [*types], "type": "object"}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


# Each has its tools, the questions that need the first with its results, and those that need none.
CASES = [
    (
        [tool("forecast", "Gives tomorrow's forecast for a place.", place="string")],
        {
            "What is the forecast for Lisbon?": "Cloudy, 18 degrees.",
            "Will it snow in Denver tomorrow?": '{"snow_cm": 4}',
            "Get me tomorrow's weather in Seoul.": "windy",
        },
        ["Good evening!", "Who discovered penicillin?", "Write a rhyme about the sea."],
    ),
    (
        [tool("divide", "Divide one number by another.", a="number", b="number")],
        {"What is 91 divided by 7?": "13", "Divide 144 by 12.": "12", "Work out 1000 / 8.": "125"},
        ["What can you do?", "Describe an elephant.", "Which planet is the largest?"],
    ),
    (
        [tool("flight_status", "Check whether a flight is on time.", flight="string")],
        {
            "Is flight LH400 on time?": "Delayed by 20 minutes.",
            "Check flight BA12.": "on time",
            "What is the status of UA9?": '{"status": "cancelled"}',
        },
        ["That is all, thanks.", "How do bees make honey?", "Suggest a name for a dog."],
    ),
    (
        [
            tool("play_song", "Play a song.", title="string"),
            tool("send_message", "Send a text message.", to="string", text="string"),
        ],
        {"Play Yesterday.": "playing", "Put on the song Hello.": "ok", "Can you play Help?": "ok"},
        ["Hey there", "What is an adjective?", "List the days of the week."],
    ),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    model = kx.load(parser.parse_args().model, threads=1)
    called, answered, left = [], [], []
    for tools, results, others in CASES:
        for question, result in results.items():
            messages = [{"role": "user", "content": question}]
            reply = model.chat(messages, tools=tools, max_new_tokens=48)
            calls = reply.tool_calls
            called.append([call.name for call in calls] == [tools[0]["function"]["name"]])
            if called[-1]:
                given = {"role": "tool", "tool_call_id": calls[0].id, "content": result}
                last = model.chat([*messages, reply.message, given], tools=tools, max_new_tokens=24)
                answered.append(not last.tool_calls and "<tool" not in last)
        left += [not model.chat(x, tools=tools, max_new_tokens=24).tool_calls for x in others]
    for what, rights in {
        "Calls the tool that a question needs": called,
        "Then answers in words": answered,
        "Calls none where none is needed": left,
    }.items():
        print(f"{what}: {sum(rights)} of {len(rights)}")


if __name__ == "__main__":
    main()
