import { expect } from "vitest";
import { Reply } from "../../lib/chat/fold.js";
import { user } from "./requests.js";

/**
 * Makes `model` write the given replies, one for each pass, for outputs that a small model won't
 * produce. Everything else is real, and each reply must get past the real grammar. A function may
 * stand for a reply. Returns the requests that the engine got.
 */
export function script({ engine }, ...replies) {
  const requests = [];
  engine.generate = (request) => {
    // Work for the cache writes no reply.
    if (request.isBackground) return (async function* () {})();
    const reply = replies[Math.min(requests.push(request), replies.length) - 1];
    let isStopped = false;
    return {
      stop() {
        isStopped = true;
      },
      async *[Symbol.asyncIterator]() {
        const replayed = request.prompt.slice(request.prompt.length - request.replayed);
        const before = Buffer.concat(
          Array.from(replayed, (token) => engine.vocabulary.bytes(token)),
        ).toString();
        const text = typeof reply === "function" ? await reply(before) : reply;
        const tokens = [
          ...(await engine.tokenize(typeof text === "string" ? engine.vocabulary.split(text) : text)),
        ];
        if (request.grammar)
          expect(
            await engine.fit(request.grammar, Int32Array.from([...replayed, ...tokens])),
            `the grammar on ${text}`,
          ).toBe("whole");
        for (const token of tokens.slice(0, request.maxTokens)) if (!isStopped) yield { tokens: [token] };
        const tally = {
          cached: 0,
          missedAt: 0,
          forced: 0,
          drafted: 0,
          accepted: 0,
          passes: 0,
          queueMs: 0,
          promptMs: 1,
          predictedMs: 1,
        };
        yield {
          tokens: [],
          tally,
          finish: isStopped ? "cancelled" : tokens.length > request.maxTokens ? "length" : "stop",
        };
      },
    };
  };
  return requests;
}

/** A reply that goes on from wherever the last pass was cut. */
export const resumed = (whole) => (before) => {
  expect(whole.startsWith(before)).toBe(true);
  return whole.slice(before.length);
};

export const hermesCall = (name, json) =>
  `<tool_call>\n{"name": "${name}", "arguments": ${json}}\n</tool_call>`;

/** A whole reply, with the events that it was folded from. */
export async function replyTo(model, request) {
  const [events, reply] = [[], new Reply()];
  for await (const event of (await model.chat({ messages: [user("Hi")], ...request })).events) {
    events.push(event);
    reply.add(event);
  }
  return Object.assign(reply, { events });
}

/** The text of a prompt that the engine got. */
export const promptText = ({ engine }, { prompt }) =>
  Buffer.concat(Array.from(prompt, (token) => engine.vocabulary.bytes(token))).toString();
