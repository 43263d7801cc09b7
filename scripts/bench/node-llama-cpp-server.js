// node-llama-cpp has no server, so this puts its lowest-level API behind llama-server's /completion.
// One sequence serves requests in turn, which lets them all reuse a common prefix.

import { createServer } from "node:http";
import { json } from "node:stream/consumers";
import { pathToFileURL } from "node:url";

const [entry, modelPath, port, contextSize, threads] = process.argv.slice(2);
const { getLlama } = await import(pathToFileURL(entry));
const llama = await getLlama({ gpu: false, build: "never", maxThreads: Number(threads) });
const model = await llama.loadModel({ modelPath });
const context = await model.createContext({
  contextSize: Number(contextSize),
  threads: Number(threads),
  flashAttention: false,
});
const sequence = context.getSequence();

async function complete({ prompt, n_predict }) {
  const tokens = model.tokenize(prompt, true);
  await sequence.adaptStateToTokens(tokens.slice(0, -1), false);
  const written = [];
  for await (const token of sequence.evaluate(tokens.slice(sequence.nextTokenIndex), { temperature: 0 })) {
    if (written.push(token) >= n_predict) break;
  }
  return {
    content: model.detokenize(written),
    tokens_evaluated: tokens.length,
    tokens_predicted: written.length,
  };
}

let turn = Promise.resolve();
createServer(async (request, response) => {
  if (request.method !== "POST") return response.end();
  const body = await json(request);
  turn = turn.then(async () => response.end(JSON.stringify(await complete(body))));
}).listen(Number(port), "127.0.0.1");
