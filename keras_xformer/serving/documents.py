"""`/v1/translate_document`."""

import functools
import json
from typing import Any

from keras_xformer.serving.errors import ApiError
from keras_xformer.serving.predictions import check_options
from keras_xformer.serving.schemas import DocumentRequest
from keras_xformer.serving.service import Service
from keras_xformer.tasks.searching import cut_notice
from keras_xformer.tasks.translating import AS_THEY_ARE


async def translate_document(service: Service, body: DocumentRequest) -> dict[str, Any]:
    """A document, translated with its layout and markup intact."""
    with service.admitted(body.model, lambda served: bool(served.task.document_formats)) as served:
        model, options = served.model, body.options.model_dump(exclude_none=True)
        service.check_size([body.text], "text")
        check_options(service, served, options)
        if "num_return_sequences" in options:
            message = "A document has one translation."
            raise ApiError(400, message, "options.num_return_sequences", "unsupported_parameter")
        is_seeded = served.task.is_seeded(model, options)

        def answer(texts: list[str], earlier: int) -> list[Any]:
            numbering = {"first_row": earlier} if is_seeded else {}
            size = service.settings.batch_size
            own = options | numbering | AS_THEY_ARE
            return list(model.translate(texts, batch_size=size, return_scores=True, **own))

        key = object() if is_seeded else json.dumps(["document", options])
        language = body.language or options.get("source_language")
        on_thread = functools.partial(served.batcher.workers.call, len(body.text))
        job = await on_thread(lambda: model.document_job(body.text, body.format, language))
        cut = 0
        while texts := await on_thread(job.needed):
            found = await served.batcher.run(key, answer, texts)
            cut += sum(x.finish_reason == "length" for x in found)
            await on_thread(functools.partial(job.give, texts, [x.text for x in found]))
        text, notices = await on_thread(job.result)
        notices += [cut_notice(cut)] if cut else []
        return {"model": served.name, "text": text, "notices": notices}
