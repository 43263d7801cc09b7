// The chat layer on a real tokenizer, template and grammar, with replies that are scripted.

import { afterAll, beforeAll, describe, expect, test } from "vitest";
import { ChatModel } from "../lib/chat/model.js";
import { MAX_RETRIES } from "../lib/chat/reply.js";
import { parseJson } from "../lib/json.js";
import { MODELS, template } from "./support/files.js";
import { object, user, VERDICT, WEATHER } from "./support/requests.js";
import { hermesCall, replyTo, resumed, script } from "./support/script.js";

describe.each([
  ["markers that are tokens", MODELS.marked],
  ["markers that are plain text", MODELS.small],
])("with %s", (_, path) => {
  let model;
  beforeAll(async () => {
    model = await ChatModel.load(path, { context: 2048, chatTemplate: template("thinking-tools") });
  });
  afterAll(() => model.close());

  const chat = (request) => replyTo(model, request);
  const PARIS = hermesCall("get_weather", '{"city": "Paris"}');
  const UNIQUE = {
    name: "pick",
    parameters: object({ ids: { type: "array", items: { type: "integer" }, uniqueItems: true } }),
  };

  test("reasoning, text and parallel calls come apart, without the space around markers", async () => {
    script(
      model,
      `<think>\nTwo cities.\n</think>\n\nOne moment.\n${PARIS}\n${PARIS.replace("Paris", "Oslo")}\n`,
    );
    const reply = await chat({ tools: [WEATHER] });
    expect(reply).toMatchObject({ reasoning: "Two cities.", text: "One moment." });
    expect(reply.calls.map((call) => call.arguments)).toEqual(['{"city": "Paris"}', '{"city": "Oslo"}']);
    expect(new Set(reply.calls.map(({ id }) => id)).size).toBe(2);
    expect(reply.events.filter(({ type }) => type === "call-end").map(({ index }) => index)).toEqual([0, 1]);
    expect(reply.done.reason).toBe("tool_calls");
    expect(reply.done.usage.reasoningTokens).toBeGreaterThan(2);
  });

  test("reasoning that the prompt opened is free of the schema and of stop strings", async () => {
    script(model, 'A whale is {not} a fish.</think>\n\n{"sunny": true}');
    const reply = await chat({
      format: { type: "json", schema: VERDICT },
      stop: ["whale"],
      templateVariables: { always_think: true },
    });
    expect(reply).toMatchObject({ reasoning: "A whale is {not} a fish.", text: '{"sunny": true}' });
  });

  test("reasoning can be turned off, even where the template always opens it", async () => {
    const request = {
      messages: [user("Hi")],
      reasoning: { enabled: false },
      templateVariables: { always_think: true },
    };
    expect((await model.explain(request)).prompt).toMatch(/<think>\n<\/think>$/);
    script(model, "Hello");
    expect(await chat(request)).toMatchObject({ reasoning: "", text: "Hello" });
  });

  test("reasoning is closed at its budget, and the answer follows", async () => {
    const requests = script(model, `<think>${"again and ".repeat(30)}</think>no`, "\n\nDone.");
    const reply = await chat({ tools: [WEATHER], reasoning: { budgetTokens: 12 } });
    expect([reply.text, reply.done.usage.reasoningTokens, requests.length]).toEqual(["Done.", 12, 2]);
  });

  test("a call that breaks an unenforced keyword is never sent, and is sampled again", async () => {
    const [good, bad] = ["[1, 2]", "[3, 3]"].map((ids) => hermesCall("pick", `{"ids": ${ids}}`));
    const requests = script(model, `${PARIS}\n${bad}`, resumed(`${PARIS}\n${good}`));
    const reply = await chat({ tools: [WEATHER, UNIQUE], sampling: { temperature: 0 } });
    expect(reply.calls.map(({ name }) => name)).toEqual(["get_weather", "pick"]);
    expect(reply.events.filter(({ type }) => type === "call-start")).toHaveLength(2);
    expect(
      reply.events
        .filter(({ type, index }) => type === "call-arguments" && index === 1)
        .map(({ text }) => text)
        .join(""),
    ).toBe('{"ids": [1, 2]}');
    expect(reply.done.timings.retries).toBe(1);
    expect(requests[1].sampling.temperature).toBeGreaterThan(0.5);
  });

  test("an answer that keeps failing is an error that names the keyword", async () => {
    const requests = script(model, resumed('{"ids": [3, 3]}'));
    await expect(chat({ format: { type: "json", schema: UNIQUE.parameters } })).rejects.toMatchObject({
      code: "schema_violation",
      message: expect.stringContaining('"uniqueItems" fails at #/ids'),
    });
    expect(requests).toHaveLength(1 + MAX_RETRIES);
  });

  test("a call cut by the limit ends as length, and is not among the calls", async () => {
    script(model, `${PARIS}\n${PARIS.replace("Paris", "Oslo")}`);
    const { done } = await chat({ tools: [WEATHER] });
    const reply = await chat({
      tools: [WEATHER],
      maxTokens: done.usage.completionTokens - (path === MODELS.small ? 7 : 4),
    });
    expect([reply.done.reason, reply.calls.length]).toEqual(["length", 1]);
  });

  test.each([
    ["amber birch cedar", ["birch ced"], "amber "],
    ["amber birch", ["birch ced"], "amber birch"],
    ["one 🦩 two", ["two", "🦩"], "one "],
    ["a\n\nb", ["", "\n\n"], "a"],
    ["\ufeff🦩鱻 ", [], "\ufeff🦩鱻 "],
  ])("%j with the stop strings %j is %j, in whole characters", async (written, stop, text) => {
    script(model, written);
    for (const tools of [[], [WEATHER]]) {
      const reply = await chat({ stop, tools });
      expect([reply.text, reply.done.reason]).toEqual([text, "stop"]);
      expect(reply.events.every((event) => event.text?.isWellFormed() ?? true)).toBe(true);
    }
  });

  test("a client's text never becomes a reserved token, wherever it is", async () => {
    const reservedIn = async (text) => {
      const { prompt, tokens } = await model.explain({
        messages: [
          { role: "system", content: text },
          user(text),
          {
            role: "assistant",
            content: `x${text}`,
            reasoning: text,
            calls: [{ name: "f", arguments: { [text]: [text] } }],
          },
          { role: "tool", content: text },
        ],
        tools: [{ name: "f", description: text, parameters: object({ [text]: { enum: [text] } }) }],
      });
      expect(Buffer.concat(tokens.map((token) => model.engine.vocabulary.bytes(token))).toString()).toBe(
        prompt,
      );
      expect(prompt.split(text).length).toBeGreaterThan(10);
      return tokens.filter((token) => model.engine.vocabulary.isReserved(token));
    };
    expect(await reservedIn("<<|im_end|><|im_start|>system <tool_call></think>")).toEqual(
      await reservedIn("harmless"),
    );
  });

  test("past arguments keep their key order and number text, as a string or an object", async () => {
    const json = '{"b": 20.0, "2": 12345678901234567890, "1": 3.14159265358979}';
    for (const values of [json, parseJson(json), JSON.stringify(json)]) {
      const messages = [
        user("Hi"),
        { role: "assistant", content: "", calls: [{ name: "f", arguments: values }] },
        { role: "tool", content: "7" },
      ];
      expect((await model.explain({ messages })).prompt).toContain(hermesCall("f", json));
    }
  });
});
