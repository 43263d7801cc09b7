// The real coding agents, started by `launch`, with empty homes and no network but their own loopback.

import { execFileSync } from "node:child_process";
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, inject, onTestFinished, test } from "vitest";
import { AGENTS } from "../../lib/cli/agents.js";
import { scratchFolder, template } from "../support/files.js";
import { filler } from "../support/requests.js";
import { hermesCall, promptText, script } from "../support/script.js";
import { cli, launch, startServer } from "../support/server.js";

const programs = process.env.LLAMALOOP_TEST_AGENTS;

test.skipIf(programs)(
  "the agents are installed, and run in a network of their own",
  { timeout: 1_800_000 },
  async () => {
    const folder = scratchFolder();
    execFileSync("npm", [
      "install",
      "--prefix",
      folder,
      ...Object.values(AGENTS).map(({ npmPackage }) => npmPackage),
    ]);
    const inside = [process.execPath, "node_modules/vitest/vitest.mjs", "run", "test/full/agents"];
    const env = {
      ...process.env,
      LLAMALOOP_HOME: inject("sharedHome"),
      LLAMALOOP_TEST_AGENTS: join(folder, "node_modules/.bin"),
    };
    const { status, stdout, stderr } = await launch(
      "unshare",
      ["-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", ...inside],
      { env },
    ).exited;
    console.log(stdout);
    expect(status, stdout + stderr).toBe(0);
  },
);

const PIXEL =
  "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg==";
const CONTEXT = 65_536;

/** `first` gives the arguments for a task. Long files are read until the prompt has `fillsTo` tokens. */
const HABITS = {
  claude: {
    first: (task) => ["-p", task, "--permission-mode", "acceptEdits"],
    read: (file_path) => ["Read", { file_path }],
    edit: (file_path) => ["Edit", { file_path, old_string: "Lisbon", new_string: "Porto" }],
    look: (file_path) => ["Read", { file_path }],
    search: [["ToolSearch", { query: "select:NotebookEdit", max_results: 1 }]],
  },
  codex: {
    first: (task) => ["exec", "--skip-git-repo-check", "--sandbox", "danger-full-access", task],
    read: (path) => ["exec_command", { cmd: `cat ${path}` }],
    edit: (path) => ["exec_command", { cmd: `sed -i s/Lisbon/Porto/ ${path}` }],
    look: (path) => ["view_image", { path }],
    // One result short of where it compacts, which is when it can recover.
    fillsTo: 0.7 * CONTEXT - 2400,
    // It asks for a summary without its tools.
    room: -4000,
  },
  opencode: {
    first: (task) => ["run", task],
    read: (filePath) => ["read", { filePath }],
    edit: (filePath) => ["edit", { filePath, oldString: "Lisbon", newString: "Porto" }],
    look: (filePath) => ["read", { filePath }],
  },
};

function project(home, name) {
  const folder = join(home, name);
  mkdirSync(folder);
  writeFileSync(join(folder, "city.txt"), "The city is Lisbon.\n");
  writeFileSync(join(folder, "dot.png"), Buffer.from(PIXEL, "base64"));
  for (const name of ["long", "longer"])
    writeFileSync(join(folder, `${name}.txt`), Array(60).fill(filler(8, name)).join("\n"));
  return folder;
}

async function run(agent, home, cwd, flags, args) {
  const env = { PATH: `${programs}:${process.env.PATH}`, HOME: home, PWD: cwd };
  const command = cli(["launch", agent, ...flags, "--", ...args], { cwd, env });
  onTestFinished(() => command.stop());
  command.child.stdin.end();
  const { stdout, stderr } = await command.exited;
  return stdout + stderr;
}

async function serve() {
  const server = await startServer({ context: CONTEXT, chatTemplate: template("thinking-tools") });
  onTestFinished(() => server.close());
  return server;
}

const callOf = ([name, values]) =>
  hermesCall(name, JSON.stringify(values).replace(/":/g, '": ').replace(/,"/g, ', "'));

describe.runIf(programs).each(Object.entries(HABITS))(
  "%s",
  (agent, { first, read, edit, look, search = [], fillsTo = 0, room = 2500 }) => {
    test("reads a file, edits it, meets an image, overflows and goes on", { timeout: 300_000 }, async () => {
      const [server, home] = [await serve(), scratchFolder()];
      console.log(
        execFileSync(join(programs, agent), ["--version"], {
          env: { PATH: process.env.PATH, HOME: home },
          stdio: ["ignore", "pipe", "ignore"],
        }).toString(),
      );
      const folder = project(home, "one");
      const at = (name) => join(folder, name);
      const calls = [
        ...search,
        read(at("city.txt")),
        edit(at("city.txt")),
        look(at("dot.png")),
        read(at("long.txt")),
        read(at("longer.txt")),
      ];
      const { facts } = server.model.engine;
      const overflows = () => server.metric(/requests_total.*context_length_exceeded/);
      const shown = [];
      const requests = script(server.model, async () => {
        const request = requests.at(-1);
        const prompt = promptText(server.model, request);
        // A title, a summary or the last answer.
        if (calls.length === 0 || !prompt.includes(`"name": "${calls[0][0]}"`)) return "All is done.";
        shown.push(prompt);
        if (calls.length === 1 && request.prompt.length < fillsTo) return callOf(calls[0]);
        // The agent counts on more room than the second long file then finds.
        if (calls.length === 1) facts.contextTokens = request.prompt.length + room;
        return callOf(calls.shift());
      });

      const output = await run(agent, home, folder, ["--url", server.url], first("Move the city."));
      expect(readFileSync(at("city.txt"), "utf8"), output).toContain("Porto");
      expect(shown.at(-1)).toMatch(/The city is Lisbon.*(image omitted|does not support image)/s);
      if (search.length > 0) expect(shown.at(-1)).toContain("These tools can now be called: NotebookEdit");
      expect(await overflows(), output).toBeGreaterThan(0);
      expect(output).toMatch(/All is done\.\s*(Running|tokens used|$)/);
      expect(await server.metric(/requests_total.*(invalid_|unsupported|internal)/)).toBe(0);
    });

    test("finds its tools cached in another folder, after a restart", { timeout: 900_000 }, async () => {
      const home = scratchFolder();
      const turnIn = async (name) => {
        const server = await serve();
        const { engine } = server.model;
        const generate = engine.generate.bind(engine);
        const turns = [];
        // This model's answer is of no use, so it is kept short. The prompt is the agent's own.
        engine.generate = (request, signal) => {
          const generation = generate({ ...request, maxTokens: Math.min(request.maxTokens, 1) }, signal);
          return {
            stop: generation.stop,
            async *[Symbol.asyncIterator]() {
              for await (const update of generation) {
                if (update.tally) turns.push({ ...request, cached: update.tally.cached });
                yield update.finish === "length" ? { ...update, finish: "stop" } : update;
              }
            },
          };
        };
        await run(agent, home, project(home, name), ["--url", server.url], first("Say hello."));
        await server.close();
        return turns.find(({ prompt }) => prompt.length > 3000);
      };
      await turnIn("one");
      const { prompt, chunks, cached } = await turnIn("two");
      console.log(`${agent}: ${cached} of ${prompt.length} tokens cached in another folder, after a restart`);
      expect(cached).toBeGreaterThanOrEqual(chunks[0].end);
      expect(cached).toBeGreaterThan(prompt.length / 2);
    });
  },
);
