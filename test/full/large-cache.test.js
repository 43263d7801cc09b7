import { execFileSync } from "node:child_process";
import { readdirSync, readFileSync, statSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { hubModel, scratchFolder } from "../support/files.js";
import { filler, user } from "../support/requests.js";
import { spawnServer } from "../support/server.js";

const MIB = 2 ** 20;
const residentMib = ({ child }, field) =>
  Number(new RegExp(`${field}:\\s*(\\d+)`).exec(readFileSync(`/proc/${child.pid}/status`, "utf8"))[1]) / 1024;

test("a prefix past 4 GiB is saved, and restored without a second copy in memory", {
  timeout: 900_000,
}, async () => {
  const home = scratchFolder();
  const path = join(scratchFolder(), "wide.gguf");
  execFileSync("build/native/test/tiny-model", [path, "llama_wide"]);
  const reply = async () => {
    const flags = ["--model", path, "--ctx", "8192", "--disk-cache", "8192"];
    const server = await spawnServer(flags, { env: { ...process.env, LLAMALOOP_HOME: home } });
    const messages = [{ role: "system", content: filler(200) }, user("Which bay?")];
    const { choices, usage } = await server.json("/v1/chat/completions", {
      messages,
      max_tokens: 4,
      temperature: 0,
    });
    const peakMib = residentMib(server, "VmHWM");
    await server.stop();
    return { text: choices[0].message.content, usage, peakMib };
  };
  const first = await reply();
  const sizes = readdirSync(home, { recursive: true }).map((name) => statSync(join(home, name)).size);
  const savedMib = sizes.reduce((sum, size) => sum + size) / MIB;
  expect(savedMib).toBeGreaterThan(4096);
  const { text, usage, peakMib } = await reply();
  expect(text).toBe(first.text);
  expect(usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens).toBeLessThan(25);
  expect(peakMib).toBeLessThan(1.35 * savedMib);
});

test.each(["granite3.1-1b", "smollm2-1.7b"])(
  "%s with a large context is resident within 350 MiB of its file",
  { timeout: 900_000 },
  async (name) => {
    const path = await hubModel(name);
    const server = await spawnServer(["--model", path, "--ctx", "32768"]);
    await server.json("/v1/chat/completions", { messages: [user("Hello.")], max_tokens: 16 });
    const over = residentMib(server, "VmRSS") - statSync(path).size / MIB;
    await server.stop();
    console.log(`${name}: ${Math.round(over)} MiB over its file`);
    expect(over).toBeLessThan(350);
  },
);
