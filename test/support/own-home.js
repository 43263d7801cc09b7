import { scratchFolder } from "./files.js";

// No test file sees another's saved prefixes or conversations, or the user's.
process.env.LLAMALOOP_HOME = scratchFolder();
process.env.OLLAMA_MODELS = scratchFolder();
