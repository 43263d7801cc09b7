// Agent workloads beside the peers. Servers take turns within each workload and each round.

import { writeFileSync } from "node:fs";
import { ChatModel } from "../../dist/chat/model.js";
import { translateChat } from "../../dist/protocols/openai/chat.js";
import { fail } from "../system.js";
import { chart } from "./chart.js";
import { llamaloop, llamaServer, nodeLlamaCpp, ollama } from "./servers.js";
import { median, WORKLOADS } from "./workloads.js";

const sum = (items, pick) => items.reduce((total, item) => total + (pick(item) ?? 0), 0);

async function contenders(model, options) {
  const described = await ChatModel.load(model, { describeOnly: true });
  // A peer would leave the system text where the template puts it, so it is put in after our layout is chosen.
  const render = async (body) => {
    const [{ role, content }, ...rest] = body.messages;
    const messages = role === "system" ? [{ role, content: "SystemText" }, ...rest] : body.messages;
    const { prompt } = await described.explain(translateChat({ ...body, messages }).requests[0]);
    return prompt.replace("SystemText", () => content);
  };
  const [program, ...flags] = options["llama-server"]?.split(" ") ?? [];
  const others = {
    stock: () => llamaloop("stock", model, ["--kernels", "stock", "--levers", "stock"]),
    ollama: () => ollama(model, render),
    "node-llama-cpp": () => nodeLlamaCpp(model, render),
    "llama-server": () => program && llamaServer(program, flags, model, render),
  };
  const servers = [llamaloop("llamaloop", model, options.draft ? ["--draft", options.draft] : [])];
  for (const name of options.against?.split(",") ?? Object.keys(others))
    servers.push(await (others[name] ?? fail(`${name} is not one of ${Object.keys(others).join(", ")}`))());
  return servers.filter(Boolean);
}

/** Seconds with their spread, then what shows that the server did the work: tokens in and out, and calls. */
function cell(runs) {
  const seconds = runs.map((run) => run.seconds);
  const spread = runs.length > 1 ? ` ±${((Math.max(...seconds) - Math.min(...seconds)) / 2).toFixed(2)}` : "";
  const { replies } = runs[0];
  const counts = [(reply) => reply.promptTokens, (reply) => reply.tokens, (reply) => reply.calls.length].map(
    (pick) => sum(replies, pick),
  );
  return `${median(seconds).toFixed(2)}${spread} (${counts.join("/")})`;
}

export async function comparePeers(model, isChosen, options) {
  const cases = [0, 1].flatMap((size) =>
    WORKLOADS.filter(({ name }) => isChosen(name, size ? "large" : "small")).map((workload) => ({
      ...workload,
      size,
      tokens: workload.sizes[size],
      runs: new Map(),
    })),
  );
  if (cases.length === 0) return;
  const servers = await contenders(model, options);
  for (const server of servers)
    await (await server.start()).ask({ messages: [{ role: "user", content: "Hello." }], max_tokens: 4 });

  for (let round = 0; round < Number(options.rounds); round++) {
    for (const { title, size, tokens, run, runs } of cases) {
      for (const server of round % 2 ? servers.toReversed() : servers) {
        const result = await run(server, tokens, `Shift ${round}-${tokens}`, 2 * round + size);
        runs.set(server, [...(runs.get(server) ?? []), result]);
        console.error(`${title}, ${tokens}: ${server.name} ${cell([result])}`);
      }
    }
  }
  for (const server of servers) await server.stop();

  console.log("\nSeconds (prompt tokens/reply tokens/calls), and how many times faster llamaloop is\n");
  console.log(
    `| Workload | Tokens | ${servers.map(({ name }) => name).join(" | ")} | vs stock | vs best peer | Forced, drafted, passes |`,
  );
  console.log(`|${"---|".repeat(servers.length + 5)}`);
  const bars = cases.map(({ title, tokens, runs }) => {
    const [ours, ...others] = servers.map((server) => median(runs.get(server).map(({ seconds }) => seconds)));
    const stock = servers[1]?.name === "stock" ? others.shift() : Number.NaN;
    const ratios = { stock: stock / ours, peer: Math.min(...others) / ours };
    const { replies } = runs.get(servers[0])[0];
    const share = (key) =>
      `${Math.round((100 * sum(replies, ({ timings }) => timings[key])) / sum(replies, (reply) => reply.tokens))}%`;
    const columns = [
      title,
      tokens,
      ...servers.map((server) => cell(runs.get(server))),
      ...Object.values(ratios).map((ratio) => (Number.isFinite(ratio) ? `${ratio.toFixed(1)}x` : "")),
    ];
    console.log(
      `| ${columns.join(" | ")} | ${share("forced_n")}, ${share("draft_n_accepted")}, ${share("passes_n")} |`,
    );
    return { label: `${title} (${tokens})`, ...ratios };
  });
  console.log(
    `| Peak memory, MiB | | ${servers.map(({ peakMib }) => Math.round(peakMib)).join(" | ")} | | | |`,
  );
  if (options.chart) writeFileSync(options.chart, chart(bars));
}
