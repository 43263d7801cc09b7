import { execFileSync } from "node:child_process";
import { chmodSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { describe, expect, onTestFinished, test } from "vitest";
import { inHome } from "../lib/home.js";
import { freePort } from "../scripts/free-port.js";
import { MODELS, scratchFile, scratchFolder, template } from "./support/files.js";
import { filler, user, VERDICT, WEATHER_TOOL } from "./support/requests.js";
import { CLI, cli, spawnServer } from "./support/server.js";

function run(args, input = "", options = {}) {
  const command = cli(args, options);
  command.child.stdin.end(input);
  return command.exited;
}
const SMALL = ["--model", MODELS.small, "--ctx", "2048", "--temperature", "0"];

describe("serve", () => {
  const start = readFileSync(MODELS.marked);
  test.each([
    ["missing", () => `${scratchFolder()}/gone.gguf`, /no such file/],
    ["not GGUF", () => scratchFile("page.gguf", "<html>maintenance</html>"), /not a GGUF file/],
    ["empty", () => scratchFile("empty.gguf", ""), /not a GGUF file/],
    ["cut in its header", () => scratchFile("cut.gguf", start.subarray(0, 900)), /truncated/],
    [
      "cut in its weights",
      () => scratchFile("cut.gguf", start.subarray(0, -900)),
      /truncated: it has \d+ of \d+ bytes/,
    ],
    [
      "of an unknown architecture",
      () =>
        scratchFile("odd.gguf", Buffer.from(start.toString("latin1").replace("llama", "lemur"), "latin1")),
      /lemur/,
    ],
    ["a folder without a model", scratchFolder, /config.json is missing/],
    ["an unknown name", () => "gpt-4o", /profile \(qwen2.5-1.5b/],
  ])("a model that is %s gets one line and status 1", async (_, model, reason) => {
    const { status, stderr } = await run(["serve", "--port", "0", "--model", model()]);
    expect([status, stderr]).toEqual([1, expect.stringMatching(/^llamaloop: [^\n]+\n$/)]);
    expect(stderr).toMatch(reason);
  });

  test("says what it runs on, takes variables for flags, and names a port that is in use", async () => {
    const env = {
      ...process.env,
      LLAMALOOP_MODEL: MODELS.marked,
      LLAMALOOP_CTX: "300",
      LLAMALOOP_API_KEY: "a,b",
      LLAMALOOP_THREADS: "",
    };
    const server = await spawnServer(["--kernels", "stock", "--gpu", "off"], { env });
    onTestFinished(() => server.stop());
    expect(server.stdout).toMatch(
      /on CPU \(\w+ variant, stock kernels, \d+ threads?.*context 300, generic tool calls/,
    );
    expect((await server.json("/v1/models", undefined, { headers: { "x-api-key": "b" } })).status).toBe(200);
    expect((await run(["serve", "--port", new URL(server.url).port])).stderr).toMatch(/the port is in use/);
  });

  test("refuses to listen beyond loopback without a key", async () => {
    const env = { ...process.env, LLAMALOOP_ALLOW_NO_KEY: "false" };
    expect(await run(["serve", "--host", "0.0.0.0"], "", { env })).toMatchObject({
      status: 1,
      stdout: "",
      stderr: expect.stringContaining("--api-key"),
    });
  });
});

test("help succeeds, and a wrong flag is status 2", async () => {
  expect(await run(["--help"])).toMatchObject({
    status: 0,
    stdout: expect.stringMatching(/serve.*chat.*run.*pull.*ls.*rm.*render.*doctor/s),
  });
  for (const args of [["serve", "--ctx", "many"], ["serve", "--api-key", ""], ["dance"]])
    expect((await run(args)).status).toBe(2);
});

test("run answers a prompt or its input, as text or under a schema", async () => {
  expect(
    (await run(["run", ...SMALL, "--max-tokens", "12"], "What is the capital of France?")).stdout,
  ).toContain("Paris");
  const schema = scratchFile(
    "schema.json",
    `\ufeff${JSON.stringify(VERDICT, null, 2).replaceAll("\n", "\r\n")}`,
  );
  const piped = execFileSync("sh", [
    "-c",
    'echo "It is sunny." | "$@"',
    "sh",
    process.execPath,
    CLI,
    "run",
    ...SMALL,
    "--schema",
    schema,
    "Is it sunny?",
  ]);
  expect(JSON.parse(piped)).toEqual({ sunny: true });
  expect(await run(["run", ...SMALL, "--json", "--max-tokens", "2", "Hi"])).toMatchObject({
    status: 1,
    stderr: expect.stringContaining("cut the JSON short"),
  });
  expect((await run(["run", ...SMALL])).status).toBe(1);
});

test("chat saves, lists and resumes; an interrupt stops the reply, and kill -9 leaves the file whole", async () => {
  const saved = () =>
    JSON.parse(readFileSync(inHome("conversations", readdirSync(inHome("conversations"))[0])));
  await run(["chat", ...SMALL, "--max-tokens", "12"], "What is the capital of France?\n");
  expect(saved()).toMatchObject({
    version: 1,
    messages: [user("What is the capital of France?"), { content: expect.stringContaining("Paris") }],
  });
  expect((await run(["chat", "--list"])).stdout).toContain("What is the capital of France?");

  const resumed = cli(["chat", "--resume", "--temperature", "0"]);
  resumed.child.stdin.write("Write a very long story about a city, in ten chapters.\n");
  await resumed.until(/^[\s\S]{10,}Resuming/);
  resumed.child.kill("SIGINT");
  await expect.poll(() => saved().messages.length, { timeout: 20_000 }).toBe(4);
  expect(saved().messages[3].content.length).toBeLessThan(300);
  resumed.child.stdin.write("And another.\n");
  await resumed.stop("SIGKILL");
  expect(saved().messages.length).toBeGreaterThanOrEqual(4);

  writeFileSync(inHome("conversations", "future.json"), '{"version": 3}');
  expect((await run(["chat", "--resume", "future"])).stderr).toMatch(/saved by a newer llamaloop/);
});

test("chat keeps a saved conversation's cache, and nothing of one that is not saved", async () => {
  const home = scratchFolder();
  const chat = (...flags) =>
    run(["chat", "--model", MODELS.marked, "--max-tokens", "4", ...flags], `${filler(10)}\n`, {
      env: { ...process.env, LLAMALOOP_HOME: home },
    });
  await chat("--no-save");
  expect(readdirSync(home)).toEqual([]);
  await chat();
  expect(readdirSync(home).sort()).toEqual(["conversations", "prefixes"]);
});

test("chat's commands reach no model", async () => {
  const lines = [
    "/help",
    "/system Be brief.",
    "One",
    "/clear",
    "/nonsense now",
    "/etc/hosts is a file",
    "//help",
  ];
  const env = { ...process.env, LLAMALOOP_HOME: scratchFolder() };
  const { stderr } = await run(
    ["chat", "--model", MODELS.marked, "--max-tokens", "1"],
    `${lines.join("\n")}\n`,
    { env },
  );
  expect(stderr).toMatch(/\/system \[TEXT\].*There is no command \/nonsense/s);
  const folder = join(env.LLAMALOOP_HOME, "conversations");
  const said = readdirSync(folder).map((name) =>
    JSON.parse(readFileSync(join(folder, name)))
      .messages.filter(({ role }) => role !== "assistant")
      .map(({ content }) => content),
  );
  expect(said.sort()).toEqual([
    ["Be brief.", "/etc/hosts is a file", "/help"],
    ["Be brief.", "One"],
  ]);
});

test("render takes a body of any API, and files as people save them", async () => {
  const source = readFileSync(template("bare-results"), "utf8").replace("tags.\\n", "tags.\n");
  const render = async (body, save = (text) => text) => {
    const flags = ["--model", MODELS.marked, "--chat-template", scratchFile("template.jinja", save(source))];
    const { stdout, stderr } = await run(["render", "-", ...flags], save(JSON.stringify(body, null, 1)));
    return stdout || stderr;
  };
  const body = { messages: [{ role: "system", content: "Sé breve." }, user("Hi")] };
  const expected = await render(body);
  expect(expected).toContain("Sé breve.");
  expect(await render({ system: "Sé breve.", messages: [user("Hi")], max_tokens: 1 })).toBe(expected);
  expect(await render({ instructions: "Sé breve.", input: "Hi" })).toBe(expected);
  expect(await render({ system: "Sé breve.", prompt: "Hi" })).toBe(expected);
  expect(await render({ prompt: "Raw" })).toContain("(3 tokens)\nRaw\n");
  expect(await render(body, (text) => `\ufeff${text.replaceAll("\n", "\r\n")}`)).toBe(expected);
  for (const encoding of ["latin1", "utf16le"])
    expect(await render(body, (text) => Buffer.from(text, encoding))).toMatch(
      /standard input.*not text in UTF-8/,
    );
});

describe("launch", () => {
  const MODEL = ["--model", MODELS.marked, "--ctx", "24576"];
  /** A stand-in for Codex, which shows what it was given and what the server there serves. */
  function standIn() {
    const program = scratchFile(
      "codex",
      `#!${process.execPath}
      const url = /base_url="(.*?)"/.exec(process.argv.join(" "))[1];
      fetch(url + "/models").then((r) => r.json()).then(({ data }) => {
        console.log(JSON.stringify({ url, last: process.argv.at(-1), model: data[0].id }));
        process.exitCode = 7;
      });`,
    );
    chmodSync(program, 0o755);
    return { env: { ...process.env, PATH: dirname(program) } };
  }

  test("starts a server, passes arguments and the status on, and ends the server", async () => {
    const port = String(await freePort());
    const { status, stdout } = await run(
      ["launch", "codex", "--port", port, ...MODEL, "--", "exec", "--a b"],
      "",
      standIn(),
    );
    const { url, ...seen } = JSON.parse(stdout);
    expect([status, seen]).toEqual([7, { last: "--a b", model: "tiny-llama" }]);
    await expect(fetch(url)).rejects.toThrow();
  });

  test("uses a running server, prints its settings, and names what is missing", async () => {
    const server = await spawnServer(MODEL);
    onTestFinished(() => server.stop());
    const there = ["--port", new URL(server.url).port];
    expect(JSON.parse((await run(["launch", "codex", ...there], "", standIn())).stdout).url).toBe(
      `${server.url}/v1`,
    );
    expect((await run(["launch", "opencode", "--print", ...there])).stdout).toMatch(
      /^OPENCODE_CONFIG_CONTENT='.*"context":24576/m,
    );
    expect((await run(["launch", "claude", "--print", ...there])).stderr).toMatch(
      /needs a context of 32768.*has 24576.*--ctx/,
    );
    expect((await run(["launch", "claude", ...there], "", standIn())).stderr).toContain(
      "npm install -g @anthropic-ai/claude-code",
    );
  });
});

test("render prints the prompt and the grammar; doctor the back end and the tool support", async () => {
  const flags = ["--model", MODELS.marked, "--chat-template", template("thinking-tools")];
  const { stdout } = await run(
    ["render", "-", ...flags],
    JSON.stringify({ messages: [user("Hi")], tools: [WEATHER_TOOL] }),
  );
  expect(stdout).toMatch(/prompt \(\d+ tokens\)\n<\|im_start\|>system\n.*get_weather.*--- grammar\nstart: /s);
  expect((await run(["doctor", ...flags])).stdout).toMatch(
    /CPU +\w+ variant.*Memory.*Tools +native \(hermes\)/s,
  );
});
