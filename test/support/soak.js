import { setTimeout as sleep } from "node:timers/promises";
import fc from "fast-check";
import { expect, onTestFinished } from "vitest";
import { MODELS } from "./files.js";
import { filler, functionTool, object, user } from "./requests.js";
import { ndjsonLines, openSocket, spawnServer, sseFrames } from "./server.js";

const CLIENTS = 6;
const Plan = fc.record({
  transport: fc.constantFrom("chat", "messages", "responses", "ollama", "socket"),
  fate: fc.constantFrom("finishes", "finishes", "calls", "disconnects", "is malformed", "is too long"),
  bays: fc.nat(20),
  tokens: fc.integer({ min: 1, max: 150 }),
  variant: fc.nat(200),
});

function bodyOf({ transport, fate, bays, tokens, variant }) {
  const messages =
    fate === "is malformed"
      ? 7
      : [
          { role: "system", content: filler(8 + (variant % 5)) },
          user(`${variant} ${filler(fate === "is too long" ? 200 : bays)}`),
        ];
  const tool = functionTool("pick", object({ n: { type: "integer", minimum: 0, maximum: variant } }));
  const tools = fate === "calls" ? [tool] : [];
  const responses = {
    input: messages,
    max_output_tokens: tokens,
    store: false,
    tools: tools.map((one) => ({ type: "function", ...one.function })),
  };
  return {
    chat: { messages, max_tokens: tokens, tools, tool_choice: tools.length ? "required" : "auto" },
    messages: { messages, max_tokens: tokens },
    ollama: { messages, tools, options: { num_predict: tokens } },
    responses,
    socket: responses,
  }[transport];
}

const ENDS_WELL = {
  chat: ["/v1/chat/completions", (text) => sseFrames(text).at(-1) === "[DONE]"],
  messages: ["/v1/messages", (text) => sseFrames(text).at(-1).type === "message_stop"],
  responses: [
    "/v1/responses",
    (text) =>
      sseFrames(text).every((event, i) => event.sequence_number === i) &&
      sseFrames(text).at(-1).response.usage,
  ],
  ollama: ["/api/chat", (text) => ndjsonLines(text).at(-1).done],
};

async function exchange(server, plan) {
  const isRefused = plan.fate.startsWith("is");
  if (plan.transport === "socket") {
    const peer = await openSocket(server.url);
    peer.send(bodyOf(plan));
    if (plan.fate === "disconnects") await sleep(plan.bays);
    else
      expect((await peer.read()).at(-1)).toMatchObject(
        isRefused ? { status: 400 } : { response: { usage: {} } },
      );
    return peer.socket.terminate();
  }
  const [path, endsWell] = ENDS_WELL[plan.transport];
  const signal = plan.fate === "disconnects" ? AbortSignal.timeout(plan.bays) : undefined;
  const posting = server.post(path, { ...bodyOf(plan), stream: true }, { signal });
  if (signal) return posting.then((response) => response.text()).catch(() => {});
  const response = await posting;
  const text = await response.text();
  if (plan.transport === "responses" && plan.fate === "is too long")
    return expect(sseFrames(text).at(-2).response.error.code).toBe("context_length_exceeded");
  expect([response.status, isRefused || Boolean(endsWell(text))], text).toEqual([
    isRefused ? 400 : 200,
    true,
  ]);
}

/** A bounded, seeded mix of good, bad and abandoned requests. Gives the server's state after each tenth. */
export async function soak(seconds) {
  const flags = [
    "--ctx",
    "4096",
    "--threads",
    "1",
    "--ram-cache",
    "8",
    "--disk-cache",
    "2",
    "--log-level",
    "error",
  ];
  const server = await spawnServer(["--model", MODELS.marked, ...flags]);
  onTestFinished(() => server.stop());
  const plans = fc.sample(Plan, { seed: 8, numRuns: 5000 });
  const states = [];
  let requests = 0;
  for (let tenth = 0; tenth < 10; tenth++) {
    const end = Date.now() + seconds * 100;
    const client = async () => {
      while (Date.now() < end) await exchange(server, plans[requests++ % plans.length]);
    };
    await Promise.all(Array.from({ length: CLIENTS }, client));
    await expect
      .poll(() => server.metric(/^llamaloop_requests_(running|waiting)/), { timeout: 10_000 })
      .toBe(0);
    states.push({
      requests,
      mib: (await server.metric(/^process_resident_memory_bytes/)) / 2 ** 20,
      handles: await server.metric(/^process_open_fds/),
    });
  }
  expect([server.stderr, await server.metric('outcome="internal"')]).toEqual(["", 0]);
  return states;
}
