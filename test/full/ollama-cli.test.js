import { existsSync } from "node:fs";
import { join } from "node:path";
import { expect, inject, onTestFinished, test } from "vitest";
import { scratchFolder } from "../support/files.js";
import { launch, startServer } from "../support/server.js";

const program = join(inject("sharedHome"), "peers/ollama/bin/ollama");

test.runIf(existsSync(program))(
  "the ollama command, which the benchmark installs, lists, shows and runs",
  async () => {
    const server = await startServer();
    onTestFinished(() => server.close());
    const ollama = async (...args) => {
      const run = launch(program, args, { env: { HOME: scratchFolder(), OLLAMA_HOST: server.url } });
      run.child.stdin.end();
      const { status, stdout, stderr } = await run.exited;
      expect(status, stderr).toBe(0);
      return stdout;
    };
    expect(await ollama("list")).toMatch(/small:latest +[0-9a-f]{12} +\d+ MB/);
    expect(await ollama("show", "small")).toMatch(/context length +2048.*tools/s);
    expect(await ollama("run", "small", "What is the capital of France?")).toContain("Paris");
    expect(await ollama("ps")).toMatch(/small:latest.*Forever/);
  },
);
