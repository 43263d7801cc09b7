import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, test } from "vitest";
import { normalizeHistory } from "../lib/chat/history.js";
import { Jinja } from "../lib/chat/template/jinja.js";
import { ChatTemplate } from "../lib/chat/template/template.js";
import { parseJson, toExact } from "../lib/json.js";
import { translateChat } from "../lib/protocols/openai/chat.js";
import { referenceData, scratchFile, template } from "./support/files.js";
import { functionTool, object, user } from "./support/requests.js";

const call = (id, name, values) => ({ id, type: "function", function: { name, arguments: values } });
const TOOLS = [
  functionTool(
    "find_room",
    object(
      { floor: { anyOf: [{ type: "integer" }, { type: "null" }] }, wing: { type: ["string", "null"] } },
      [],
    ),
    "Finds ToolWords",
  ),
  { type: "function", function: { name: "ring_bell" } },
];
/** What real clients send, all at once. */
const MESSY = [
  { role: "system", content: "FirstRule" },
  { role: "developer", content: [{ type: "text", text: "SecondRule" }] },
  user([
    { type: "text", text: "FirstPart" },
    { type: "text", text: "SecondPart" },
  ]),
  {
    role: "assistant",
    content: null,
    tool_calls: [
      call("call_0123456789abcdef", "find_room", '{"floor": null, "wing": "EastWing"}'),
      call("x", "find_room", { floor: 4321 }),
    ],
  },
  { role: "tool", tool_call_id: "x", content: "SecondResult" },
  { role: "tool", content: [{ type: "text", text: "FirstResult" }] },
  { role: "assistant", content: "AnAnswer", reasoning: "A thought" },
  { role: "system", content: "LateRule" },
  user("OneQuestion"),
  user("AnotherQuestion"),
  {
    role: "assistant",
    content: "Ringing.",
    reasoning_content: "Why not",
    tool_calls: [call(undefined, "ring_bell", "")],
  },
  { role: "tool", name: "ring_bell", content: "LastResult" },
];
const MUST_SHOW = [
  "ToolWords",
  "FirstRule",
  "SecondRule",
  "FirstPart",
  "SecondPart",
  "EastWing",
  "4321",
  "FirstResult",
  "SecondResult",
  "AnAnswer",
  "LateRule",
  "OneQuestion",
  "AnotherQuestion",
  "LastResult",
];

function renderMessy(path) {
  const chatTemplate = new ChatTemplate(readFileSync(path, "utf8"), { bos_token: "<s>", eos_token: "</s>" });
  const [{ messages }] = translateChat({ messages: MESSY }).requests;
  const tools = TOOLS.map(({ function: tool }) =>
    toExact(functionTool(tool.name, tool.parameters ?? object({}), tool.description ?? "")),
  );
  const render = (history, toolsFirst) =>
    chatTemplate.renderer({ mayHoldReserved: () => false }, tools, {}, toolsFirst)(normalizeHistory(history));
  const text = render(messages, false);
  for (const prompt of [text, render(messages, true)])
    expect(MUST_SHOW.filter((word) => !prompt.includes(word))).toEqual([]);
  // Mistral's older templates move the tools to the last question, so the order is that of a first turn.
  expect(render(messages.slice(0, 3), true)).toMatch(/ToolWords.*FirstRule/s);
  expect(text.indexOf("FirstResult")).toBeLessThan(text.indexOf("SecondResult"));
  return chatTemplate.traits;
}

test.each([
  ["thinking-tools", "native", "hermes"],
  ["alternating", "generic", "generic"],
  ["bare-results", "native", "hermes"],
  ["xml-params", "native", "minicpm5"],
])("%s shows all of a messy history", (name, toolSupport, dialect) => {
  expect(renderMessy(template(name))).toMatchObject({ toolSupport, dialect: { name: dialect } });
});

test("a template that reads content only as typed parts shows the whole history", () => {
  const source =
    '{% for m in messages %}{{ m.role }}:{% for p in m.content %}{% if p.type == "text" %}{{ p.text }}{% endif %}{% endfor %}{% endfor %}';
  expect(renderMessy(scratchFile("parts.jinja", source)).abilities.readsStrings).toBe(false);
});

test("a template that cannot show a question is refused with its reason", () => {
  expect(() => new ChatTemplate('{{ raise_exception("needs a picture") }}', {})).toThrow(
    /plain question: needs a picture/,
  );
});

test.each([
  ["{{ value | tojson }}", '{"b": 20.0, "2": 12345678901234567890, "1": [null, true, "é\'"]}'],
  ["{{ value }}", `{'b': 20.0, '2': 12345678901234567890, '1': [None, True, "é'"]}`],
  [
    "{% for k, v in value.items() %}{{ k }}={{ v | string }};{% endfor %}",
    `b=20.0;2=12345678901234567890;1=[None, True, "é'"];`,
  ],
  ["{{ '\\n a \\n'.strip('\\n') }}|{{ 'xax'.lstrip('x') }}|{{ 'xax'.rstrip('x') }}", " a |ax|xa"],
  ["{% set l = [3] %}{% set _ = l.append(1) %}{{ l | min }}{{ l | max }}{{ l.pop() }}{{ l }}", "131[3]"],
  ["{{ {0: 'zero'}[0] }} {{ '<{}>'.format('a') }} {{ '%s!' | format('b') }}", "zero <a> b!"],
  [
    "{% for x in missing %}x{% endfor %}{{ missing | length }}{{ 'a' ~ none }}{{ {'a': 1}[['a']] is defined }}",
    "0aNoneFalse",
  ],
  ["{{ ['a', 'b'] | map('upper') | join(',') }} {{ [] == [] }} {{ none in ['a'] }}", "A,B True False"],
])("%s renders as in Python", (source, expected) => {
  const value = parseJson('{"b": 20.0, "2": 12345678901234567890, "1": [null, true, "é\'"]}');
  expect(new Jinja(source).render({ value })).toBe(expected);
});

const folder = referenceData("templates");
describe.runIf(folder)("model makers' templates", () => {
  const files = folder ? readdirSync(folder).sort((a, b) => a.localeCompare(b, "en")) : [];
  const rows = new Map();
  test.each(files)("%s shows all of a messy history", (file) => {
    const { toolSupport, dialect, reasoning } = renderMessy(join(folder, file));
    const style = reasoning ? `\`${reasoning.open.replaceAll("|", "\\|")}\`` : "";
    rows.set(
      file,
      `| ${file.replace(".jinja", "")} | ${toolSupport} | ${toolSupport === "native" ? dialect.name : ""} | ${style} |`,
    );
  });

  test("docs/templates.md lists them as they are", async () => {
    const [introduction] = readFileSync("docs/templates.md", "utf8").split("| Template");
    const table = [
      "| Template | Tool calls | Dialect | Reasoning |",
      "|---|---|---|---|",
      ...rows.values(),
    ].join("\n");
    await expect(`${introduction}${table}\n`).toMatchFileSnapshot("../docs/templates.md");
  });
});
