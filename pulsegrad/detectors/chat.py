"""Training texts that are not in the format in which the model will be asked."""

from __future__ import annotations

from pulsegrad._util.text import count
from pulsegrad.detectors.base import EventDetector
from pulsegrad.records import Kind, ModelInfo
from pulsegrad.window import Event


class ChatTemplateUnused(EventDetector):
    """A tokenizer's chat template that the training texts have not been through."""

    severity = "info"
    kinds = (
        Kind(
            "chat_template_unused",
            "The tokenizer has a chat template, and the training texts are not in its format.",
            title="The texts are not in the chat format",
            signal="None of the template's own tokens is among the inputs of the first 3 steps. "
            "That may be meant, so it is `info`.",
            look_alikes="Further pre-training on plain text, and a prompt format of your own.",
            remedy="If the model is to be asked through its chat template, pass the training "
            "texts through tokenizer.apply_chat_template too, or give TRL a `messages` column.",
            symptoms=("chat template is not applied", "fine-tuned chat model answers badly"),
        ),
    )
    example_events = (Event(3, "chat_template_unused", (), {"markers": "`<user>`", "texts": 48}),)

    def describe(self, event: Event, model: ModelInfo) -> str:
        return (
            f"The tokenizer's chat template writes {event.data['markers']}. No such token is in "
            f"the first {count(int(event.data['texts']), 'row')} of training."
        )
