// What our own layers cost, each beside a baseline in the same run.

import { execFileSync, fork, spawn } from "node:child_process";
import { on, once } from "node:events";
import { Agent, request } from "node:http";
import { createInterface } from "node:readline";
import { WebSocket } from "ws";
import { Reply } from "../../dist/chat/fold.js";
import { ChatModel } from "../../dist/chat/model.js";
import { resolveModel } from "../../dist/models/resolve.js";
import { run } from "../system.js";
import { images } from "./images.js";
import { limits } from "./limits.js";
import { installNodeLlamaCpp, llamaloop, streamOf, THREADS } from "./servers.js";
import { policy, TOOLS } from "./shop.js";
import { median } from "./workloads.js";

const user = (content) => ({ role: "user", content });
const ESSAY = [user("Write a long essay about the history of lighthouses.")];
const small = async () => (await resolveModel("smollm2-135m")).path;

/** Runs the contestants in turn, and gives each one's median. */
async function alternate(rounds, ...contestants) {
  const results = contestants.map(() => []);
  for (let round = 0; round < rounds; round++)
    for (const [i, measure] of contestants.entries()) results[i].push(await measure(round));
  return results.map(median);
}

async function serverProcess(model, mode) {
  const child = fork("scripts/bench/probed-server.js", [model, mode]);
  const [url] = await once(child, "message");
  return { url, child };
}

/** One stream through SSE, without drafts, against a bare llama_decode loop. */
async function decode(model) {
  run("cmake", ["--build", "build", "--target", "bare-decode"], { stdio: "ignore" });
  const bare = spawn("build/native/bench/bare-decode", [model, String(THREADS)]);
  const speeds = createInterface({ input: bare.stdout })[Symbol.asyncIterator]();
  const { url, child } = await serverProcess(model, "real");
  const STEPS = 48;
  const [ours, theirs] = await alternate(
    5,
    async () => {
      const times = [];
      const body = { messages: ESSAY, max_tokens: STEPS + 1, stream: true, logit_bias: { 2: -100 } };
      for await (const { choices } of streamOf(`${url}/v1/chat/completions`, body))
        if (choices[0].delta.content) times.push(performance.now());
      return (STEPS * 1000) / (times.at(-1) - times[0]);
    },
    async () => bare.stdin.write(`40 ${STEPS}\n`) && Number((await speeds.next()).value),
  );
  child.send("delay");
  const [delay] = await once(child, "message");
  console.log(
    `decode: ${ours.toFixed(1)} tokens/s through SSE, ${theirs.toFixed(1)} in a bare loop: ${(ours / theirs).toFixed(3)}x`,
  );
  console.log(`decode: the event loop's delay is ${delay.toFixed(1)} ms at the 99th percentile`);
  child.kill();
  bare.kill();
}

/** On the 135M, where a token is cheapest and so a grammar weighs most. */
async function grammar() {
  const model = await ChatModel.load(await small(), {
    context: 16384,
    levers: { forcedTokens: false, drafts: false },
    diskCacheMib: 0,
  });
  const tools = TOOLS.map((tool) => tool.function);
  const sampling = { seed: 1, logitBias: [2, 18, 44].map((token) => ({ token, bias: -100 })) };
  const costOf = async (request) => {
    const { prompt } = await model.explain({ messages: ESSAY, ...request });
    const perToken = (start) => async () => {
      const { usage, timings } = (await Reply.of((await start()).events)).done;
      return timings.predictedMs / usage.completionTokens;
    };
    const settings = { sampling, maxTokens: 64 };
    const [bound, free] = await alternate(
      15,
      perToken(() => model.chat({ messages: ESSAY, ...request, ...settings })),
      perToken(() => model.complete({ prompt, ...settings })),
    );
    return `${(100 * (bound / free - 1)).toFixed(1)}% of ${free.toFixed(1)} ms`;
  };
  console.log(`grammar: text beside tools costs ${await costOf({ tools })} a token`);
  console.log(
    `grammar: a JSON string costs ${await costOf({ format: { type: "json", schema: { type: "string" } } })} a token`,
  );

  const [cold, tokenizing] = await alternate(
    7,
    async (round) => {
      const start = performance.now();
      await model.chat({ messages: ESSAY, tools: manyTools(round) });
      return performance.now() - start;
    },
    async (round) => {
      const { prompt } = await model.explain({ messages: ESSAY, tools: manyTools(round) });
      const start = performance.now();
      await model.engine.tokenize([prompt]);
      return performance.now() - start;
    },
  );
  console.log(
    `grammar: 100 new tools take ${cold.toFixed(0)} ms before prefill, with ${tokenizing.toFixed(0)} ms of tokenizing beside it`,
  );
  await model.close();
}

function manyTools(round) {
  const properties = (i) => ({
    [`path${round}`]: { type: "string" },
    limit: { type: "integer", maximum: i + round },
    mode: { enum: ["fast", `m${i}`] },
  });
  return Array.from({ length: 100 }, (_, i) => ({
    name: `tool_${round}_${i}`,
    parameters: { type: "object", properties: properties(i), required: ["mode"] },
  }));
}

/** On a scripted engine, so that only the chat layer and the transport are timed. */
async function transports() {
  const { url, child } = await serverProcess(await small(), "scripted");
  const agent = new Agent({ keepAlive: true });
  const overHttp = (path, body, mark) => async () => async (tokens, onFirst) => {
    const [response] = await once(
      request(url + path, { method: "POST", agent }).end(JSON.stringify(body(tokens))),
      "response",
    );
    if (onFirst) response.on("data", (chunk) => chunk.includes(mark) && onFirst());
    await once(response.resume(), "end");
  };
  const connectors = {
    SSE: overHttp(
      "/v1/chat/completions",
      (max_tokens) => ({ messages: ESSAY, max_tokens, stream: true }),
      '"content":" the"',
    ),
    NDJSON: overHttp(
      "/api/chat",
      (num_predict) => ({ messages: ESSAY, options: { num_predict } }),
      '"content":" the"',
    ),
    async WebSocket() {
      const socket = new WebSocket(`${url.replace("http", "ws")}/v1/responses`);
      await once(socket, "open");
      return async (max_output_tokens, onFirst) => {
        socket.send(
          JSON.stringify({ type: "response.create", input: ESSAY, max_output_tokens, store: false }),
        );
        for await (const [data] of on(socket, "message")) {
          if (onFirst && data.includes("output_text.delta")) onFirst();
          if (data.includes('"response.incomplete"')) return;
        }
      };
    },
  };
  child.send("library");
  const [direct] = await once(child, "message");
  for (const [name, connect] of Object.entries(connectors)) {
    const clients = await Promise.all(Array.from({ length: 100 }, connect));
    const [rate] = await alternate(3, async () => {
      const start = performance.now();
      await Promise.all(clients.map((ask) => ask(1000)));
      return 100_000_000 / (performance.now() - start);
    });
    const [first] = await alternate(300, async () => {
      const start = performance.now();
      let took;
      await clients[0](1, () => {
        took ??= performance.now() - start;
      });
      return took;
    });
    console.log(
      `transports: ${name} carries ${Math.round(rate)} token events/s on 100 connections, and adds ${(first - direct).toFixed(2)} ms to the first`,
    );
  }
  child.kill();
}

async function startup(model) {
  const time =
    (...args) =>
    () => {
      const start = performance.now();
      execFileSync(process.execPath, args, { stdio: "ignore" });
      return performance.now() - start;
    };
  for (const path of [await small(), model]) {
    const ours = time(
      "dist/cli/main.js",
      "run",
      "-m",
      path,
      "-c",
      "2048",
      "-s",
      "Be brief.",
      "--max-tokens",
      "1",
      "Hello.",
    );
    const [own, other] = await alternate(
      3,
      ours,
      time("scripts/bench/node-llama-cpp-first-token.js", installNodeLlamaCpp(), path, THREADS),
    );
    console.log(
      `startup: ${path.split("/").at(-1)}: first token in ${own.toFixed(0)} ms, node-llama-cpp ${other.toFixed(0)} ms: ${(other / own).toFixed(1)}x`,
    );
  }
  const [help, bare] = await alternate(21, time("dist/cli/main.js", "--help"), time("-e", "0"));
  console.log(`startup: --help takes ${help.toFixed(0)} ms, and an empty Node program ${bare.toFixed(0)} ms`);
}

/** The longest pause of a running stream while a long prompt is evaluated beside it. */
async function pauses(model) {
  const server = await llamaloop("llamaloop", model, ["--drain", "0"]).start();
  const times = [];
  let long;
  const body = { messages: ESSAY, max_tokens: 3500, stream: true, logit_bias: { 0: -100, 2: -100 } };
  for await (const { choices } of streamOf(`${server.url}/v1/chat/completions`, body)) {
    if (!choices[0].delta.content) continue;
    if (times.push(performance.now()) === 1) {
      server.ask({ messages: [user(policy(4600, "Pauses"))], max_tokens: 1 }).then((reply) => {
        long = reply;
      });
    }
    if (long) break;
  }
  const longest = Math.max(...times.slice(1).map((time, i) => time - times[i]));
  console.log(
    `pauses: beside a prompt of ${long.promptTokens} tokens, a stream's longest pause is ${longest.toFixed(0)} ms`,
  );
  await server.stop();
}

export const OVERHEADS = { decode, grammar, transports, startup, pauses, limits, images };
