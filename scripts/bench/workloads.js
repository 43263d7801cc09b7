// Each workload returns the seconds that it took and the replies that it got, for checking. Its `serial`
// differs for each run, so that no reply can be guessed from an earlier one.

import { setTimeout as sleep } from "node:timers/promises";
import { CODING_TOOLS, fileText, systemText } from "./coding-agent.js";
import { policy, shopRequest, TOOLS } from "./shop.js";

/** What the four tools, their instructions and the examples take of a prefix. */
const TOOL_TOKENS = 860;
const ESSAYS = [
  "how canals changed trade",
  "the life of honeybees",
  "why languages die out",
  "the invention of the printing press",
  "what causes earthquakes",
  "the place of music in schools",
].map((topic) => `Write a long essay about ${topic}.`);
const PROGRAMS = [
  "a Python class for an LRU cache",
  "a JavaScript parser for CSV files",
  "a C program that counts the words of its input",
  "a Python script that finds duplicate files",
  "a Java class for a bank account",
  "a Go server that shortens URLs",
].map((program) => `Write ${program}, with tests.`);
const SUMS = [
  ["sum", "items", "item"],
  ["max", "parts", "part"],
  ["min", "boxes", "box"],
  ["sorted", "goods", "good"],
  ["any", "loads", "load"],
  ["set", "units", "unit"],
];
const pick = (list, serial) => list[serial % list.length];
const user = (content) => ({ role: "user", content });
const system = (tokens, variant) => ({ role: "system", content: policy(tokens - TOOL_TOKENS, variant) });
const AT_ONCE = { chat_template_kwargs: { enable_thinking: false } };
const call = (server, messages, max_tokens = 60) =>
  server.ask({ messages, tools: TOOLS, max_tokens, ...AT_ONCE });

export function median(values) {
  const sorted = values.toSorted((a, b) => a - b);
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
}

async function timed(work) {
  const start = performance.now();
  const replies = [await work()].flat(2);
  return { seconds: (performance.now() - start) / 1000, replies };
}

const firstToken = (server, tokens, variant, question = "Hello.") =>
  call(server, [system(tokens, variant), user(question)], 1);

/** With a pause, in which a server may store the prefix. */
async function warm(server, tokens, variant) {
  await firstToken(server, tokens, variant);
  await sleep(tokens);
}

async function shortCalls(server, tokens, variant, serial) {
  await warm(server, tokens, variant);
  return timed(async () => {
    const replies = [];
    for (let i = 0; i < 6; i++)
      replies.push(await call(server, [system(tokens, variant), user(shopRequest(6 * serial + i).content)]));
    return replies;
  });
}

async function agent(server, prefix, number) {
  const [messages, replies] = [[prefix], []];
  for (let turn = 0; turn < 3; turn++) {
    messages.push(user(shopRequest(1000 + 3 * number + turn).content));
    const reply = await call(server, messages);
    replies.push(reply);
    messages.push({
      role: "assistant",
      content: reply.text,
      tool_calls: reply.calls.map((called) => ({ function: called })),
    });
    messages.push(...reply.calls.map(() => ({ role: "tool", content: "Done." })));
  }
  return replies;
}

async function agents(server, tokens, variant, serial) {
  await warm(server, tokens, variant);
  return timed(() =>
    Promise.all([0, 1, 2, 3].map((n) => agent(server, system(tokens, variant), 4 * serial + n))),
  );
}

function edit(server, tokens, _, serial) {
  const names = ["price", "weight", "stock", "rating", "height", "width", "margin"];
  const [verb, list, item] = pick(SUMS, serial);
  const lines = Array.from({ length: Math.round(tokens / 27) }, (_, i) => {
    const name = `${pick(names, i + serial)}${i < 7 ? "" : i}`;
    return `def ${verb}_${name}(${list}):\n    return ${verb}(${item}.${name} for ${item} in ${list})\n`;
  });
  const content = `${lines.join("\n")}\nWrite this whole file again, with the parameter "${list}" renamed to "rows".`;
  return timed(() => server.ask({ messages: [user(content)], max_tokens: tokens, ...AT_ONCE }));
}

async function restart(server, tokens, variant) {
  await firstToken(server, tokens, variant);
  await server.stop();
  return timed(async () => firstToken(await server.start(), tokens, variant, "Good morning."));
}

/** Its history is fixed, so that every server reads the same text. */
async function codingTask(server, tools, folder, resultTokens) {
  const task = user(`Find out why the filters in ${folder} drop small rows.`);
  const messages = [{ role: "system", content: systemText(folder) }, task];
  const replies = [];
  for (const name of ["filters", "rows", "report", undefined]) {
    replies.push(await server.ask({ messages, tools, max_tokens: 40 }));
    if (replies.length === 1)
      replies.push(
        await server.ask({
          messages: [user(`Give this task a short title: ${task.content}`)],
          max_tokens: 10,
        }),
      );
    if (!name) break;
    const called = { name: "read_file", arguments: `{"path": "src/${name}.py", "limit": 200}` };
    messages.push(
      { role: "assistant", tool_calls: [{ function: called }] },
      { role: "tool", content: fileText(name, resultTokens) },
    );
  }
  const { promptTokens, timings } = replies[0];
  if (timings) console.error(`  ${folder}: ${timings.cache_n} of ${promptTokens} tokens cached at first`);
  return replies;
}

function codingDay(server, resultTokens, variant) {
  // No cache has this round's tools.
  const [{ function: first }, ...others] = CODING_TOOLS;
  const tools = [
    { type: "function", function: { ...first, description: `${variant}. ${first.description}` } },
    ...others,
  ];
  const task = (folder) => codingTask(server, tools, `/home/dev/${folder}`, resultTokens);
  return timed(async () => {
    const replies = [await task("billing"), await task("shop/api")];
    await server.stop();
    await server.start();
    return [...replies, await task("tools/importer")];
  });
}

const freeText = (tasks) => (server, tokens, _, serial) =>
  timed(() => server.ask({ messages: [user(pick(tasks, serial))], max_tokens: tokens }));

/** In this order, a prefix that one workload has evaluated is warm for the next, which saves minutes. */
export const WORKLOADS = [
  {
    name: "prompt",
    title: "A new prompt",
    sizes: [1400, 7000],
    run: (server, ...rest) => timed(() => firstToken(server, ...rest)),
  },
  { name: "calls", title: "6 short calls on a warm prefix", sizes: [900, 4000], run: shortCalls },
  { name: "restart", title: "Start to first token, known prefix", sizes: [1400, 4000], run: restart },
  {
    name: "agents",
    title: "4 agents, 3 turns each, on a warm prefix",
    sizes: [900, 4000],
    run: agents,
  },
  {
    name: "coding",
    title: "A coding agent in 3 folders, with titles and a restart",
    sizes: [200, 1000],
    run: codingDay,
  },
  { name: "edit", title: "An edit that repeats the prompt", sizes: [110, 1100], run: edit },
  { name: "prose", title: "Free prose", sizes: [128, 640], run: freeText(ESSAYS) },
  { name: "code", title: "Free code", sizes: [128, 640], run: freeText(PROGRAMS) },
];
