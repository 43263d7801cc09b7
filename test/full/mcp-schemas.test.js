import { execFileSync, spawn } from "node:child_process";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { afterAll, beforeAll, expect, onTestFinished, test } from "vitest";
import { Engine } from "../../lib/engine/engine.js";
import { parseJson } from "../../lib/json.js";
import { MODELS, scratchFolder } from "../support/files.js";
import { expectCallableInFull } from "../support/sample-calls.js";

const SERVERS = [
  ["@modelcontextprotocol/server-filesystem", "mcp-server-filesystem", "."],
  ["@modelcontextprotocol/server-memory", "mcp-server-memory"],
  ["@modelcontextprotocol/server-github", "mcp-server-github"],
  ["@playwright/mcp", "playwright-mcp"],
  ["@notionhq/notion-mcp-server", "notion-mcp-server"],
];
const folder = scratchFolder();

let engine;
beforeAll(async () => {
  execFileSync("npm", ["install", "--prefix", folder, "--ignore-scripts", ...SERVERS.map(([name]) => name)]);
  engine = await Engine.load(MODELS.marked, { describeOnly: true });
  engine.start("");
});
afterAll(() => engine.close());

/** Listing needs no network, and the server gets none. */
async function toolsOf(program, args) {
  const child = spawn("unshare", ["-rn", join(folder, "node_modules/.bin", program), ...args], {
    cwd: folder,
    env: { PATH: process.env.PATH, HOME: folder },
    stdio: ["pipe", "pipe", "ignore"],
  });
  onTestFinished(() => child.kill());
  const send = (message) => child.stdin.write(`${JSON.stringify({ jsonrpc: "2.0", ...message })}\n`);
  const clientInfo = { name: "test", version: "1" };
  send({
    id: 1,
    method: "initialize",
    params: { protocolVersion: "2025-06-18", capabilities: {}, clientInfo },
  });
  for await (const line of createInterface({ input: child.stdout })) {
    const { id, result } = parseJson(line);
    if (id === 2 && result) return result.tools;
    if (id !== 1) continue;
    send({ method: "notifications/initialized" });
    send({ id: 2, method: "tools/list" });
  }
}

test.each(SERVERS.map(([name, program, ...args]) => ({ name, program, args })))(
  "every tool of $name can be called with all of its parameters",
  async ({ name, program, args }) => {
    const tools = await toolsOf(program, args);
    console.log(`${name}: ${tools.length} tools`);
    expect(tools.length).toBeGreaterThan(5);
    for (const tool of tools) await expectCallableInFull(engine, tool.name, tool.inputSchema);
  },
);
