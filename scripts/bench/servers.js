// The servers under test, each in its own process on loopback, behind one interface.

import { spawn } from "node:child_process";
import { once } from "node:events";
import {
  existsSync,
  mkdirSync,
  mkdtempSync,
  readdirSync,
  readFileSync,
  rmSync,
  writeFileSync,
} from "node:fs";
import { request } from "node:http";
import { tmpdir } from "node:os";
import { join, resolve } from "node:path";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import { defaultThreads } from "../../dist/engine/machine.js";
import { inHome } from "../../dist/home.js";
import { freePort } from "../free-port.js";
import { has, run } from "../system.js";

export const THREADS = defaultThreads();
const CONTEXT = 8192;
const children = new Set();
export const scratch = mkdtempSync(join(tmpdir(), "llamaloop-bench-"));
process.on("exit", () => {
  for (const child of children) process.kill(-child.pid, "SIGKILL");
  rmSync(scratch, { recursive: true, force: true });
});
for (const signal of ["SIGINT", "SIGTERM"]) process.on(signal, () => process.exit(1));

/** The JSON objects of an SSE or NDJSON reply. Unlike fetch, this waits for as long as a prefill takes. */
export async function* streamOf(url, body) {
  const headers = { "content-type": "application/json" };
  const [response] = await once(
    request(url, { method: "POST", headers, agent: false }).end(JSON.stringify(body)),
    "response",
  );
  if (response.statusCode !== 200) throw new Error(`${url}: ${(await response.toArray()).join("")}`);
  for await (const line of createInterface({ input: response })) {
    const json = line.replace(/^data: /, "").trim();
    if (json.startsWith("{")) yield JSON.parse(json);
  }
}

/** The high-water marks of a process and its descendants, in MiB. Linux only. */
function peakMemory(pid) {
  if (!existsSync(`/proc/${pid}`)) return 0;
  const own = Number(/VmHWM:\s*(\d+)/.exec(readFileSync(`/proc/${pid}/status`, "utf8"))?.[1] ?? 0) / 1024;
  const isChild = (other) =>
    /^\d+$/.test(other) &&
    existsSync(`/proc/${other}/stat`) &&
    readFileSync(`/proc/${other}/stat`, "utf8").split(") ").at(-1).split(" ")[1] === String(pid);
  return readdirSync("/proc")
    .filter(isChild)
    .reduce((sum, child) => sum + peakMemory(child), own);
}

class Contender {
  peakMib = 0;

  /** `command(port)` gives the program, its arguments and its variables. */
  constructor(name, command, readyPath) {
    Object.assign(this, { name, command, readyPath });
  }

  async start() {
    const port = await freePort();
    const [program, args, env] = this.command(port);
    this.url = `http://127.0.0.1:${port}`;
    // Some peers write a log into their folder.
    this.child = spawn(program, args, {
      env: { ...process.env, ...env },
      stdio: "ignore",
      detached: true,
      cwd: scratch,
    });
    children.add(this.child);
    while (
      !(await fetch(this.url + this.readyPath).then(
        ({ ok }) => ok,
        () => false,
      ))
    ) {
      if (this.child.exitCode !== null)
        throw new Error(`${this.name} did not start: ${program} ${args.join(" ")}`);
      await sleep(5);
    }
    return this;
  }

  async stop() {
    this.peakMib = Math.max(this.peakMib, peakMemory(this.child.pid));
    children.delete(this.child);
    process.kill(-this.child.pid, "SIGTERM");
    await once(this.child, "exit");
  }
}

export function llamaloop(name, model, flags = []) {
  const args = (port) =>
    [
      resolve("dist/cli/main.js"),
      "serve",
      "-m",
      model,
      "-p",
      port,
      "-c",
      CONTEXT,
      "-t",
      THREADS,
      ...flags,
    ].map(String);
  const server = new Contender(
    name,
    (port) => [process.execPath, args(port), { LLAMALOOP_HOME: join(scratch, name) }],
    "/health",
  );
  server.ask = async (body) => {
    const reply = { text: "", calls: [] };
    const settings = { temperature: 0, stream: true, stream_options: { include_usage: true } };
    for await (const { choices, usage, timings } of streamOf(`${server.url}/v1/chat/completions`, {
      ...settings,
      ...body,
    })) {
      reply.text += choices[0]?.delta.content ?? "";
      for (const { index, function: part } of choices[0]?.delta.tool_calls ?? []) {
        reply.calls[index] ??= { name: part.name, arguments: "" };
        reply.calls[index].arguments += part.arguments;
      }
      if (usage)
        Object.assign(reply, { promptTokens: usage.prompt_tokens, tokens: usage.completion_tokens, timings });
    }
    return reply;
  };
  return server;
}

/** Peers get the very prompt that we render, with no grammar to slow them, and we parse their calls. */
function peer(server, render, complete) {
  server.ask = async (body) => {
    const reply = await complete(await render(body), body.max_tokens);
    const calls = Array.from(
      reply.text.matchAll(/<tool_call>\s*\{"name": "(\w+)", "arguments": (\{.*?\})\}\s*<\/tool_call>/gs),
    );
    return {
      ...reply,
      text: calls.length > 0 ? "" : reply.text,
      calls: calls.map(([, name, json]) => ({ name, arguments: json })),
    };
  };
  return server;
}

async function gather(url, body, read) {
  let [text, last] = ["", {}];
  for await (last of streamOf(url, body)) text += last.response ?? last.content ?? "";
  return { text, ...read(last) };
}

export async function ollama(model, render) {
  const program = inHome("peers", "ollama", "bin", "ollama");
  if (!existsSync(program) && !has("micromamba"))
    return void console.error("Skipping Ollama: micromamba is needed to install it.");
  if (!existsSync(program))
    run("micromamba", [
      "create",
      "-y",
      "-q",
      "-p",
      inHome("peers", "ollama"),
      "-c",
      "conda-forge",
      "ollama=*=cpu*",
    ]);
  const env = {
    HOME: scratch,
    OLLAMA_MODELS: join(scratch, "ollama"),
    OLLAMA_KEEP_ALIVE: "-1",
    OLLAMA_NO_CLOUD: "1",
    OLLAMA_FLASH_ATTENTION: "0",
  };
  const server = new Contender(
    "Ollama",
    (port) => [program, ["serve"], { ...env, OLLAMA_HOST: `127.0.0.1:${port}` }],
    "/",
  );
  writeFileSync(join(scratch, "Modelfile"), `FROM ${model}\n`);
  await server.start();
  run(program, ["create", "bench", "-f", join(scratch, "Modelfile")], {
    env: { ...env, OLLAMA_HOST: server.url },
    stdio: "ignore",
  });
  await server.stop();
  return peer(server, render, (prompt, num_predict) => {
    const options = { temperature: 0, repeat_penalty: 1, num_predict, num_ctx: CONTEXT, num_thread: THREADS };
    return gather(`${server.url}/api/generate`, { model: "bench", prompt, raw: true, options }, (last) => ({
      promptTokens: last.prompt_eval_count,
      tokens: last.eval_count,
    }));
  });
}

function completionPeer(server, render) {
  return peer(server, render, (prompt, n_predict) =>
    gather(`${server.url}/completion`, { prompt, n_predict, temperature: 0, stream: true }, (last) => ({
      promptTokens: last.tokens_evaluated,
      tokens: last.tokens_predicted,
    })),
  );
}

export function installNodeLlamaCpp() {
  const folder = inHome("peers", "node-llama-cpp");
  if (!existsSync(join(folder, "node_modules/node-llama-cpp"))) {
    mkdirSync(folder, { recursive: true });
    run("npm", ["install", "--prefix", folder, "--ignore-scripts", "node-llama-cpp"]);
  }
  return join(folder, "node_modules/node-llama-cpp/dist/index.js");
}

export function nodeLlamaCpp(model, render) {
  const args = (port) =>
    [
      resolve("scripts/bench/node-llama-cpp-server.js"),
      installNodeLlamaCpp(),
      model,
      port,
      CONTEXT,
      THREADS,
    ].map(String);
  installNodeLlamaCpp();
  return completionPeer(
    new Contender("node-llama-cpp", (port) => [process.execPath, args(port)], "/"),
    render,
  );
}

export function llamaServer(program, flags, model, render) {
  const args = (port) => ["-m", model, "--port", port, "-c", CONTEXT, "-t", THREADS, ...flags].map(String);
  return completionPeer(
    new Contender(
      "llama-server",
      (port) => [program.includes("/") ? resolve(program) : program, args(port)],
      "/health",
    ),
    render,
  );
}
