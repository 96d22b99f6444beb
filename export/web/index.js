// Runs a keras_xformer ONNX file, in Node or a browser. index.d.ts describes each method.

import { openAs } from "./model.js";
import { QuestionAnswerer } from "./tasks/answer.js";
import { Classifier } from "./tasks/classify.js";
import { ImageClassifier } from "./tasks/classify-image.js";
import { SentenceEncoder } from "./tasks/embed.js";
import { MaskedLanguageModel } from "./tasks/fill.js";
import { LanguageModel } from "./tasks/generate.js";
import { Regressor } from "./tasks/regress.js";
import { Tagger } from "./tasks/tag.js";
import { Transcriber } from "./tasks/transcribe.js";
import { Translator } from "./tasks/translate.js";

export { InputError } from "./checks.js";
export { Tokenizer } from "./tokenizer.js";
export {
  Classifier,
  ImageClassifier,
  LanguageModel,
  MaskedLanguageModel,
  QuestionAnswerer,
  Regressor,
  SentenceEncoder,
  Tagger,
  Transcriber,
  Translator,
};

const CLASSES = [
  Translator,
  LanguageModel,
  Tagger,
  Classifier,
  SentenceEncoder,
  Regressor,
  QuestionAnswerer,
  MaskedLanguageModel,
  ImageClassifier,
  Transcriber,
];

/** Opens an ONNX file as the class of its task. */
export function load(file, options) {
  return openAs(CLASSES, file, options);
}
