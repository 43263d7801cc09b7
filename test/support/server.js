import { spawn } from "node:child_process";
import { on, once } from "node:events";
import { resolve } from "node:path";
import { WebSocket } from "ws";
import { ModelPool } from "../../lib/models/pool.js";
import { Server } from "../../lib/server/server.js";
import { Service } from "../../lib/server/service.js";
import { MODELS } from "./files.js";

export const CLI = resolve("dist/cli/main.js");

export function clientOf(url) {
  // fetch hangs up on an unread response once it is garbage, which a test would see as a disconnect.
  const responses = [];
  const post = async (path, body, { headers, ...init } = {}) => {
    const response = await fetch(url + path, {
      method: "POST",
      headers,
      body: typeof body === "string" ? body : JSON.stringify(body),
      ...init,
    });
    if (responses.push(response) > 100) responses.shift();
    return response;
  };
  return {
    url,
    post,
    async json(path, body, init) {
      const response = await (body === undefined ? fetch(url + path, init) : post(path, body, init));
      return { ...(await response.json()), status: response.status };
    },
    async metric(pattern, init) {
      const lines = (await (await fetch(`${url}/metrics`, init)).text()).split("\n");
      return lines
        .filter((line) => !line.startsWith("#") && line.match(pattern))
        .reduce((sum, line) => sum + Number(line.split(" ").at(-1)), 0);
    },
  };
}

/** A server in this process, on a free port. */
export async function startServer({ models = { small: MODELS.small }, maxConnections, ...options } = {}) {
  const pool = new ModelPool({ context: 2048, ...options });
  const service = new Service(pool, options);
  const server = await Server.listen(service, { port: 0, host: "127.0.0.1", maxConnections });
  for (const [name, path] of Object.entries(models)) await pool.add({ name, path });
  pool.answersToAnyName = pool.models.length === 1;
  service.state = "ready";
  return {
    ...clientOf(server.url),
    service,
    pool,
    model: pool.models[0]?.loaded,
    close: (drainMs) => server.close(drainMs),
  };
}

/** Runs a command, gathering its output. `until` waits for a pattern in it. */
export function launch(command, args, options) {
  const child = spawn(command, args, options);
  const run = { child, stdout: "", stderr: "" };
  for (const name of ["stdout", "stderr"]) {
    child[name].setEncoding("utf8").on("data", (text) => {
      run[name] += text;
      child.emit("output");
    });
  }
  run.exited = once(child, "close").then(([status, signal]) => ({
    status,
    signal,
    stdout: run.stdout,
    stderr: run.stderr,
  }));
  run.until = async (pattern) => {
    const early = run.exited.then(({ stderr }) =>
      Promise.reject(new Error(`it ended before ${pattern}: ${stderr}`)),
    );
    early.catch(() => {});
    while (!pattern.test(run.stdout + run.stderr)) await Promise.race([once(child, "output"), early]);
    return pattern.exec(run.stdout + run.stderr);
  };
  run.stop = (signal = "SIGTERM") => child.kill(signal) && run.exited;
  return run;
}

export const cli = (args, options) => launch(process.execPath, [CLI, ...args], options);

/** `llamaloop serve` as its own process, once it is ready. */
export async function spawnServer(args, { memoryMib, ...options } = {}, command = CLI) {
  const cap = memoryMib ? ["prlimit", `--data=${memoryMib * 2 ** 20}`] : [];
  const [program, ...rest] = [...cap, process.execPath, command, "serve", "--port", "0", ...args];
  const run = launch(program, rest, options);
  const [, url] = await run.until(/Listening on (\S+)[\s\S]*Ready/);
  return Object.assign(run, clientOf(url));
}

export function sseFrames(text) {
  return Array.from(text.matchAll(/^data: (.*)$/gm), ([, data]) =>
    data === "[DONE]" ? data : JSON.parse(data),
  );
}

export const ndjsonLines = (text) =>
  text
    .trim()
    .split("\n")
    .map((line) => JSON.parse(line));

const LAST_EVENT = /^(error|response\.(completed|incomplete))$/;

export async function openSocket(url, ...options) {
  const socket = new WebSocket(`${url.replace("http", "ws")}/v1/responses`, ...options);
  const messages = on(socket, "message", { close: ["close"] });
  await once(socket, "open");
  const peer = {
    socket,
    send: (event) =>
      socket.send(typeof event === "string" ? event : JSON.stringify({ type: "response.create", ...event })),
    /** The events up to the one that `isLast`, by default the end of a response. */
    async read(isLast = ({ type }) => LAST_EVENT.test(type)) {
      const events = [];
      while (events.length === 0 || !isLast(events.at(-1))) {
        const { value, done } = await messages.next();
        if (done) throw new Error(`the socket closed after ${events.at(-1)?.type}`);
        events.push(JSON.parse(value[0]));
      }
      return events;
    },
    ask(event) {
      peer.send(event);
      return peer.read();
    },
  };
  return peer;
}
