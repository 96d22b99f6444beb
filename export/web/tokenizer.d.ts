export { Tokenizer } from "./index.js";
