"""The streams of `/v1/responses`, validated strictly by the types of OpenAI's package."""

import pydantic
from openai.types.responses import ResponseStreamEvent

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def parsed_events(text):
    """Each is named by its type, and numbered."""
    events = []
    for number, block in enumerate(text.removesuffix("\n\n").split("\n\n")):
        name, data = block.split("\n")
        event = EVENT.validate_json(data.removeprefix("data: "), strict=True)
        assert (name, event.sequence_number) == (f"event: {event.type}", number)
        events.append(event)
    return events


def kinds(events):
    """Their types, with a run of deltas as one."""
    names = [x.type.removeprefix("response.") for x in events]
    return " ".join(x for i, x in enumerate(names) if x not in names[i - 1 : i])


def without_ids(response):
    return [x.model_dump(exclude={"id", "call_id"}) for x in response.output]


TEXT_EVENTS = (
    "output_item.added content_part.added output_text.delta output_text.done content_part.done "
    "output_item.done"
)
CALL_EVENTS = (
    "output_item.added function_call_arguments.delta function_call_arguments.done output_item.done"
)
