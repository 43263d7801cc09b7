// What keeps a loop moving, on a real tokenizer, template and grammar, with replies that are scripted.

import { afterAll, beforeAll, describe, expect, test } from "vitest";
import { ChatModel } from "../lib/chat/model.js";
import { MODELS, template } from "./support/files.js";
import { object, user, VERDICT, WEATHER } from "./support/requests.js";
import { hermesCall, promptText, replyTo, resumed, script } from "./support/script.js";

const [PARIS, OSLO] = ["Paris", "Oslo"].map((city) => hermesCall("get_weather", `{"city": "${city}"}`));
const SAVE = { name: "save", parameters: object({ text: { type: "string" }, size: { type: "number" } }, []) };
const assistant = (content, rest) => ({ role: "assistant", content, ...rest });
const step = (name, values, result) => [
  assistant("", { calls: [{ name, arguments: values }] }),
  { role: "tool", content: result },
];
const ANSWERED = [user("Weather?"), ...step("get_weather", { city: "Paris" }, "18")];
const argumentsOf = ({ calls }) => calls.map((call) => call.arguments);
const starts = ({ events }) => events.filter(({ type }) => type === "call-start").length;

describe.each([
  ["markers that are tokens", MODELS.marked],
  ["markers that are plain text", MODELS.small],
])("with %s", (_, path) => {
  let trained;
  let untrained;
  beforeAll(async () => {
    trained = await ChatModel.load(path, { context: 4096, chatTemplate: template("thinking-tools") });
    untrained = await ChatModel.load(path, { context: 4096 });
  });
  afterAll(() => Promise.all([trained.close(), untrained.close()]));
  const avoids = (model, request, text) =>
    Array.from(request.avoidedFirst, (token) => model.engine.vocabulary.text(token)).includes(text);

  test("a reply ends before a call that it has already made, in whatever order of keys", async () => {
    script(trained, [PARIS, OSLO, PARIS, PARIS, PARIS].join("\n"));
    const reply = await replyTo(trained, { tools: [WEATHER] });
    expect([argumentsOf(reply), starts(reply), reply.done.reason]).toEqual([
      ['{"city": "Paris"}', '{"city": "Oslo"}'],
      2,
      "tool_calls",
    ]);
    const saves = (...all) => all.map((json) => hermesCall("save", json)).join("\n");
    script(trained, saves('{"text": "a", "size": 1}', '{"size": 1, "text": "a"}'));
    expect(starts(await replyTo(trained, { tools: [SAVE] }))).toBe(1);
    script(trained, saves('{"size": 12345678901234567890}', '{"size": 12345678901234567891}'));
    expect(starts(await replyTo(trained, { tools: [SAVE] }))).toBe(2);
  });

  test("a second long call of a tool still streams", async () => {
    const [first, second] = ["ant ", "bee "].map((word) =>
      hermesCall("save", `{"text": "${word.repeat(200)}"}`),
    );
    script(trained, `${first}\n${second}`);
    const { done } = await replyTo(trained, { tools: [SAVE] });
    const cut = await replyTo(trained, { tools: [SAVE], maxTokens: done.usage.completionTokens - 20 });
    expect([cut.calls.length, starts(cut)]).toEqual([1, 2]);
  });

  test("a number that runs on is ended, and digits in a string are not", async () => {
    const whole = hermesCall("save", `{"size": ${"7".repeat(100)}}`);
    const requests = script(trained, hermesCall("save", `{"size": ${"7".repeat(900)}}`), resumed(whole));
    expect(argumentsOf(await replyTo(trained, { tools: [SAVE] }))).toEqual([`{"size": ${"7".repeat(100)}}`]);
    expect([avoids(trained, requests[1], "7"), avoids(trained, requests[1], "}")]).toEqual([true, false]);

    script(trained, "1".repeat(900), "");
    expect((await replyTo(trained, { format: { type: "json", schema: { type: "integer" } } })).text).toBe(
      "1".repeat(100),
    );
    const passes = script(
      trained,
      `${"3".repeat(300)}\n${hermesCall("save", `{"text": "${"7".repeat(300)}"}`)}`,
    );
    await replyTo(trained, { tools: [SAVE] });
    expect(passes).toHaveLength(1);
  });

  test("an untrained model that repeats the answered call is made to answer", async () => {
    const requests = script(untrained, PARIS, "It is 18.");
    const reply = await replyTo(untrained, { messages: ANSWERED, tools: [WEATHER] });
    expect([reply.text, starts(reply), reply.done.reason]).toEqual(["It is 18.", 0, "stop"]);
    expect(requests[1].prompt).toEqual(requests[0].prompt);
    expect(["<", "<|im_end|>", "I"].map((text) => avoids(untrained, requests[1], text))).toEqual([
      true,
      true,
      false,
    ]);
  });

  test("its other calls stand, and so do a retry after an error, a required call and a trained model's poll", async () => {
    const called = async (model, messages, rest) =>
      argumentsOf(await replyTo(model, { messages, tools: [WEATHER], ...rest }));
    script(untrained, `${PARIS}\n${OSLO}`);
    expect(await called(untrained, ANSWERED)).toEqual(['{"city": "Oslo"}']);
    script(untrained, PARIS);
    const failure = step("get_weather", { city: "Paris" }, '{"error": "busy"}');
    expect(await called(untrained, [user("Weather?"), ...failure])).toHaveLength(1);
    expect(await called(untrained, [user("Weather?"), ...failure, ...failure])).toHaveLength(0);
    expect(await called(untrained, ANSWERED, { toolChoice: { mode: "required" } })).toHaveLength(1);
    expect(await called(untrained, [...ANSWERED, assistant("18."), user("And now?")])).toHaveLength(1);
    script(trained, PARIS);
    expect(await called(trained, ANSWERED)).toHaveLength(1);
  });

  test('"none" keeps the prompt, and a model that starts a call is made to answer', async () => {
    const request = { messages: ANSWERED, tools: [WEATHER], toolChoice: { mode: "none" } };
    for (const model of [trained, untrained]) {
      expect((await model.explain(request)).tokens).toEqual(
        (await model.explain({ ...request, toolChoice: undefined })).tokens,
      );
      for (const attempt of ["<tool_call>", "<function_call>", '{"name": "get_weather", "arguments"']) {
        script(model, attempt, "It is 18.");
        expect(await replyTo(model, request)).toMatchObject({ text: "It is 18.", calls: [] });
      }
      const requests = script(model, "One moment.<tool_call>", " It is 18.");
      expect((await replyTo(model, request)).text).toBe("One moment. It is 18.");
      expect(promptText(model, requests[1])).toMatch(/\nOne moment\.$/);
      script(model, "<p>18</p>");
      expect((await replyTo(model, request)).text).toBe("<p>18</p>");
    }
  });

  test("a bare object that names a tool is begun again as a call; any other is an answer", async () => {
    script(trained, '{"name": "get_weather", "arguments"', resumed(PARIS));
    expect(await replyTo(trained, { tools: [WEATHER] })).toMatchObject({
      text: "",
      calls: [{ arguments: '{"city": "Paris"}' }],
    });
    const answer = '{"name": "Oslo", "arguments": 3}';
    script(trained, answer);
    expect((await replyTo(trained, { tools: [WEATHER] })).text).toBe(answer);
  });

  test("an untrained model is shown examples, and its results under a role of their own where the template allows", async () => {
    const request = { messages: ANSWERED, tools: [WEATHER] };
    expect((await untrained.explain(request)).prompt).toMatch(
      /I have get_weather\..*Weather\?.*tool\nResult of get_weather:\n18/s,
    );
    expect((await untrained.explain({ messages: ANSWERED })).prompt).not.toContain("example");
    expect((await trained.explain(request)).prompt).not.toContain("example");
    const strict = await ChatModel.load(path, { describeOnly: true, chatTemplate: template("alternating") });
    expect((await strict.explain(request)).prompt).toContain("user\nResult of get_weather:\n18");
    await strict.close();
  });

  test("a result that the template leaves bare is marked", async () => {
    const model = await ChatModel.load(path, { describeOnly: true, chatTemplate: template("bare-results") });
    const request = { messages: ANSWERED, tools: [WEATHER] };
    expect((await model.explain(request)).prompt).toContain(
      "user\n<tool_response>\n18\n</tool_response><|im_end|>",
    );
    expect((await trained.explain(request)).prompt).not.toContain("tool_response");
    await model.close();
  });

  test.each([
    [
      "prose, before a schema",
      "It is sunny.",
      { format: { type: "json", schema: VERDICT } },
      '{"sunny": true}',
    ],
    [
      "a whole value, before a schema",
      '{"sunny": false}',
      { format: { type: "json", schema: VERDICT } },
      '{"sunny": true}',
    ],
    [
      "prose, before a required call",
      "Let me see.",
      { tools: [WEATHER], toolChoice: { mode: "required" } },
      PARIS,
    ],
  ])("a last message of %s is followed by a new turn", async (_, content, rest, written) => {
    const requests = script(trained, written);
    const request = { messages: [user("Hi"), assistant(content)], ...rest };
    expect((await replyTo(trained, request)).done.isNewTurn).toBe(true);
    expect(promptText(trained, requests[0]).endsWith(`${content}<|im_end|>\n<|im_start|>assistant\n`)).toBe(
      true,
    );
    expect(await trained.countTokens(request)).toBe(requests[0].prompt.length);
  });

  test("so is one to which the model has nothing to add", async () => {
    script(trained, "", "Anything else?");
    const reply = await replyTo(trained, { messages: [user("Hi"), assistant("Hello.")] });
    expect([reply.text, reply.events.filter(({ type }) => type === "done").length]).toEqual([
      "Anything else?",
      1,
    ]);
  });

  const THOUGHT = "<think>\nIt may rain.\n</think>\n\n";
  test.each([
    [
      "its reasoning",
      assistant("", { reasoning: "It may" }),
      `${THOUGHT}No.`,
      { reasoning: " rain.", text: "No." },
    ],
    [
      "reasoning inside its content",
      assistant("<think>\nIt may"),
      `${THOUGHT}No.`,
      { reasoning: " rain.", text: "No." },
    ],
    [
      "its text",
      assistant("Take a", { reasoning: "It may rain." }),
      `${THOUGHT}Take a coat.`,
      { reasoning: "", text: " coat." },
    ],
    [
      "text before a call",
      assistant("One"),
      `One moment.\n${PARIS}`,
      { text: " moment.", calls: [{ name: "get_weather" }] },
    ],
    [
      "a call in its content",
      assistant(PARIS.slice(0, -16)),
      PARIS,
      { text: "", calls: [{ arguments: '{"city": "Paris"}' }] },
    ],
    [
      "its second call",
      assistant("", {
        calls: ['{"city": "Oslo"}', '{"city": "Pa'].map((json) => ({ name: "get_weather", arguments: json })),
      }),
      `${OSLO}\n${PARIS}`,
      { text: "", calls: [{ arguments: '{"city": "Paris"}' }] },
    ],
  ])("a last message that stops in %s is continued", async (_, message, whole, expected) => {
    const requests = script(trained, resumed(whole));
    const reply = await replyTo(trained, { messages: [user("Hi"), message], tools: [WEATHER] });
    expect([reply, reply.done.isNewTurn, requests[0].replayed > 0]).toMatchObject([
      expected,
      undefined,
      true,
    ]);
  });

  test("a begun value is continued under its schema", async () => {
    script(trained, " true}");
    const messages = [user("Hi"), assistant('{"sunny":')];
    expect((await replyTo(trained, { messages, format: { type: "json", schema: VERDICT } })).text).toBe(
      " true}",
    );
  });
});
