// The least that a node-llama-cpp program does before its first token.

import { pathToFileURL } from "node:url";

const [entry, modelPath, threads] = process.argv.slice(2);
const { getLlama, LlamaChatSession } = await import(pathToFileURL(entry));
const llama = await getLlama({ gpu: false, build: "never", maxThreads: Number(threads) });
const model = await llama.loadModel({ modelPath });
const context = await model.createContext({ contextSize: 2048, threads: Number(threads) });
const session = new LlamaChatSession({ contextSequence: context.getSequence(), systemPrompt: "Be brief." });
await session.prompt("Hello.", { maxTokens: 1 });
process.exit(0);
