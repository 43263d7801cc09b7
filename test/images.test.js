import { copyFileSync, openAsBlob, readdirSync, readFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { pathToFileURL } from "node:url";
import Anthropic from "@anthropic-ai/sdk";
import { generateText } from "ai";
import { Ollama } from "ollama";
import OpenAI from "openai";
import { afterAll, beforeAll, describe, expect, onTestFinished, test, vi } from "vitest";
import { llamaloop } from "../lib/ai-sdk.js";
import { connect } from "../lib/client/index.js";
import { inHome } from "../lib/home.js";
import { load, Model } from "../lib/model.js";
import RECORDS from "./fixtures/vision-logprobs.json";
import { hubModel, MODELS, scratchFolder } from "./support/files.js";
import { ENDLESS, object, user, WEATHER_TOOL } from "./support/requests.js";
import { cli, startServer } from "./support/server.js";

const [RECORDED] = RECORDS;
const pathOf = (name) => resolve("test/fixtures/images", name);
const base64 = (name) => readFileSync(pathOf(name), "base64");
const dataUrl = (name) => `data:image/png;base64,${base64(name)}`;
const imagePart = (url) => ({ type: "image_url", image_url: { url } });
const QUESTION = { type: "text", text: RECORDED.question };
const about = (name) => user([imagePart(dataUrl(name)), QUESTION]);
const settings = { model: "m", temperature: 0 };

describe("SmolVLM", { timeout: 300_000 }, () => {
  let server;
  let openai;
  beforeAll(async () => {
    server = await startServer({ models: { m: await hubModel("smolvlm-256m") }, context: 8192 });
    openai = new OpenAI({ baseURL: `${server.url}/v1`, apiKey: "none" });
  }, 900_000);
  afterAll(() => server.close());
  const ask = (messages, more) =>
    openai.chat.completions.create({ ...settings, messages, max_tokens: 12, ...more });
  const answer = async (...args) => (await ask(...args)).choices[0].message.content;

  test("unquantized, its prompts and logprobs are those of transformers", async () => {
    const exact = await startServer({ models: { m: await hubModel("smolvlm-256m:F32") } });
    onTestFinished(() => exact.close());
    for (const { question, promptTokens, logprobs } of RECORDS) {
      const messages = [user([imagePart(dataUrl("red.png")), { type: "text", text: question }])];
      const { choices, usage } = await exact.json("/v1/chat/completions", {
        ...settings,
        messages,
        max_tokens: 1,
        logprobs: true,
        top_logprobs: 10,
      });
      expect(usage.prompt_tokens).toBe(promptTokens);
      const { top_logprobs } = choices[0].logprobs.content[0];
      for (const [token, logprob] of Object.entries(logprobs))
        expect(Math.abs(top_logprobs.find((top) => top.token === token).logprob - logprob)).toBeLessThan(0.1);
    }
  });

  test("a later turn evaluates and decodes nothing of the image, and another image shares none of it", async () => {
    const first = await ask([about("red.png")]);
    expect(first.choices[0].message.content).toMatch(/red/i);
    const layOut = vi.spyOn(server.model.engine, "layOut");
    const second = await ask([about("red.png"), first.choices[0].message, user("Is it round?")]);
    expect(second.usage.prompt_tokens_details.cached_tokens).toBeGreaterThanOrEqual(RECORDED.promptTokens);
    expect(layOut).not.toHaveBeenCalled();
    const other = await ask([about("blue.png")]);
    expect(other.usage.prompt_tokens_details.cached_tokens).toBeLessThan(8);
    expect(other.choices[0].message.content).toMatch(/blue/i);
  });

  test.each(["red-turned.jpg", "red-large.png"])("it sees %s", async (name) => {
    const { choices, usage } = await ask([about(name)]);
    expect(choices[0].message.content).toMatch(/red/i);
    expect(usage.prompt_tokens).toBe(RECORDED.promptTokens);
  });

  test("each vendor's SDK sends it an image, and each listing says that it sees", async () => {
    const { question } = RECORDED;
    const content = [
      { type: "input_image", image_url: dataUrl("red.png") },
      { type: "input_text", text: question },
    ];
    const response = await openai.responses.create({
      ...settings,
      input: [user(content)],
      max_output_tokens: 16,
    });
    expect(response.output_text).toMatch(/red/i);

    const anthropic = new Anthropic({ baseURL: server.url, apiKey: "none" });
    const source = { type: "base64", media_type: "image/png", data: base64("red.png") };
    const messages = [user([{ type: "image", source }, QUESTION])];
    expect(
      (await anthropic.messages.create({ ...settings, messages, max_tokens: 12 })).content[0].text,
    ).toMatch(/red/i);
    expect((await anthropic.messages.countTokens({ model: "m", messages })).input_tokens).toBe(
      RECORDED.promptTokens,
    );

    const ollama = new Ollama({ host: server.url });
    const [options, images] = [{ temperature: 0, num_predict: 12 }, [pathOf("red.png")]];
    const chat = await ollama.chat({ model: "m", messages: [{ ...user(question), images }], options });
    expect(chat.message.content).toMatch(/red/i);
    expect((await ollama.generate({ model: "m", prompt: question, images, options })).response).toMatch(
      /red/i,
    );

    expect((await ollama.show({ model: "m" })).capabilities).toContain("vision");
    expect((await openai.models.list()).data[0].input_modalities).toEqual(["text", "image"]);
  });

  test("the library, both remote transports and the AI SDK take bytes and files", async () => {
    const [{ card }] = server.pool.models;
    const local = new Model(card, { model: server.model });
    const bytes = readFileSync(pathOf("red.png"));
    for (const [model, image] of [
      [local, pathToFileURL(pathOf("red.png"))],
      [connect(server.url), bytes],
      [connect(server.url, { transport: "websocket" }), await openAsBlob(pathOf("red.png"))],
    ]) {
      const { result } = model.chat({
        prompt: [{ type: "image", image }, QUESTION],
        temperature: 0,
        maxTokens: 16,
      });
      expect((await result).text).toMatch(/red/i);
      if (model !== local) await model.close();
    }
    const messages = [user([{ type: "image", image: bytes }, QUESTION])];
    expect(
      (await generateText({ model: llamaloop(local), messages, temperature: 0, maxOutputTokens: 12 })).text,
    ).toMatch(/red/i);
  });

  test("an image goes with a schema", async () => {
    const schema = object({ colour: { enum: ["green", "blue", "red"] } });
    const response_format = { type: "json_schema", json_schema: { name: "seen", schema } };
    expect(JSON.parse(await answer([about("red.png")], { response_format, max_tokens: 30 }))).toEqual({
      colour: "red",
    });
  });

  test("a stream goes on while an image is encoded, and the encoding can be cancelled", async () => {
    const controller = new AbortController();
    const body = { ...settings, messages: [about("small.png")], max_tokens: 1 };
    const seeing = openai.chat.completions.create(body, { signal: controller.signal });
    let hasEnded = false;
    const ended = seeing
      .catch(() => {})
      .then(() => {
        hasEnded = true;
      });
    await vi.waitFor(() => expect(server.model.engine.currentLoad().running).toBe(1), { timeout: 30_000 });
    expect((await ask([user("Hello.")], { ...ENDLESS, max_tokens: 4 })).usage.completion_tokens).toBe(4);
    expect(hasEnded).toBe(false);
    controller.abort();
    await ended;
    await vi.waitFor(() => expect(server.model.engine.currentLoad().running).toBe(0), { timeout: 30_000 });
  });

  test("run and chat take --image, and a saved conversation keeps it", async () => {
    const flags = ["-m", server.pool.models[0].path, "--temperature", "0", "--max-tokens", "12"];
    const withImage = [...flags, "--image", pathOf("red.png")];
    expect((await cli(["run", ...withImage, RECORDED.question]).exited).stdout).toMatch(/red/i);
    const chat = cli(["chat", ...withImage]);
    chat.child.stdin.end(`${RECORDED.question}\n`);
    expect((await chat.exited).stdout).toMatch(/red/i);
    const [saved] = readdirSync(inHome("conversations"));
    expect(JSON.parse(readFileSync(inHome("conversations", saved)))).toMatchObject({
      version: 2,
      messages: [{ content: [{ image: base64("red.png") }, QUESTION] }, {}],
    });
    expect((await cli(["chat", "--list"]).exited).stdout).toContain(RECORDED.question);
  });
});

describe("on random weights", () => {
  let server;
  beforeAll(async () => {
    server = await startServer({
      models: { m: MODELS.slidingWindow },
      mmproj: MODELS.projector,
      context: 8192,
    });
  });
  afterAll(() => server.close());
  const post = (messages, more) =>
    server.json("/v1/chat/completions", { ...settings, messages, max_tokens: 2, logprobs: true, ...more });
  const seen = async (...args) =>
    (await post(...args)).choices[0].logprobs.content.map(({ logprob }) => logprob);

  test("a turned, a transparent and a moving picture are the upright one", async () => {
    const upright = await seen([about("red.png")]);
    for (const name of ["red-turned.webp", "red-transparent.png", "red.gif"]) {
      const logprobs = await seen([about(name)]);
      expect(logprobs[0], name).toBeCloseTo(upright[0], 4);
    }
    expect((await seen([about("blue.png")]))[0]).not.toBeCloseTo(upright[0], 4);
  });

  test("a tool's image is shown on every API, beside the tools", async () => {
    const generate = vi.spyOn(server.model.engine, "generate");
    const [id, name, data] = ["call_1", "get_weather", base64("red.png")];
    const bodies = {
      "/v1/chat/completions": {
        messages: [
          user("Look."),
          { role: "assistant", tool_calls: [{ id, function: { name, arguments: "{}" } }] },
          { role: "tool", tool_call_id: id, content: [imagePart(dataUrl("red.png"))] },
        ],
        tools: [WEATHER_TOOL],
      },
      "/v1/responses": {
        input: [
          user("Look."),
          { type: "function_call", call_id: id, name, arguments: "{}" },
          {
            type: "function_call_output",
            call_id: id,
            output: [{ type: "input_image", image_url: dataUrl("red.png") }],
          },
        ],
      },
      "/v1/messages": {
        messages: [
          user("Look."),
          { role: "assistant", content: [{ type: "tool_use", id, name, input: {} }] },
          user([
            {
              type: "tool_result",
              tool_use_id: id,
              content: [{ type: "image", source: { type: "base64", data } }],
            },
          ]),
        ],
      },
      "/api/chat": {
        messages: [
          user("Look."),
          { role: "assistant", tool_calls: [{ function: { name, arguments: {} } }] },
          { role: "tool", content: "", images: [data] },
        ],
      },
    };
    for (const [path, body] of Object.entries(bodies)) {
      const limits = { max_tokens: 1, max_output_tokens: 16, options: { num_predict: 1 }, stream: false };
      generate.mockClear();
      expect((await server.post(path, { model: "m", ...limits, ...body })).status, path).toBe(200);
      expect(
        generate.mock.calls[0][0].images.map(({ file }) => file.toString("base64")),
        path,
      ).toEqual([data]);
    }
  });

  test("an image that a tool of the library's gives goes back to the model", async () => {
    const generate = vi.spyOn(server.model.engine, "generate");
    const image = readFileSync(pathOf("blue.png"));
    const { result } = connect(server.url).chat({
      prompt: "Look.",
      tools: { look: { run: () => ({ type: "image", image }) } },
      toolChoice: { name: "look" },
      maxSteps: 2,
      maxTokens: 100,
    });
    await result;
    expect(generate.mock.calls.some(([{ images }]) => images[0]?.file.equals(image))).toBe(true);
  });

  test("no image is part of the prefix that goes to disk", async () => {
    const generate = vi.spyOn(server.model.engine, "generate");
    generate.mockClear();
    await post([{ role: "system", content: "Be brief." }, about("red.png")]);
    const [{ chunks, images }] = generate.mock.calls[0];
    expect(chunks.findLast(({ isStable }) => isStable).end).toBeLessThanOrEqual(images[0].start);
  });

  test.each([
    ["cut short", dataUrl("red.png").slice(0, 200), /not a usable PNG/],
    ["text", "data:image/png;base64,aGVsbG8=", /not a usable PNG/],
    ["empty", "data:image/png;base64,", /it is empty/],
    ["too many pixels", dataUrl("vast.png"), /9000 by 9000 pixels/],
    ["an address", "https://example.com/cat.png", /no URL is fetched/],
  ])("an image that is %s gets 400 naming its part", async (_, url, reason) => {
    const { status, error } = await post([user([QUESTION, imagePart(url)])]);
    expect([status, error.param]).toEqual([400, "messages[0].content[1]"]);
    expect(error.message).toMatch(reason);
  });

  test("too many images are refused before any is decoded", async () => {
    const { status, error } = await post([user(Array(101).fill(imagePart("data:image/png;base64,")))]);
    expect([status, error.message]).toEqual([400, expect.stringContaining("the limit is 100 images")]);
  });

  test("a projector is found beside its model, and not beside another", async () => {
    const sees = async (names, options, projector = MODELS.projector) => {
      const folder = scratchFolder();
      for (const name of names)
        copyFileSync(/mmproj/.test(name) ? projector : MODELS.slidingWindow, join(folder, name));
      const model = await load(join(folder, names[0]), { context: 256, ...options });
      await model.close();
      return model.info.capabilities.includes("vision");
    };
    expect(await sees(["a-4b-UD-Q4_K_XL.gguf", "a-4b-Q8_0.gguf", "mmproj-F16.gguf"])).toBe(true);
    expect(await sees(["a-4b-Q4_K_M.gguf", "b-Q4_K_M.gguf", "mmproj-a-4b-f16.gguf"])).toBe(true);
    expect(await sees(["b-Q4_K_M.gguf", "a-4b-Q4_K_M.gguf", "mmproj-a-4b-f16.gguf"])).toBe(false);
    expect(await sees(["b-Q4_K_M.gguf", "a-4b-Q4_K_M.gguf", "mmproj-F16.gguf"])).toBe(false);
    expect(await sees(["a.gguf", "mmproj-F16.gguf"], {}, MODELS.recurrent)).toBe(false);
    expect(await sees(["a.gguf", "mmproj-F16.gguf"], { mmproj: "off" })).toBe(false);
    await expect(load(MODELS.hybrid, { mmproj: MODELS.recurrent })).rejects.toThrow(
      /is not a GGUF file that encodes images/,
    );
  });
});
