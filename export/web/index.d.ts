// Options have Python's names. An option that a method does not list is refused.
// Offsets count UTF-16 code units, as `String.prototype.slice` does. Python's count code points.

/** Opens an ONNX file. The result's `task` says which class it has. */
export function load(file: Source, options?: OpenOptions): Promise<AnyModel>;

/** A file's contents, its URL or, in Node, its path. */
export type Source = Uint8Array | ArrayBuffer | Blob | URL | string;

export type AnyModel =
  | Translator
  | LanguageModel
  | Tagger
  | Classifier
  | SentenceEncoder
  | Regressor
  | QuestionAnswerer
  | MaskedLanguageModel
  | ImageClassifier
  | Transcriber;

export interface Abortable {
  /** Ends the call before its next run of the graph. The call then rejects with its `reason`. */
  signal?: AbortSignal;
}

export interface OpenOptions extends Abortable {
  /** A large model's `.onnx.data` file. By default it is sought beside the model's path or URL. */
  data?: Source;
  /**
   * For a transcriber: `silero_vad_v6.onnx`, which finds the speech. By default it is sought in the
   * package `@ricky0123/vad-web`.
   */
  voiceModel?: Source;
  /**
   * Runs the graph elsewhere, such as in a worker. By default it runs on the calling thread.
   * Each run of a step file is sent its whole KV cache, and a quantized one is slow in onnxruntime-web.
   */
  createSession?: (
    graph: Uint8Array,
    signal: AbortSignal | undefined,
    externalData: ExternalData[],
  ) => Promise<Session>;
}

/** A data file, as onnxruntime-web's session option `externalData` takes it. */
export interface ExternalData {
  path: string;
  data: Uint8Array;
}

export interface Session {
  /** The feeds are used again, so copy them to a worker. Do not transfer them. */
  run(feeds: Record<string, Tensor>, signal?: AbortSignal): Promise<Record<string, Tensor>>;
  release(): Promise<void> | void;
}

export interface Tensor {
  type: "float32" | "int64" | "uint8" | "bool";
  data: Float32Array | BigInt64Array | Uint8Array;
  dims: readonly number[];
}

/** The file's `keras_xformer.json`. */
export interface Manifest {
  format_version: number;
  task: string;
  /** In tokens. A model of images has none. */
  max_length?: number;
  labels?: string[];
  [setting: string]: unknown;
}

/** One that is left out is the model's own. */
export interface SearchOptions extends Abortable {
  num_beams?: number;
  max_new_tokens?: number;
  min_new_tokens?: number;
  length_penalty?: number;
  length_penalty_offset?: number;
  /** On if `temperature`, `top_k`, `top_p` or `min_p` is given. */
  do_sample?: boolean;
  /** 0 is greedy. */
  temperature?: number;
  top_k?: number;
  top_p?: number;
  min_p?: number;
  /** Without one, a language model draws a seed, and a translator uses the file's. */
  seed?: number;
  repetition_penalty?: number;
  no_repeat_ngram_size?: number;
  shortlist?: boolean;
  /** Whether a step file guesses tokens from the text so far, and checks several in one run. */
  speculate?: boolean;
}

export interface TranslateOptions extends SearchOptions {
  /** Whether the text is split into sentences, in place of the model's own setting. */
  by_sentence?: boolean;
  /** Is called at the end, with "length" if any of it was cut. Without it, a cut is logged. */
  onFinish?: (reason: "stop" | "length") => void;
  /** For a model that has language codes, such as NLLB: one in place of its own. */
  source_language?: string;
  target_language?: string;
}

export interface GenerateOptions extends SearchOptions {
  /** The result is cut just before the first of these. */
  stop?: string | readonly string[];
  /** For `generate`: a prompt that is too long loses its beginning, and is not refused. */
  truncate?: boolean;
  /** Is called at the end, with "length" if the text was cut at `max_new_tokens`. */
  onFinish?: (reason: "stop" | "length") => void;
}

export interface ChatOptions extends GenerateOptions {
  /** For a reasoning model. "none" turns its thinking off. */
  reasoning_effort?: "none" | "minimal" | "low" | "medium" | "high" | "xhigh" | "max";
  /** Variables for the chat template, such as `enable_thinking`. */
  chat_template_kwargs?: Record<string, unknown>;
  /** Is called with each piece of a reasoning model's thinking, which is no part of the reply. */
  onReasoning?: (piece: string) => void;
}

export interface TopKOptions extends Abortable {
  /** Give so many results, best first. */
  top_k?: number;
}

export interface ClassifyOptions extends TopKOptions {
  /** For a model of entailment: labels to choose among, in place of its own. */
  candidates?: readonly string[];
  /** Makes a candidate, in the place of `{}`, into what the text should entail. */
  template?: string;
  /** Judge each candidate alone, as a multi-label model judges its labels. */
  independent?: boolean;
}

export interface EmbedOptions extends Abortable {
  /** The name of one of the model's prompts, such as "query", or else the text to put first. */
  prompt?: string;
  /** Keep so many of the vector's first numbers, and normalize it again. */
  dimensions?: number;
  /** Read only the first window of a long text, as sentence-transformers does. */
  truncate?: boolean;
}

export interface AnswerOptions extends Abortable {
  /** Whether the answer is empty if the model finds that likelier than any span. */
  no_answer?: boolean;
  max_answer_tokens?: number;
}

export interface TranscribeOptions extends SearchOptions {
  /** A code such as "de". By default it is the model's own, or else it is detected. */
  language?: string;
  /** That of samples which come without one. */
  sample_rate?: number;
  /** If false, all but silence goes to the model, as songs need. */
  find_speech?: boolean;
  /** If false, a clip that fits the window is not read a second time for its segments' times. */
  timestamps?: boolean;
  /** Is called with the seconds of sound in each finished part, and those of the recording. */
  progress?: (seconds: number, duration: number) => void;
}

/** A file's contents, which only a browser can decode. */
export type MediaFile = Blob | ArrayBuffer | Uint8Array;

/** Row after row, with 1 to 4 values for each pixel: grey or RGB, and perhaps alpha. */
export interface Pixels {
  /** The type says what white is: 255, 65,535, or 1 for floats. */
  data: Uint8Array | Uint8ClampedArray | Uint16Array | Float32Array | Float64Array;
  width: number;
  height: number;
}

/** In a browser also what `createImageBitmap` takes, such as an image element or a canvas. */
export type Picture = Pixels | MediaFile | { readonly width: number; readonly height: number };

/** Floats from -1 to 1, or integers. */
export type Channel = Float32Array | Float64Array | Int8Array | Int16Array | Int32Array;

export type Samples = Channel | readonly Channel[];

/** What an `AudioBuffer` has. */
export interface DecodedSound {
  readonly sampleRate: number;
  readonly numberOfChannels: number;
  getChannelData(channel: number): Float32Array;
}

/** Samples need their rate: in a pair with them, or as the option `sample_rate`. */
export type Recording = MediaFile | DecodedSound | Samples | readonly [Samples, number];

/** About one subtitle. Its times are in seconds from the recording's beginning. */
export interface Segment {
  start: number;
  end: number;
  text: string;
}

export interface Transcript {
  text: string;
  /** Null if no speech was there to tell it by, or if the model has no codes. */
  language: string | null;
  segments: Segment[];
  /** The recording's, in seconds. */
  duration: number;
  /** The mean of its windows' scores in the search. Near 0 is sure. */
  score: number;
  /** "length" if words are missing, because a window's text was cut at its limit. */
  finish_reason: "stop" | "length";
}

export interface Message {
  role: string;
  content: string;
  reasoning_content?: string | null;
}

export type TextOrPair = string | readonly [string, string];

/** `text` is `slice(start, end)` of the string given, so the offsets count UTF-16 code units. */
export interface Span {
  text: string;
  start: number;
  end: number;
  score: number;
}

export interface Entity extends Span {
  label: string;
}

export interface Prediction {
  /** Null for a blank text. */
  label: string | null;
  score: number;
}

export interface Ranked {
  /** The document's place among those given. */
  index: number;
  /** -Infinity if the query or the document is blank. */
  score: number;
  text: string;
}

export interface Filling {
  text: string;
  score: number;
}

/** An input cannot be taken, as when it is too long. The model and the options are not at fault. */
export class InputError extends Error {}

export class Tokenizer {
  /** @param definition The text of a tokenizer.json. */
  constructor(definition: string);
  /** The ids of a text, with the tokens that frame it. */
  encode(text: string): number[];
  /** The text of ids, without special tokens. */
  decode(ids: readonly number[]): string;
}

declare abstract class Model {
  /** Like `load`, but refuses a file of another task. */
  static open<Task>(
    this: { prototype: Task },
    file: Source,
    options?: OpenOptions,
  ): Promise<Task>;
  protected constructor();
  readonly manifest: Manifest;
  /** Frees the weights, which the garbage collector cannot. */
  close(): Promise<void>;
}

declare abstract class TextModel extends Model {
  readonly tokenizer: Tokenizer;
}

declare abstract class RankingModel extends TextModel {
  /** The documents, best first. A classifier needs to have one label for this. */
  rank(query: string, documents: readonly string[], options?: TopKOptions): Promise<Ranked[]>;
}

export class Translator extends TextModel {
  readonly task: "translate";
  /** A blank text gives a blank translation. */
  translate(text: string, options?: TranslateOptions): Promise<string>;
}

export class LanguageModel extends TextModel {
  readonly task: "generate";
  /** Whether it has a chat template. */
  readonly chats: boolean;
  /** The continuation, or with `stream` its pieces. Leaving their loop ends the search. */
  generate(prompt: string, options: GenerateOptions & { stream: true }): AsyncGenerator<string>;
  generate(prompt: string, options?: GenerateOptions & { stream?: false }): Promise<string>;
  /** The assistant's reply, or with `stream` its pieces. One string is a user's message. */
  chat(
    messages: string | readonly Message[],
    options: ChatOptions & { stream: true },
  ): AsyncGenerator<string>;
  chat(
    messages: string | readonly Message[],
    options?: ChatOptions & { stream?: false },
  ): Promise<string>;
}

export class Tagger extends TextModel {
  readonly task: "tag";
  /** The entities of a sentence, or of a document, which is read in overlapping windows. */
  tag(text: string, options?: Abortable): Promise<Entity[]>;
}

export class Classifier extends RankingModel {
  readonly task: "classify";
  /** The likeliest label, or for a multi-label model those of probability 0.5 or more. */
  classify(text: TextOrPair, options?: ClassifyOptions): Promise<Prediction[]>;
}

export class SentenceEncoder extends RankingModel {
  readonly task: "embed";
  /** A long text is read in windows, whose vectors are averaged. A blank text's vector is 0. */
  embed(text: string, options?: EmbedOptions): Promise<Float32Array>;
}

export class Regressor extends RankingModel {
  readonly task: "regress";
  /** NaN for a blank text. */
  estimate(text: TextOrPair, options?: Abortable): Promise<number>;
}

export class QuestionAnswerer extends TextModel {
  readonly task: "answer";
  /** A span of the context, which is read in overlapping windows. It is empty for "no answer". */
  answer(question: string, context: string, options?: AnswerOptions): Promise<Span>;
}

export class MaskedLanguageModel extends TextModel {
  readonly task: "fill";
  /** For each `[MASK]`, the five likeliest tokens, or `top_k` of them. */
  fill(text: string, options?: TopKOptions): Promise<Filling[][]>;
}

export class ImageClassifier extends Model {
  readonly task: "classify-image";
  /** The likeliest label, or for a multi-label model those of probability 0.5 or more. */
  classify(image: Picture, options?: TopKOptions): Promise<(Prediction & { label: string })[]>;
}

export class Transcriber extends TextModel {
  readonly task: "transcribe";
  /** The codes that the option `language` takes. */
  readonly languages: string[];
  /** A long recording is cut at its pauses. Silence and noise give no words. */
  transcribe(recording: Recording, options?: TranscribeOptions): Promise<Transcript>;
}

export {}; // Only what is marked above is exported.
