"""Six reviews, as each tool would export them. All the content is invented."""

import json

TEXTS = [
    "the lamp is bright and steady",
    "the cord frayed within a week",
    "a warm and even light indoors",
    "it flickers all through the night",
    "easy to mount on any wall",
    "the shade arrived badly dented",
]
TONES = ["good", "bad"] * 3
ITEMS = list(enumerate(zip(TEXTS, TONES, strict=True)))


def choice(tone, name="tone", **more):
    return {"from_name": name, "type": "choices", "value": {"choices": [tone], **more}}


def openai(custom_id, text, tokens=()):
    logprobs = {"content": [{"token": token, "logprob": logp} for token, logp in tokens]} if tokens else None
    body = {"choices": [{"index": 0, "message": {"role": "assistant", "content": text}, "logprobs": logprobs}]}
    return {"id": "b", "custom_id": custom_id, "response": {"status_code": 200, "body": body}, "error": None}


def anthropic(custom_id, *blocks):
    return {"custom_id": custom_id, "result": {"type": "succeeded", "message": {"content": list(blocks)}}}


def manifest(tone):
    return {"class-name": tone, "confidence": 0.8, "type": "groundtruth/text-classification", "human-annotated": "yes"}


RECORDS = {
    "label-studio": [
        {"id": i + 1, "data": {"text": text}, "annotations": [{"completed_by": 1, "result": [choice(tone)]}]}
        for i, (text, tone) in ITEMS
    ],
    "openai": [openai(f"q{i}", tone, [(tone, -0.1)]) for i, (_, tone) in ITEMS],
    "anthropic": [anthropic(f"q{i}", {"type": "text", "text": tone}) for i, (_, tone) in ITEMS],
    "argilla": [
        {
            "id": f"r{i}",
            "fields": {"text": text},
            "metadata": {"hint": tone},
            "suggestions": {"tone": {"value": tone}},
            "responses": {"tone": [{"value": tone, "user_id": "u1"}]},
            "status": "completed",
        }
        for i, (text, tone) in ITEMS
    ],
    "argilla-flat": [
        {
            "id": f"r{i}",
            "status": "completed",
            "text": text,
            "tone.responses": [tone, "bad"],
            "tone.responses.users": ["u1", "u2"],
            "tone.responses.status": ["submitted", "discarded"],
            "tone.suggestion": tone,
        }
        for i, (text, tone) in ITEMS
    ],
    "prodigy": [
        {"text": text, "_input_hash": -i, "_task_hash": i, "accept": [tone], "answer": "accept", "_annotator_id": "u1"}
        for i, (text, tone) in ITEMS
    ],
    "doccano": [{"id": i + 1, "text": text, "label": [tone], "Comments": []} for i, (text, tone) in ITEMS],
    "sagemaker": [{"source": text, "tone": i % 2, "tone-metadata": manifest(tone)} for i, (text, tone) in ITEMS],
    "wrench": [
        {"id": i, "label": i % 2, "weak_labels": [[0, -1], [-1, 1]][i % 2], "data": {"text": text}}
        for i, (text, _) in ITEMS
    ],
    "toloka": [
        {"INPUT:text": text, "OUTPUT:tone": tone, "ASSIGNMENT:worker_id": "w", "ASSIGNMENT:status": "APPROVED"}
        for _, (text, tone) in ITEMS
    ],
    "mturk": [
        {
            "HITId": f"H{i}",
            "WorkerId": "W",
            "Input.text": text,
            "Answer.taskAnswers": json.dumps([{"tone": {"label": tone}}]),
        }
        for i, (text, tone) in ITEMS
    ],
    "long": [{"task": i, "worker": "w", "label": tone} for i, (_, tone) in ITEMS],
    "wide": [{"id": i, "ann": tone, "bob": tone} for i, (_, tone) in ITEMS],
}


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
