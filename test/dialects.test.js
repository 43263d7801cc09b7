import fc from "fast-check";
import { afterAll, beforeAll, describe, expect, test } from "vitest";
import { writeBegunTurn } from "../lib/chat/begun-turn.js";
import { spellParts } from "../lib/chat/cursor.js";
import { DIALECTS, REASONING_STYLES } from "../lib/chat/dialects/catalog.js";
import { markupOf, triggerOf, writeCalls } from "../lib/chat/dialects/dialect.js";
import { Reply } from "../lib/chat/fold.js";
import { CUT_ARGUMENTS } from "../lib/chat/history.js";
import { ReplyParser } from "../lib/chat/parser.js";
import { ReplyRun } from "../lib/chat/reply.js";
import { resolveSampling } from "../lib/chat/sampling.js";
import { TokenDecoder } from "../lib/chat/text-stream.js";
import { Engine } from "../lib/engine/engine.js";
import { mapStrings, toExact } from "../lib/json.js";
import { MODELS } from "./support/files.js";
import { callable, compilerFor, jsonAnswer } from "./support/plans.js";
import { object } from "./support/requests.js";
import { schemaWithValue } from "./support/schemas.js";

const ALL_MARKUP = DIALECTS.flatMap((dialect) =>
  REASONING_STYLES.map((style) => markupOf(dialect, style)),
).join();
const SEAM = "\ue000";

/** Pieces, with neighbours of one kind joined. */
function parse(plan, vocabulary, chunks) {
  const parser = new ReplyParser(plan, vocabulary);
  const reply = { reasoning: "", text: "", calls: [] };
  for (const piece of [...chunks, undefined].flatMap((chunk) => parser.feed(chunk))) {
    if (piece.type === "call-start") reply.calls.push({ name: piece.tool.name, json: "" });
    else if (piece.type === "arguments") reply.calls.at(-1).json += piece.text;
    else if (piece.type === "call-end") reply.calls.at(-1).isWhole = true;
    else reply[piece.type] += piece.text;
  }
  return reply;
}

describe.each([
  ["markers that are tokens", MODELS.marked],
  ["markers that are plain text", MODELS.small],
])("with %s", (_, path) => {
  let engine;
  let compile;
  beforeAll(async () => {
    engine = await Engine.load(path, { context: 1024, threads: 1 });
    engine.start(ALL_MARKUP);
    compile = compilerFor(engine);
  });
  afterAll(() => engine.close());

  const planFor = (dialect, tools, rest) =>
    compile({
      dialect,
      parallelCalls: true,
      answer: "text",
      tools: Object.entries(tools).map(([name, tool]) => callable(name, tool)),
      ...rest,
    });
  /** Seams keep a value's text from becoming tokens, as the prompt's guard does. */
  const write = (dialect, calls) =>
    writeCalls(
      dialect,
      calls.map(([name, value]) => ({
        id: "abcdefgh1",
        name,
        arguments: mapStrings(toExact(value), (text) => text.replace(/[<[]/g, `$&${SEAM}`)),
      })),
    );
  const tokensOf = (text) =>
    engine.tokenize(
      engine.vocabulary
        .split(text)
        .map((span) => (typeof span === "string" ? span.replaceAll(SEAM, "") : span)),
    );
  const fit = async (planned, text) => engine.fit((await planned).grammar, await tokensOf(text));

  async function readBack(planned, text) {
    expect(await fit(planned, text), text).toBe("whole");
    const { plan } = await planned;
    const decoder = new TokenDecoder(engine.vocabulary);
    const characters = [...Array.from(await tokensOf(text), (token) => decoder.decode(token)).join("")];
    const reply = parse(plan, engine.vocabulary, characters);
    for (let cut = 0; cut <= characters.length; cut++) {
      const halves = [characters.slice(0, cut).join(""), characters.slice(cut).join("")];
      if (JSON.stringify(parse(plan, engine.vocabulary, halves)) !== JSON.stringify(reply))
        expect.fail(`a cut at ${cut} changes ${text}`);
    }
    expect(reply.calls.every(({ isWhole }) => isWhole)).toBe(true);
    return { ...reply, calls: reply.calls.map(({ name, json }) => [name, JSON.parse(json)]) };
  }

  describe.each(DIALECTS.map((dialect) => [dialect.name + (dialect.separator === "" ? "" : " "), dialect]))(
    "%s",
    (_, dialect) => {
      const hasTokens = path === MODELS.marked;
      const city = {
        get: { parameters: object({ city: { type: "string" }, days: { type: "integer" } }, ["city"]) },
      };
      const call = ["get", { city: "Oslo" }];
      const answer = (text) => (dialect.answerOpen ?? "") + text;

      test("a generated call is accepted and read back the same at every split", async () => {
        const pairs = schemaWithValue(hasTokens ? [] : ['<|"|>']);
        await fc.assert(
          fc.asyncProperty(pairs, pairs, async (first, second) => {
            const plan = planFor(dialect, {
              get: { parameters: first.schema },
              "get.all": { parameters: second.schema },
            });
            const calls = [
              ["get", first.value],
              ["get.all", second.value],
            ].slice(dialect.separator === undefined ? 1 : 0);
            const read = (await readBack(plan, write(dialect, calls))).calls;
            expect(JSON.stringify(read)).toBe(JSON.stringify(calls));
          }),
          { seed: 1, numRuns: 10 },
        );
      });

      test("unknown names, missing, repeated and foreign keys and wrong types are refused", async () => {
        const plan = planFor(dialect, city, { answer: "none" });
        const good = write(dialect, [["get", { city: "Oslo", days: 2 }]]);
        expect(await fit(plan, good)).toBe("whole");
        const bad = [
          ["set", call[1]],
          ["get", { days: 2 }],
          ["get", { city: "Oslo", mood: 1 }],
          ["get", { city: "Oslo", days: [] }],
        ];
        for (const text of [
          ...bad.map((one) => write(dialect, [one])),
          good.replace("days", "city"),
          answer("Hello"),
        ]) {
          expect(await fit(plan, text), text).toBe("none");
        }
      });

      test("text is free, calls can be ruled out, and a JSON answer can stand beside them", async () => {
        expect(await readBack(planFor(dialect, city), answer("It is <b>sunny</b> {today}."))).toMatchObject({
          text: "It is <b>sunny</b> {today}.",
          calls: [],
        });
        expect(await fit(planFor(dialect, {}, { barred: ["get"] }), write(dialect, [call]))).toBe("none");
        if (triggerOf(dialect)) {
          expect(
            await readBack(planFor(dialect, city), `One moment <\n${write(dialect, [call])}`),
          ).toMatchObject({ text: "One moment <\n", calls: [call] });
        }
        const schema = object({ name: { type: "string" }, sunny: { type: "boolean" } }, []);
        const plan = planFor(dialect, city, { answer: jsonAnswer(schema) });
        for (const json of ['{"sunny": true}', '{"name": "get"}'])
          expect(await readBack(plan, answer(json))).toMatchObject({ text: json, calls: [] });
        expect((await readBack(plan, write(dialect, [call]))).calls).toEqual([call]);
        expect(await fit(plan, answer("Sunny"))).toBe("none");
      });

      test.skipIf(dialect.answerOpen)(
        "its opener may be spelled in plain tokens, or as a sibling's",
        async () => {
          const plan = planFor(dialect, city);
          const trigger = triggerOf(dialect) ?? "";
          const rest = write(dialect, [call]).slice(trigger.length);
          const plain = (marker) => [...marker].join(SEAM);
          const siblings = ["<tool_call>", "[TOOL_CALLS]", "<function_call>", "<|tool_call|>"];
          for (const marker of [trigger, ...siblings]) {
            for (const opener of [marker, ` ${plain(marker)}`].slice(0, marker ? 2 : 1))
              expect((await readBack(plan, opener + rest)).calls, opener).toEqual([call]);
          }
          for (const marker of dialect.otherOpeners ?? []) {
            const whole = write(dialect, [call]);
            const text = whole.includes(marker) ? whole.slice(whole.indexOf(marker)) : marker + rest;
            expect(await readBack(plan, `Wait. ${text}`)).toMatchObject({ text: "Wait. ", calls: [call] });
          }
          const quoted = `Write ${plain("<function_calls>")} first.`;
          expect(await readBack(plan, quoted)).toMatchObject({
            text: quoted.replaceAll(SEAM, ""),
            calls: [],
          });
        },
      );

      test.runIf(dialect.close)("an empty list is no call, unless one is required", async () => {
        const empty = dialect.open + dialect.close;
        expect(await readBack(planFor(dialect, city), empty)).toEqual({ reasoning: "", text: "", calls: [] });
        expect(await fit(planFor(dialect, city, { answer: "none" }), empty)).toBe("none");
      });

      test("a call that was cut is begun again as the start of the same call", async () => {
        const values = { note: 'a "b"\n<c>', days: 2, tags: ["x", { y: "z" }] };
        const [json, whole] = [
          JSON.stringify(values),
          write(dialect, [["get", values]]).replaceAll(SEAM, ""),
        ];
        const begun = (cut) => {
          const calls = [
            { id: "abcdefgh1", name: "get", arguments: new Map([[CUT_ARGUMENTS, json.slice(0, cut)]]) },
          ];
          return writeBegunTurn(
            { content: "", reasoningState: "none", calls },
            { dialect },
            false,
            (text) => text,
          );
        };
        // Whether a string needs a CDATA section shows only at its end.
        const withoutSections = (text) => text.replaceAll("<![CDATA[", "");
        for (let cut = 1; cut < json.length; cut++)
          expect(withoutSections(whole).startsWith(withoutSections(begun(cut))), begun(cut)).toBe(true);
        expect(begun(json.length - 1)).toMatch(/z$/);
      });

      test("reasoning comes before a call, closed or not", async () => {
        const style = REASONING_STYLES.at(dialect.answerOpen ? 0 : -1);
        for (const state of ["open", "optional"]) {
          const plan = planFor(dialect, city, { reasoning: { style, state }, answer: "none" });
          const thought = `${state === "open" ? "" : style.open}Which city?`;
          for (const close of triggerOf(dialect) ? [style.close, ""] : [style.close]) {
            expect(await readBack(plan, thought + close + write(dialect, [call]))).toEqual({
              reasoning: "Which city?",
              text: "",
              calls: [call],
            });
          }
        }
      });

      test("a custom tool's input follows its grammar", async () => {
        const grammars = [
          { syntax: "regex", definition: '^say "[a-z]+"\\n[^x]$' },
          { syntax: "lark", definition: 'start: "say " WORD LF /./\nWORD: /"[a-z]+"/\n%import common.LF' },
          {
            syntax: "lark",
            definition: 'start: line last\n?line: "say " /.*"/ /.*/ "\\n" -> said\nlast: /./',
          },
          { syntax: "lark", definition: 'start: "say " quoted "\\n" /./\nquoted: "\\"" quoted "\\"" | "hi"' },
        ];
        for (const grammar of grammars) {
          const plan = planFor(dialect, { shell: { custom: { grammar } } }, { answer: "none" });
          const good = ["shell", { input: 'say "hi"\n\\' }];
          expect((await readBack(plan, write(dialect, [good]))).calls).toEqual([good]);
          expect(await fit(plan, write(dialect, [["shell", { input: "say hi" }]]))).not.toBe("whole");
        }
      });

      // Random weights wander into every corner of the grammar.
      test.runIf(hasTokens)("whatever a random model writes under the grammar is a valid call", async () => {
        const short = { type: "string", maxLength: 6 };
        const parameters = object(
          {
            name: short,
            size: { type: ["integer", "null"], minimum: 0, maximum: 99 },
            tags: { type: "array", items: object({ on: { type: "boolean" }, text: short }, []), maxItems: 2 },
          },
          ["name"],
        );
        const { plan, grammar } = await planFor(
          dialect,
          { first: { parameters }, second: { parameters: object({}) } },
          { answer: "none", parallelCalls: false },
        );
        for (let seed = 0; seed < 12; seed++) {
          const sampling = resolveSampling({ temperature: 3, topK: 0, topP: 1, minP: 0, seed }, engine.facts);
          const request = { scope: "", prompt: Int32Array.of(65), maxTokens: 900, sampling, grammar };
          const { calls, done } = await Reply.of(
            new ReplyRun(engine, { plan, request, prefill: [], stop: [] }).events(),
          );
          expect([done.reason, done.timings.retries, calls.length]).toEqual(["tool_calls", 0, 1]);
        }
      });

      test.runIf(hasTokens)("the parser survives text that no grammar has seen", async () => {
        const parts = [...write(dialect, [call, call]).split(/(?=[<[{",])/), "\\", "'", "\n", "}", "]"].map(
          (part) => spellParts(engine.vocabulary, engine.vocabulary.split(part)),
        );
        const { plan } = await planFor(dialect, city, {
          reasoning: { style: REASONING_STYLES.at(-1), state: "optional" },
        });
        fc.assert(
          fc.property(
            fc.nat(parts.length),
            fc.array(fc.constantFrom(...parts), { maxLength: 20 }),
            (kept, noise) => {
              const chunks = [...parts.slice(0, kept), ...noise];
              expect(parse(plan, engine.vocabulary, chunks).text).toBe(
                parse(plan, engine.vocabulary, [chunks.join("")]).text,
              );
            },
          ),
          { seed: 2, numRuns: 100 },
        );
      });
    },
  );
});
