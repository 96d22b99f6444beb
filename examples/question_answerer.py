"""A question answerer, from SQuAD's JSON or a table to an ONNX file.

python examples/question_answerer.py train.json OUTPUT.onnx
"""

import sys

import keras_xformer as kx

data, output = sys.argv[1:]
questions, contexts, answers = kx.read_questions(data)
tokenizer = kx.Tokenizer.train(questions + contexts, vocabulary_size=8000)
model = kx.QuestionAnswerer(tokenizer)  # Or: kx.QuestionAnswerer.from_pretrained(NAME)
model.compile()
model.fit((questions, contexts), answers, epochs=10)

model.export(output, format="onnx")
print(questions[0], kx.load(output).answer(questions[:1], contexts[:1])[0])
