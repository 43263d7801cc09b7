import { once } from "node:events";
import OpenAI from "openai";
import { afterAll, beforeAll, describe, expect, test, vi } from "vitest";
import { WebSocket } from "ws";
import { MODELS } from "./support/files.js";
import { ENDLESS, filler, user } from "./support/requests.js";
import { openSocket, startServer } from "./support/server.js";

let server;
let openai;
beforeAll(async () => {
  server = await startServer({ maxBodyMib: 1 });
  openai = new OpenAI({ baseURL: `${server.url}/v1`, apiKey: "none" });
});
afterAll(() => server.close());

const SHORT = { max_output_tokens: 4, temperature: 0 };
const LONG = { input: "Go on.", max_output_tokens: 1500, ...ENDLESS };
const evaluated = ({ usage }) => usage.input_tokens - usage.input_tokens_details.cached_tokens;

describe("over HTTP", () => {
  test("a response is stored, listed, counted, continued without its instructions, and deleted", async () => {
    const body = { ...SHORT, instructions: filler(5), input: [user("One"), user("Two"), user("Three")] };
    const first = await openai.responses.create(body);
    expect(await openai.responses.retrieve(first.id)).toEqual(first);
    expect((await openai.responses.inputTokens.count(body)).input_tokens).toBe(first.usage.input_tokens);
    const texts = [];
    for await (const item of openai.responses.inputItems.list(first.id, { limit: 2 }))
      texts.push(item.content[0].text);
    expect(texts).toEqual(["Three", "Two", "One"]);

    const next = await openai.responses.create({ ...SHORT, previous_response_id: first.id, input: "Four" });
    const resent = await openai.responses.create({
      ...SHORT,
      input: [...body.input, ...first.output, user("Four")],
    });
    expect([next.usage.input_tokens, next.output_text]).toEqual([
      resent.usage.input_tokens,
      resent.output_text,
    ]);

    await openai.responses.delete(first.id);
    await expect(openai.responses.retrieve(first.id)).rejects.toMatchObject({ status: 404 });
    await expect(
      openai.responses.create({ previous_response_id: first.id, input: "Hi" }),
    ).rejects.toMatchObject({ status: 400, code: "previous_response_not_found" });
  });

  test("store: false stores nothing", async () => {
    const { id } = await openai.responses.create({ ...SHORT, input: "Hi", store: false });
    await expect(openai.responses.retrieve(id)).rejects.toMatchObject({ status: 404 });
  });

  test("a background response can be polled or cancelled", async () => {
    const polled = await openai.responses.create({ ...SHORT, input: "Hi", background: true });
    await vi.waitUntil(async () => (await openai.responses.retrieve(polled.id)).usage, { timeout: 20_000 });
    const { id, status } = await openai.responses.create({ ...LONG, background: true });
    expect([status, (await openai.responses.cancel(id)).status]).toEqual(["in_progress", "cancelled"]);
  });
});

describe("over WebSocket", () => {
  test("warming, continuing and forking evaluate only new tokens, with nothing stored", async () => {
    const peer = await openSocket(server.url);
    const respond = async (event) => (await peer.ask({ ...SHORT, store: false, ...event })).at(-1).response;
    const warm = await respond({ generate: false, input: [{ role: "system", content: filler(20, "box") }] });
    expect(warm).toMatchObject({ status: "completed", output: [] });
    const first = await respond({ previous_response_id: warm.id, input: "Which bay?" });
    const fork = await respond({ previous_response_id: first.id, input: "And why?", stream_id: "fork" });
    const next = await respond({ previous_response_id: first.id, input: "Thank you." });
    expect(first.usage.input_tokens).toBeGreaterThan(150);
    for (const response of [first, fork, next]) expect(evaluated(response)).toBeLessThanOrEqual(15);

    const other = await openSocket(server.url);
    expect(await other.ask({ previous_response_id: next.id, input: "Hi" })).toMatchObject([
      { status: 400, error: { code: "previous_response_not_found" } },
    ]);
  });

  test("a lane keeps its order, lanes interleave, and an error or a cancel touches one lane only", async () => {
    const peer = await openSocket(server.url);
    peer.send({ ...LONG, stream_id: "long" });
    peer.send({ ...SHORT, input: "Hi", stream_id: "long" });
    peer.send({ input: 7, stream_id: "bad" });
    peer.send({ ...SHORT, input: "Hi" });
    const early = await peer.read(({ response, stream_id }) => response?.usage && !stream_id);
    expect(early.filter(({ type }) => type === "error")).toMatchObject([
      { status: 400, stream_id: "bad", error: { param: "input" } },
    ]);
    expect(early.at(-1)).not.toHaveProperty("stream_id");
    expect(
      early.filter(({ type, stream_id }) => type === "response.created" && stream_id === "long"),
    ).toHaveLength(1);

    peer.send({ type: "response.cancel", stream_id: "long" });
    expect((await peer.read()).at(-1)).toMatchObject({
      type: "response.incomplete",
      stream_id: "long",
      response: { status: "cancelled" },
    });
    expect((await peer.read()).at(-1)).toMatchObject({
      stream_id: "long",
      response: { usage: { output_tokens: 4 } },
    });
  });

  test("a failed continuation evicts its parent, and a failed fork does not", async () => {
    const peer = await openSocket(server.url);
    const { id } = (await peer.ask({ ...SHORT, input: "Hi", store: false })).at(-1).response;
    const codeOf = async (event) =>
      (await peer.ask({ previous_response_id: id, input: filler(400), ...event }))[0].error.code;
    expect([await codeOf({ stream_id: "fork" }), await codeOf({}), await codeOf({})]).toEqual([
      "context_length_exceeded",
      "context_length_exceeded",
      "previous_response_not_found",
    ]);
  });

  test("bad frames get errors and leave the socket open; one over the limit closes it", async () => {
    const peer = await openSocket(server.url);
    const errorOf = async (event) => (await peer.ask(event))[0].error;
    expect(await errorOf("{not json")).toMatchObject({ param: "body" });
    expect(await errorOf({ type: "response.dance" })).toMatchObject({ param: "type" });
    expect(await errorOf({ stream_id: "no spaces" })).toMatchObject({ code: "invalid_stream_id" });
    for (let lane = 0; lane < 32; lane++) await errorOf({ stream_id: `lane-${lane}` });
    expect(await errorOf({ stream_id: "one-more" })).toMatchObject({
      code: "websocket_stream_limit_reached",
    });
    peer.send({ input: "x".repeat(2 << 20) });
    expect((await once(peer.socket, "close"))[0]).toBe(1009);
  });

  test("closing the socket stops its work", async () => {
    const peer = await openSocket(server.url);
    peer.send(LONG);
    await peer.read(({ type }) => type === "response.output_text.delta");
    peer.socket.terminate();
    await vi.waitUntil(async () => (await server.metric('protocol="websocket".*outcome="cancelled"')) === 2, {
      timeout: 20_000,
    });
    await vi.waitUntil(() => server.model.engine.currentLoad().running === 0, { timeout: 5000 });
  });

  test("a peer that answers no ping is dropped", async () => {
    const quick = await startServer({ models: { tiny: MODELS.marked }, heartbeatMs: 30 });
    const [live, dead] = [await openSocket(quick.url), await openSocket(quick.url, { autoPong: false })];
    await once(dead.socket, "close");
    expect(live.socket.readyState).toBe(WebSocket.OPEN);
    await quick.close();
  });
});
